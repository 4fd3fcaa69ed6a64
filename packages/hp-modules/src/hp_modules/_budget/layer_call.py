"""One call of a checkpointed layer that keeps what it saves, until it is told to let go.

The layer runs inside a non-reentrant checkpoint, which repeats the forward only when backward asks it for a tensor. Our
saved-tensor hooks lie inside the checkpoint's. They pass each tensor on, and also hold it, so that nobody need ask.
"""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from hp_modules._budget.attention import KeptAttention
from hp_modules._core import saved_tensors
from hp_ops.simulation import is_dry_run

Context = Callable[[], contextlib.AbstractContextManager[Any]]


class _Saved:
    """What autograd stores for one tensor."""

    __slots__ = ("__weakref__", "_load", "_version", "tensor")

    def __init__(self, tensor: Tensor, load: saved_tensors.Load) -> None:
        # A node that held its own output would never be freed.
        self.tensor: Tensor | None = tensor if tensor.is_leaf else tensor.detach()
        self._load, self._version = load, tensor._version

    def __call__(self) -> Tensor:
        if self.tensor is None or self.tensor._version != self._version:
            return self._load()
        return self.tensor


class LayerCall:
    """It lives for as long as the layer's part of the autograd graph has anything saved."""

    def __init__(self, layer: nn.Module, context: Context) -> None:
        """Both forwards of the layer run inside `context()`."""
        self.attention_bytes = 0
        self.other_bytes = 0  # what must be kept besides attention's results, so that nothing is recomputed
        self._layer, self._context = layer, context
        self._attention = KeptAttention()
        self._saved: list[weakref.ref[_Saved]] = []
        self._has_run = False

    def run(self, stock: Callable[..., Any], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Stands for `stock(function, *args, **kwargs)`, where `stock` is the layer's checkpoint function."""
        forward = _Forward(function)
        forward.call, forward.hooks_outside = self, saved_tensors.active_hooks()
        with contextlib.suppress(_Reentrant):
            return stock(forward, *args, **kwargs)
        # ZeRO-3 empties the weights that a second forward has saved, which torch's check would take for a fault.
        return checkpoint(forward, *args, use_reentrant=False, determinism_check="none", **kwargs)

    def drop_layer(self) -> None:
        """Let backward compute the layer again, except for attention."""
        for each in self._alive():
            each.tensor = None
        self._saved, self.other_bytes = [], 0

    def drop_attention(self) -> None:
        self._attention.results.clear()
        self.attention_bytes = 0

    def forward(self, function: Callable[[], Any], inputs: Any) -> Any:
        """Fused layers save other tensors under our hooks than under the checkpoint's, so both forwards get ours."""
        is_first, self._has_run = not self._has_run, True
        # The census's hooks only watch.
        may_be_offloaded = is_first and saved_tensors.has_hooks_outside() and not is_dry_run()
        hooks = torch.autograd.graph.saved_tensors_hooks(_Hooks(self if is_first else None).pack, _unpack)
        with self._context(), self._attention.serving(is_first), hooks:
            output = function()
        if is_first:
            self._count([] if may_be_offloaded else tree_leaves(inputs))
        return output

    def keep(self, tensor: Tensor, load: saved_tensors.Load) -> saved_tensors.Load:
        saved = _Saved(tensor, load)
        self._saved.append(weakref.ref(saved))
        return saved

    def _alive(self) -> list[_Saved]:
        return [each for reference in self._saved if (each := reference()) is not None]

    def _count(self, inputs: list[Any]) -> None:
        """The inputs and the weights cost nothing, because a checkpoint holds them too."""
        free = _storages([*inputs, *self._layer.parameters(), *self._layer.buffers()])
        attention = _storages(self._attention.tensors())
        saved = _storages(each.tensor for each in self._alive())
        self.attention_bytes = sum(attention.values())
        self.other_bytes = sum(size for key, size in saved.items() if key not in free and key not in attention)


class _Hooks:
    def __init__(self, keeper: LayerCall | None) -> None:
        self._keeper, self._outer = keeper, saved_tensors.active_hooks()

    def pack(self, tensor: Tensor) -> saved_tensors.Load:
        load = saved_tensors.save(tensor, self._outer, (self.pack, _unpack))
        return load if self._keeper is None else self._keeper.keep(tensor, load)


def _unpack(load: saved_tensors.Load) -> Tensor:
    return load()


class _Reentrant(Exception):
    """Leaves torch's reentrant checkpoint before the layer has begun. It builds no graph, so it could keep no layer."""


class _Forward(functools.partial[Any]):
    """The function that the checkpoint gets. It is a partial, because trainers find the layer through its `func`."""

    call: LayerCall
    hooks_outside: saved_tensors.Hooks | None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        is_torchs = sys._getframe(1).f_globals.get("__name__") == "torch.utils.checkpoint"
        # Another library's checkpoint, or new hooks around torch's, may offload the inputs. That must go on.
        if is_torchs and not torch.is_grad_enabled() and saved_tensors.active_hooks() == self.hooks_outside:
            raise _Reentrant
        function = functools.partial(super().__call__, *args, **kwargs)
        return self.call.forward(function, (args, kwargs, self.args, self.keywords))


def _storages(values: Iterable[object]) -> dict[int, int]:
    """The bytes of each distinct storage."""
    storages = [part.untyped_storage() for value in values if isinstance(value, Tensor) for part in _parts(value)]
    return {storage._cdata: storage.nbytes() for storage in storages}


def _parts(tensor: Any) -> Iterator[Tensor]:
    """The tensors that hold the data: a DTensor's shard, say, or a quantised weight's values and scales."""
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            if isinstance(inner := getattr(tensor, name), Tensor):
                yield from _parts(inner)
    elif tensor.layout is torch.strided:
        yield tensor
