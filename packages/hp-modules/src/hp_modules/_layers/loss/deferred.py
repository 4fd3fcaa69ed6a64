"""What a model's forward holds in place of its logits, between its head and its loss function."""

import math
from typing import Any

import torch
from torch import Tensor

from hp_modules._parallel.stretch import whole_states

# Each is "mul" or "div" with a positive number, "to" with a dtype that loses nothing, or "tanh", which comes once.
Steps = tuple[tuple[str, Any], ...]


def apply_steps(steps: Steps, logits: Tensor) -> Tensor:
    for method, argument in steps:
        logits = logits.tanh() if method == "tanh" else getattr(logits, method)(argument)
    return logits


class HeadCall:
    """A call of the head that has been put off."""

    def __init__(self, head: Any, hidden: Tensor) -> None:
        self.head, self.hidden = head, hidden
        self.result: Tensor | None = None
        self.steps: Steps = ()  # those of the latest logits that the forward has derived from it
        self.is_in_loss = False  # whether the fused loss has made the call
        self.lazy: tuple[Steps, Tensor] | None = None  # lazy logits from that call, and the steps that they include

    def make(self) -> Tensor:
        if self.result is None:
            self.result = self.head(whole_states(self.hidden))
        assert self.result is not None
        return self.result


class DeferredLogits:
    """Stands for `apply_steps(steps, head(hidden))`.

    An operation that is no such step computes the logits, and from then on the forward has a real tensor.
    """

    def __init__(self, call: HeadCall, steps: Steps, dtype: torch.dtype) -> None:
        self.call, self.steps, self.dtype, self.device = call, steps, dtype, call.hidden.device
        # Dynamo in torch 2.7 cannot call `torch.Size` on symbolic sizes.
        self.shape = call.hidden.shape[:-1] + torch.Size([call.head.out_features])
        self._values: Tensor | None = None

    def computed(self) -> Tensor:
        if self._values is None:
            self._values = apply_steps(self.steps, self.call.make())
        return self._values

    def without_last_casts(self) -> Steps:
        steps = self.steps
        while steps and steps[-1][0] == "to":
            steps = steps[:-1]
        return steps

    def loss_options(self) -> dict[str, Any]:
        """The steps as `head_loss` takes them."""
        factor, before_tanh = 1.0, None
        for method, argument in self.steps:
            if method == "tanh":
                factor, before_tanh = 1.0, factor
            elif method != "to":
                factor = factor * argument if method == "mul" else factor / argument
        if before_tanh is None:
            return {"logit_scale": factor}
        return {"logit_scale": before_tanh * factor, "softcap": factor}

    def _then(self, method: str, argument: Any = None) -> "DeferredLogits":
        self.call.steps = (*self.steps, (method, argument))
        return DeferredLogits(self.call, self.call.steps, argument if method == "to" else self.dtype)

    def __mul__(self, factor: Any) -> Any:
        return self._then("mul", factor) if _is_positive(factor) else self.computed() * factor

    def __rmul__(self, factor: Any) -> Any:
        return self._then("mul", factor) if _is_positive(factor) else factor * self.computed()

    def __truediv__(self, divisor: Any) -> Any:
        return self._then("div", divisor) if _is_positive(divisor) else self.computed() / divisor

    def __rtruediv__(self, dividend: Any) -> Any:
        return dividend / self.computed()

    def tanh(self) -> Any:
        is_capped = any(method == "tanh" for method, _ in self.steps)
        return self.computed().tanh() if is_capped else self._then("tanh")

    def to(self, *args: Any, **kwargs: Any) -> Any:
        targets = [*args, *kwargs.values()]
        if len(targets) == 1 and isinstance(targets[0], torch.dtype):
            if targets[0] == self.dtype or (targets[0] == torch.float32 and self.dtype != torch.float64):
                return self._then("to", targets[0])
        elif len(targets) == 1 and isinstance(targets[0], torch.device) and targets[0] == self.device:
            return self
        return self.computed().to(*args, **kwargs)

    def contiguous(self) -> "DeferredLogits":
        return self

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def float(self) -> Any:
        return self.to(torch.float32)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.tanh:
            return args[0].tanh()
        return func(*[each.computed() if isinstance(each, cls) else each for each in args], **(kwargs or {}))


def _is_positive(factor: object) -> bool:
    return isinstance(factor, (int, float)) and 0 < factor < math.inf
