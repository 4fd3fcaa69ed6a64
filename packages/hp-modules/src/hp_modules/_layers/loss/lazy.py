"""Logits for a trainer that was not written for a fused model: a tensor that is computed only if it is read.

Reading them costs the head's product a second time. So the model remembers what was read, and later calls give that
at once: the likeliest tokens from within the fused loss, or real logits from the stock forward.
"""

import enum
import functools
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from hp_modules._core.fusion import find_fusion
from hp_modules._layers.loss.product import HeadProduct, logits_of
from hp_modules._layers.loss.requests import Request
from hp_modules._layers.loss.settings import LossSettings
from hp_modules._report import Report

NO_LOGITS = (
    "in training, a call with labels returns no logits: pass skip_logits=False to get them, or "
    "return_token_accuracy=True for the accuracy alone"
)
_LAZY_LOGITS = "a call with labels computes its logits only if the trainer reads them"
_ATTRIBUTE = "_hp_logits_demand"

aten = torch.ops.aten
# Wrappers call these on every tensor of an output, and none needs a value.
_NEED_NO_VALUES = frozenset(
    "shape dtype device layout ndim requires_grad grad_fn is_leaf is_cuda is_cpu is_npu is_meta is_sparse is_nested "  # noqa: SIM905
    "size dim numel element_size is_floating_point is_complex is_contiguous get_device __len__ __hash__ register_hook "
    "detach clone contiguous float half bfloat16 to view_as _version _base".split()
)


class Need(enum.IntEnum):
    NOTHING, PREDICTIONS, LOGITS = range(3)


@dataclass
class Demand:
    """What a model's callers have read of its logits so far, in training (True) and in evaluation (False)."""

    note: Callable[[str], None]
    needs: dict[bool, Need] = field(default_factory=dict)
    wishes: dict[bool, Need] = field(default_factory=dict)  # reads that the other ranks have not yet heard of
    request: Request | None = None  # what a trainer wants of the calls that it is making now without labels

    def raise_to(self, training: bool, need: Need) -> None:
        self.needs[training] = max(self.needs.get(training, need), need)
        if need is Need.LOGITS and training:
            self.note("the trainer reads the logits, so from now on they are computed and the loss is not fused")

    def listener(self, training: bool, is_split: bool, bias: Tensor | None) -> Callable[[Need], None]:
        """What to tell of a read, which may be on this rank alone. It must not change this rank's collectives."""
        if is_split:
            return functools.partial(self._wish, training)
        # ZeRO reduces gradients in the order of their arrival, and the two losses differ in that of a bias.
        is_bound = bias is not None and bias.requires_grad and "deepspeed" in sys.modules and dist.is_initialized()
        limit = Need.PREDICTIONS if is_bound else Need.LOGITS
        return lambda need: self.raise_to(training, min(need, limit))

    def _wish(self, training: bool, need: Need) -> None:
        self.wishes[training] = max(self.wishes.get(training, need), need)

    def agree(self, training: bool, group: Any, device: torch.device) -> None:
        """Every rank that shares a split head calls this, so that they all change course in the same call."""
        wish = torch.tensor([self.wishes.get(training, Need.NOTHING)], dtype=torch.int32, device=device)
        dist.all_reduce(wish, dist.ReduceOp.MAX, group)
        self.raise_to(training, Need(int(wish)))

    def __deepcopy__(self, memo: dict[int, Any]) -> "Demand":
        return Demand(self.note, dict(self.needs), dict(self.wishes))

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle names nothing private of ours, so a stored model is as `fuse` leaves it."""
        return tuple, ()


def give_lazy_logits(model: nn.Module, report: Report, note: Callable[[str], None]) -> None:
    for module in model.modules():
        if (fusion := find_fusion(module)) and isinstance(fusion.settings, LossSettings):
            vars(module)[_ATTRIBUTE] = Demand(note)
    report.notes = [_LAZY_LOGITS if text == NO_LOGITS else text for text in report.notes]


def forget_demand(module: nn.Module) -> None:
    vars(module).pop(_ATTRIBUTE, None)


def demand_on(model: nn.Module) -> Demand | None:
    """None unless `fuse_on_load` fused the model."""
    demand = model.__dict__.get(_ATTRIBUTE)
    return demand if isinstance(demand, Demand) else None


def has_fused_loss_trained(model: nn.Module) -> bool:
    demand = demand_on(model)
    return demand is not None and True in demand.needs


@dataclass
class Source:
    """What one call's lazy logits share with their casts and copies."""

    product: HeadProduct
    loss: Tensor
    predictions: Tensor | None
    on_read: Callable[[Need], None]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.product.shape

    def values(self) -> Tensor:
        self.on_read(Need.LOGITS)
        return self.product.compute()

    def watch_gradient(self) -> None:
        """The fused loss makes no gradient of the logits, so whoever waits for one must not be left without it."""
        self.on_read(Need.LOGITS)
        if self.loss.requires_grad:
            self.loss.register_hook(_refuse_watched_gradient)

    def argmax(self) -> Tensor:
        self.on_read(Need.PREDICTIONS)
        if self.predictions is None:
            self.predictions = self.product.argmax()
        return self.predictions.clone()


def _refuse_watched_gradient(d_loss: Tensor) -> None:
    raise RuntimeError(
        "the logits have a hook or retain their gradient, but the fused loss does not pass through them: call the "
        "model with skip_logits=False, or use hp-fuse --skip CausalLMLoss"
    )


def _is_inside_a_module() -> bool:
    """Wrappers such as FSDP hook every output while the model is called, only to learn when backward begins."""
    return any(frame.f_code.co_name == "_call_impl" for frame, _ in traceback.walk_stack(None))


class LazyLogits(Tensor):
    """A tensor with no storage but with a place in the graph, so DDP, FSDP and ZeRO hook it like real logits."""

    _source: Source
    _storage: list[Tensor]  # It holds the values once they are read. Aliases share it, so that they see each edit.
    _real: Tensor | None  # those values, with this tensor's place in the graph

    @staticmethod
    def __new__(cls: Any, source: Source, dtype: torch.dtype, storage: list[Tensor] | None = None) -> "LazyLogits":
        device = source.product.device
        lazy: LazyLogits = Tensor._make_wrapper_subclass(cls, source.shape, dtype=dtype, device=device)  # type: ignore[assignment,attr-defined,unused-ignore]
        lazy._source, lazy._storage, lazy._real = source, [] if storage is None else storage, None
        return lazy

    @property
    def _is_unread(self) -> bool:
        """Logits that have been read may have been edited."""
        return not self._storage

    def _computed(self) -> Tensor:
        if self._real is None:
            with torch.inference_mode(False), torch.enable_grad(), torch._C.DisableTorchFunctionSubclass():
                self._real = _Compute.apply(self)  # type: ignore[no-untyped-call]
        assert self._real is not None
        return self._real

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        name = func.__self__.__name__ if name == "__get__" else name  # This is a property.
        if name == "retain_grad" or (name == "register_hook" and not _is_inside_a_module()):
            args[0]._source.watch_gradient()
        if args and isinstance(args[0], cls) and args[0]._real is None:
            last_axis = (-1, len(args[0]._source.shape) - 1)
            axis = [*args[1:], *kwargs.values()] if kwargs.keys() <= {"dim", "axis"} else []
            if name == "argmax" and len(axis) == 1 and axis[0] in last_axis and not args[0]._storage:
                return args[0]._source.argmax()
            if name in _NEED_NO_VALUES:
                with torch._C.DisableTorchFunctionSubclass():
                    return func(*args, **kwargs)
        args, kwargs = tree_map_only(cls, cls._computed, (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override,unused-ignore]
        kwargs, first = kwargs or {}, args[0]
        if isinstance(first, cls) and first._real is None:
            is_view = func is aten.view.default and tuple(args[1]) == first.shape
            if is_view or func in (aten.detach.default, aten.alias.default):
                return cls(first._source, first.dtype, first._storage)
            is_cast = (
                func in (aten._to_copy.default, aten.to.dtype) and kwargs.get("device", first.device) == first.device
            )
            if (is_cast or func is aten.clone.default) and not first._storage:
                return cls(first._source, args[1] if func is aten.to.dtype else kwargs.get("dtype") or first.dtype)
        args, kwargs = tree_map_only(cls, _values, (args, kwargs))
        return func(*args, **kwargs)


def _values(lazy: LazyLogits) -> Tensor:
    if not lazy._storage:
        with torch.inference_mode(False), torch.no_grad():
            lazy._storage.append(lazy._source.values().to(lazy.dtype))
    return lazy._storage[0].detach()


class _Compute(torch.autograd.Function):
    """From lazy logits to an ordinary tensor, whose gradient goes back through theirs."""

    @staticmethod
    def forward(ctx: Any, lazy: LazyLogits) -> Tensor:
        return _values(lazy)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


class Defer(torch.autograd.Function):
    """`Defer.apply(source, first_row, hidden, weight, bias)` gives lazy logits that depend on those three tensors.

    weight and bias are the head's rows from `first_row` on. If it has others, hidden's gradient is a partial sum.
    """

    @staticmethod
    def forward(
        ctx: Any, source: Source, first_row: int, hidden: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        # DDP keeps this node for as long as the loss, so it must not hold the product.
        ctx.finish, ctx.rows = source.product.finish, slice(first_row, first_row + len(weight))
        ctx.save_for_backward(hidden, weight, bias)
        return LazyLogits(source, source.product.dtype)

    @staticmethod
    def backward(ctx: Any, d_logits: Tensor | None) -> tuple[Tensor | None, ...]:
        if d_logits is None:
            return None, None, None, None, None
        wanted, create_graph = ctx.needs_input_grad[2:], torch.is_grad_enabled()
        with torch.enable_grad():
            # Views keep this inner backward from running the operands' hooks.
            operands = [None if each is None else each.view_as(each) for each in ctx.saved_tensors]
            logits = logits_of(ctx.finish, *operands)  # type: ignore[arg-type]
        trained: list[Any] = [each for each, want in zip(operands, wanted, strict=True) if want]
        found = iter(torch.autograd.grad(logits, trained, d_logits[..., ctx.rows], create_graph=create_graph))
        return None, None, *(next(found) if want else None for want in wanted)
