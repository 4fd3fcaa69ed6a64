"""The model as its own forward sees it for one call, with the head's product moved into the loss function.

So all else that the forward does, such as adding a router's auxiliary loss, stays the model's own code.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

import hp_ops
from hp_modules._core.fusion import fusion_of
from hp_modules._core.guards import are_plain, can_skip_call


class DeferredLogits:
    """Stands for `outer * head(hidden)`, or once capped for `outer * tanh(inner * head(hidden))`.

    An operation that does not keep that form computes the logits, and from then on the forward has a real tensor.
    """

    def __init__(self, head: Any, hidden: Tensor, outer: float | None = None, inner: float | None = None) -> None:
        self.head, self.hidden, self.outer, self.inner = head, hidden, outer, inner
        self.device, self.dtype, self.shape = hidden.device, hidden.dtype, (*hidden.shape[:-1], head.out_features)

    def finish(self, logits: Tensor) -> Tensor:
        logits = logits if self.inner is None else torch.tanh(logits * self.inner)
        return logits if self.outer is None else logits * self.outer

    def computed(self) -> Tensor:
        return self.finish(self.head(self.hidden))

    def loss_options(self) -> dict[str, Any]:
        if self.inner is None:
            return {} if self.outer is None else {"logit_scale": self.outer}
        cap = 1.0 if self.outer is None else self.outer
        return {"logit_scale": self.inner * cap, "softcap": cap}

    def __mul__(self, factor: Any) -> Any:
        if not isinstance(factor, (int, float)) or factor <= 0:
            return self.computed() * factor
        return DeferredLogits(self.head, self.hidden, factor if self.outer is None else self.outer * factor, self.inner)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> Any:
        return self * (1 / divisor) if isinstance(divisor, (int, float)) else self.computed() / divisor

    def __rtruediv__(self, dividend: Any) -> Any:
        return dividend / self.computed()

    def tanh(self) -> Any:
        if self.inner is not None:
            return self.computed().tanh()
        return DeferredLogits(self.head, self.hidden, None, 1.0 if self.outer is None else self.outer)

    def to(self, *args: Any, **kwargs: Any) -> "DeferredLogits":
        """The loss is computed in fp32 and beside the head, whatever the forward asks for."""
        return self

    float = contiguous = to

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.tanh:
            return args[0].tanh()
        return func(*[each.computed() if isinstance(each, cls) else each for each in args], **(kwargs or {}))


class _DeferringHead:
    """A head whose call computes nothing. Its attributes, such as the weight's dtype, are the real head's."""

    def __init__(self, head: nn.Module) -> None:
        self._head = head

    def __getattr__(self, name: str) -> Any:
        return getattr(self._head, name)

    def __call__(self, hidden: Tensor) -> DeferredLogits:
        return DeferredLogits(self._head, hidden)


class WithoutLogits:
    """Goes to the model's forward as `self`. `path` leads to the head, perhaps through an inner language model."""

    def __init__(self, model: Any, path: tuple[str, ...], wants_accuracy: bool) -> None:
        self._model, self._path, self._wants_accuracy = model, path, wants_accuracy
        self.accuracy: Tensor | None = None

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._model, name)
        if name != self._path[0]:
            return found
        if len(self._path) == 1:
            return _DeferringHead(found)
        return _DeferringModel(found, self._path[1:])

    def loss_function(self, logits: Any, labels: Tensor, vocab_size: int, **options: Any) -> Tensor:
        if not isinstance(logits, DeferredLogits):
            return self._stock_loss(logits, labels, vocab_size, options)
        head, loss_of = logits.head, functools.partial(self._loss, logits, labels, vocab_size, options)
        if can_skip_call(head, nn.Linear):
            return loss_of(logits.hidden, head.weight, head.bias)
        # torch.compile stops at FSDP's hooks in any case.
        return torch.compiler.disable(_LossForLinear(loss_of).call)(head, logits.hidden)  # type: ignore[no-any-return]

    def _stock_loss(self, logits: Tensor, labels: Tensor, vocab_size: int, options: Mapping[str, Any]) -> Tensor:
        self.accuracy = accuracy_of(logits, labels, options) if self._wants_accuracy else None
        loss: Tensor = self._model.loss_function(logits, labels, vocab_size, **options)
        return loss

    def _loss(
        self, logits: DeferredLogits, labels: Tensor, vocab_size: int, options: Mapping[str, Any], hidden: Tensor,
        weight: Tensor, bias: Tensor | None,
    ) -> Tensor:  # fmt: skip
        """What the model's loss function gives for `logits`, whose head computes `linear(hidden, weight, bias)`."""
        if not are_plain(hidden, weight, bias, labels, options.get("shift_labels")):
            return self._stock_loss(
                logits.finish(nn.functional.linear(hidden, weight, bias)), labels, vocab_size, options
            )
        (targets, ignore_index), count = _targets(labels, options), options.get("num_items_in_batch")
        head_options: dict[str, Any] = {**logits.loss_options(), **({} if bias is None else {"bias": bias})}
        result: Any = hp_ops.linear_cross_entropy(
            hidden.flatten(0, -2),
            weight,
            targets.to(hidden.device),
            **head_options,
            ignore_index=ignore_index,
            reduction="mean" if count is None else "sum",
            return_accuracy=self._wants_accuracy,
            backend=fusion_of(self._model).backends["linear_cross_entropy"],
        )
        loss: Tensor
        loss, self.accuracy = result if self._wants_accuracy else (result, None)
        return loss if count is None else torch.div(loss, count.to(loss.device) if isinstance(count, Tensor) else count)


class _DeferringModel(WithoutLogits):
    """The language model inside a vision-language model. Calling it gives an output whose logits are deferred."""

    def __init__(self, model: Any, path: tuple[str, ...]) -> None:
        super().__init__(model, path, wants_accuracy=False)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return type(self._model).forward(self, *args, **kwargs)


class _LossForLinear(TorchFunctionMode):
    """Makes a Linear return the loss, for a head whose weight is whole and on the device only during its own call."""

    def __init__(self, loss_of: Callable[..., Tensor]) -> None:
        super().__init__()
        self._loss_of = loss_of

    def call(self, head: nn.Module, hidden: Tensor) -> Tensor:
        with self:
            loss: Tensor = head(hidden)
        return loss.to(torch.promote_types(loss.dtype, torch.float32))  # FSDP may have cast it, as it would the logits.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._loss_of if func is nn.functional.linear else func)(*args, **(kwargs or {}))


def _targets(labels: Tensor, options: Mapping[str, Any]) -> tuple[Tensor, int]:
    """The token that each position should predict, flattened, and the value that marks an ignored position."""
    targets, ignore_index = options.get("shift_labels"), options.get("ignore_index", -100)
    if targets is None:
        targets = nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    return targets.flatten(), ignore_index


def accuracy_of(logits: Tensor, labels: Tensor, options: Mapping[str, Any]) -> Tensor:
    targets, ignore_index = _targets(labels, options)
    targets = targets.to(logits.device)
    counted = targets != ignore_index
    return ((logits.argmax(-1).flatten() == targets) & counted).sum() / counted.sum().clamp_min(1)
