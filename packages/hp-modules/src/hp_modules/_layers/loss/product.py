"""A head's matrix product that the fused loss never wrote out, with what it takes to compute it later on one rank.

Nothing tells us of a write through `.data`, and FSDP frees what it has gathered. So a product is *secured*: it gets
a copy of the weight, or the logits themselves if they are smaller. A trainer drops its logits before its backward,
and should not pay for that. There the product borrows the weight, and is secured only if it lives to see a backward.
"""

import functools
import sys
import traceback
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from hp_eager.precision import without_autocast

_CHUNK_ROWS = 256
_SUM_ELEMENTS = 1 << 22
_unsecured: "weakref.WeakSet[HeadProduct]" = weakref.WeakSet()


def is_in_trainers_step() -> bool:
    """Whether this call is from a step of Transformers' `Trainer` that keeps only the loss."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__") == "transformers.trainer":
            if frame.f_code.co_name == "training_step":
                return True
            if frame.f_code.co_name == "prediction_step":
                return bool(frame.f_locals.get("prediction_loss_only"))
    return False


class HeadProduct:
    """Stands for `finish(linear(hidden, weight, bias))`, `[..., classes]`, with the values that they have now.

    One of `secure`, `secure_later` and `gather` must follow. `owns_weight` says that nobody else writes to it.
    """

    def __init__(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, finish: Callable[[Tensor], Tensor], classes: int,
        owns_weight: bool,
    ) -> None:  # fmt: skip
        self._hidden, self.finish = hidden.detach().clone(), finish
        self._weight: Tensor | None = weight.detach()
        self._bias = None if bias is None else bias.detach().clone()
        self._owns_weight = owns_weight
        self._borrowed_as: tuple[int, Tensor] | None = None  # the weight's version and digest
        self._values: Tensor | None = None
        self.device, self.shape = hidden.device, (*hidden.shape[:-1], classes)
        self.dtype = finish(hidden.new_empty(0)).dtype

    def compute(self) -> Tensor:
        if self._values is not None:
            return self._values.clone()
        return logits_of(self.finish, self._hidden, self._unchanged_weight(), self._bias)

    def argmax(self) -> Tensor:
        return self._for_each_token(lambda logits: logits.argmax(-1))

    def argmax_where(self, mask: Tensor) -> Tensor:
        """`argmax()[mask]`, for the price of those tokens alone."""
        if self._values is not None:
            return self._values[mask].argmax(-1)
        return self._reduced(self._hidden[mask], lambda logits: logits.argmax(-1))

    def means(self, is_capped: bool) -> Tensor:
        """Each token's mean logit, in fp32. Without a cap, that is its logit for the mean of the weight's rows."""
        if is_capped or self._values is not None:
            return self._for_each_token(lambda logits: logits.mean(-1, dtype=torch.float32))
        weight = self._unchanged_weight()
        # A sum in another dtype may copy its whole input first.
        tiles = weight.split(max(_SUM_ELEMENTS // weight.shape[1], 1))
        row = torch.stack([tile.sum(0, dtype=torch.float32) for tile in tiles]).sum(0, keepdim=True) / len(weight)
        bias = None if self._bias is None else self._bias.float().mean(0, keepdim=True)
        return logits_of(self.finish, self._hidden.float(), row, bias)[..., 0]

    def _for_each_token(self, reduce: Callable[[Tensor], Tensor]) -> Tensor:
        if self._values is not None:
            return reduce(self._values)
        return self._reduced(self._hidden.flatten(0, -2), reduce).view(self.shape[:-1])

    def _reduced(self, hidden: Tensor, reduce: Callable[[Tensor], Tensor]) -> Tensor:
        weight, chunks = self._unchanged_weight(), hidden.split(_CHUNK_ROWS)
        return torch.cat([reduce(logits_of(self.finish, rows, weight, self._bias)) for rows in chunks])

    def secure(self) -> None:
        if self._has_changed():
            self._weight = None
        elif self._prefers_values():
            self._values, self._weight = self.compute(), None
        elif not self._owns_weight:
            self._weight = self._unchanged_weight().clone()
        self._borrowed_as = None

    def secure_later(self, loss: Tensor) -> None:
        """Secure it at the next backward or update, if it is still alive."""
        if not self._owns_weight:
            weight = self._unchanged_weight()
            self._borrowed_as = weight._version, _digest(weight)
        _unsecured.add(self)
        if loss.requires_grad:
            loss.register_hook(_secure_all)
        _watch_optimizers()

    def gather(self, mesh: Any) -> None:
        """Secure a head whose rows are split across the mesh. Every rank is here now, and perhaps not at the read."""
        classes = self.shape[-1]
        if self._prefers_values():
            self._values, self._weight = _whole(self.compute(), len(self.shape) - 1, classes, mesh), None
        else:
            self._weight = _whole(self._unchanged_weight(), 0, classes, mesh)
            self._bias = None if self._bias is None else _whole(self._bias, 0, classes, mesh)

    def _prefers_values(self) -> bool:
        """The logits cost a second product. Before a backward, which sets the peak, they must be far the smaller."""
        tokens, width = self._hidden.shape[:-1].numel(), self._hidden.shape[-1]
        return tokens <= (width // 4 if torch.is_grad_enabled() else width)

    def _has_changed(self) -> bool:
        if self._weight is None or self._borrowed_as is None:
            return False
        weight, (version, digest) = self._weight, self._borrowed_as
        is_freed = weight.untyped_storage().size() == 0
        return is_freed or weight._version != version or not torch.equal(_digest(weight), digest)

    def _unchanged_weight(self) -> Tensor:
        if self._weight is None or self._has_changed():
            raise RuntimeError(
                "these logits can no longer be computed, because the head's weight was changed inside the trainer's "
                "step: read them before the change, or pass skip_logits=False"
            )
        return self._weight


def logits_of(finish: Callable[[Tensor], Tensor], hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """hidden has the dtype in which the head multiplied."""
    with without_autocast(hidden):
        bias = None if bias is None else bias.to(hidden.dtype)
        return finish(nn.functional.linear(hidden, weight.to(hidden.dtype), bias))


def _digest(weight: Tensor) -> Tensor:
    """The logits of a fixed token, `[V]`. They show a write that bumps no version, and take no copy of the weight."""
    token = torch.arange(weight.shape[1], dtype=torch.float32, device=weight.device).cos()
    with without_autocast(weight):
        return torch.mv(weight, token.to(weight.dtype)).nan_to_num()


def _whole(share: Tensor, axis: int, classes: int, mesh: Any) -> Tensor:
    from torch.distributed.tensor import DTensor, Shard

    layout = torch.empty((*share.shape[:axis], classes, *share.shape[axis + 1 :]), device="meta")
    split = DTensor.from_local(share, mesh, [Shard(axis)], run_check=False, shape=layout.shape, stride=layout.stride())
    whole = split.full_tensor()
    return whole.clone() if mesh.size() == 1 else whole


def _secure_all(*_: object) -> None:
    with torch.no_grad():
        while _unsecured:
            _unsecured.pop().secure()


@functools.cache
def _watch_optimizers() -> None:
    """A step's loss need not have come from the fused one."""
    register_optimizer_step_pre_hook(_secure_all)
