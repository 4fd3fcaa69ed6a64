"""A head's matrix product that the fused loss never wrote out, with what it takes to compute it later."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from hp_eager.precision import without_autocast

_ARGMAX_ROWS = 256
_unread: "weakref.WeakSet[HeadProduct]" = weakref.WeakSet()


class HeadProduct:
    """Stands for `finish(linear(hidden, weight, bias))`, `[..., V]`.

    weight and bias are what the head's call saw: its rows from `first_row` on, which FSDP or ZeRO-3 may have released.
    """

    def __init__(
        self, head: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, first_row: int, classes: int,
        finish: Callable[[Tensor], Tensor],
    ) -> None:  # fmt: skip
        self._head, self._hidden, self._finish = head, hidden.detach(), finish
        self._parameters = {"weight": weight} | ({} if bias is None else {"bias": bias})
        self._rows = slice(first_row, first_row + len(weight))
        self._values: Tensor | None = None
        self.device, self.shape = hidden.device, (*hidden.shape[:-1], classes)
        is_autocast = torch.is_autocast_enabled(hidden.device.type) and hidden.dtype != torch.float64
        self.dtype = torch.get_autocast_dtype(hidden.device.type) if is_autocast else hidden.dtype
        if weight.requires_grad and weight is head.weight and len(weight) == classes:
            _watch_optimizers()
            _unread.add(self)

    def compute(self) -> Tensor:
        with torch.no_grad():
            return self._logits(self._hidden, *self._whole()) if self._values is None else self._values.clone()

    def argmax(self) -> Tensor:
        if self._values is not None:
            return self._values.argmax(-1)
        with torch.no_grad():
            parameters, chunks = self._whole(), self._hidden.flatten(0, -2).split(_ARGMAX_ROWS)
            return torch.cat([self._logits(rows, *parameters).argmax(-1) for rows in chunks]).view(self.shape[:-1])

    def gradients(self, d_logits: Tensor, wanted: list[bool]) -> list[Tensor | None]:
        """Those of hidden, and of our rows of weight and bias. Under tensor parallelism hidden's is a partial sum."""
        rows = [each[self._rows] for each in self._whole()]
        operands = [
            each.detach().requires_grad_(want) for each, want in zip([self._hidden, *rows], wanted, strict=False)
        ]
        with torch.enable_grad():
            logits = self._logits(*operands)
        trained = [each for each in operands if each.requires_grad]
        found = iter(torch.autograd.grad(logits, trained, d_logits[..., self._rows]))
        return [next(found) if want else None for want in wanted]

    def survive_update(self) -> None:
        """Keep the smaller of the logits and a copy of the weight, because the optimizer is about to change it."""
        if all(map(_is_resident, self._parameters.values())):
            if self.shape[-1] * self._hidden.shape[:-1].numel() <= self._parameters["weight"].numel():
                self._values = self.compute()
            else:
                self._parameters = {
                    name: each.detach().to(self.dtype, copy=True) for name, each in self._parameters.items()
                }

    def _logits(self, hidden: Tensor, *parameters: Tensor) -> Tensor:
        with without_autocast(hidden):
            return self._finish(nn.functional.linear(hidden.to(self.dtype), *parameters)).to(self.dtype)

    def _whole(self) -> list[Tensor]:
        """The whole weight and bias. Gathering a sharded one is a collective, which every rank must reach."""
        wholes = [
            seen if _is_resident(seen) and len(seen) == self.shape[-1] else _gathered(getattr(self._head, name))
            for name, seen in self._parameters.items()
        ]
        return [each.detach().to(self.device, self.dtype) for each in wholes]


def _is_resident(tensor: Tensor) -> bool:
    return tensor.numel() > 0 and tensor.untyped_storage().size() > 0


def _gathered(parameter: Any) -> Tensor:
    if hasattr(parameter, "full_tensor"):
        whole: Tensor = parameter.detach().to(parameter.device_mesh.device_type).full_tensor()
        return whole
    if hasattr(parameter, "ds_id"):
        import deepspeed  # type: ignore[import-not-found,unused-ignore]

        with deepspeed.zero.GatheredParameters([parameter]):
            return parameter.detach().clone()  # type: ignore[no-any-return]
    raise RuntimeError(
        "these logits were read after the head's weight was released: read them before backward, or call the model "
        "with skip_logits=False"
    )


@functools.cache
def _watch_optimizers() -> None:
    """A loop may keep a model's output, and read its logits only after the update."""

    def before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
        while _unread:
            _unread.pop().survive_update()

    register_optimizer_step_pre_hook(before_step)
