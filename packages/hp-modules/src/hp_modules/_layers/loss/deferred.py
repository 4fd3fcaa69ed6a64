"""The model as its own forward sees it for one call, with the head's product moved into the loss function.

So all else that the forward does, such as adding a router's auxiliary loss, stays the model's own code.
"""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from hp_modules._core.fusion import fusion_of
from hp_modules._core.guards import are_plain
from hp_modules._layers.loss.heads import loss_in_head
from hp_modules._layers.loss.lazy import Defer, Demand, Need, Source
from hp_modules._layers.loss.product import HeadProduct
from hp_ops.layers import head_loss


class DeferredLogits:
    """Stands for `outer * head(hidden)`, or once capped for `outer * tanh(inner * head(hidden))`.

    An operation that does not keep that form computes the logits, and from then on the forward has a real tensor.
    """

    def __init__(self, head: Any, hidden: Tensor, outer: float | None = None, inner: float | None = None) -> None:
        self.head, self.hidden, self.outer, self.inner = head, hidden, outer, inner
        self.device, self.dtype, self.shape = hidden.device, hidden.dtype, (*hidden.shape[:-1], head.out_features)

    def finish(self, logits: Tensor) -> Tensor:
        return _scaled_and_capped(self.outer, self.inner, logits)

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
    """Goes to the model's forward as `self`. `path` leads to the head, perhaps through an inner language model.

    With a `demand`, the call leaves logits in `logits`, which are lazy unless the forward had to compute them.
    """

    def __init__(self, model: Any, path: tuple[str, ...], wants_accuracy: bool, demand: Demand | None = None) -> None:
        self._model, self._path, self._wants_accuracy, self._demand = model, path, wants_accuracy, demand
        self.logits: Tensor | None = None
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
            return self._stock_loss(logits, labels, vocab_size, options)[0]
        loss_of = functools.partial(self._loss, logits, labels, vocab_size, options)
        loss, *kept = loss_in_head(logits.head, logits.hidden, loss_of)
        self.logits = kept[0] if kept else None
        return loss

    def _stock_loss(
        self, logits: Tensor, labels: Tensor, vocab_size: int, options: Mapping[str, Any]
    ) -> tuple[Tensor, ...]:
        self.accuracy = accuracy_of(logits.argmax(-1), labels, options) if self._wants_accuracy else None
        loss = self._model.loss_function(logits, labels, vocab_size, **options)
        self.logits = None if self._demand is None else logits
        return (loss,) if self._demand is None else (loss, logits)

    def _loss(
        self, logits: DeferredLogits, labels: Tensor, vocab_size: int, options: Mapping[str, Any], hidden: Tensor,
        weight: Tensor, bias: Tensor | None, mesh: Any,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        """What the model's loss function gives for `logits`, and then lazy logits if the caller may want them.

        The head computes `linear(hidden, weight, bias)`. With a device `mesh`, those are this rank's rows of the head.
        """
        if mesh is None and not are_plain(hidden, weight, bias, labels, options.get("shift_labels")):
            whole = logits.finish(nn.functional.linear(hidden, weight, bias))
            return self._stock_loss(whole, labels, vocab_size, options)
        (targets, ignore_index), count = _targets(labels, options), options.get("num_items_in_batch")
        demand, training = self._demand, self._model.training
        predicts_all = demand is not None and demand.needs[training] is Need.PREDICTIONS
        classes = weight.shape[0] if mesh is None else logits.shape[-1]
        loss, predictions = head_loss(
            hidden.flatten(0, -2),
            weight,
            targets.to(hidden.device),
            bias=bias,
            **logits.loss_options(),
            group=None if mesh is None else mesh.get_group(),
            classes=None if mesh is None else classes,
            ignore_index=ignore_index,
            reduction="mean" if count is None else "sum",
            predict="all" if predicts_all else "counted" if self._wants_accuracy else "none",
            backend=fusion_of(self._model).backends["linear_cross_entropy"],
        )
        if predictions is not None and self._wants_accuracy:
            self.accuracy = accuracy_of(predictions, labels, options)
        if count is not None:
            loss = torch.div(loss, count.to(loss.device) if isinstance(count, Tensor) else count)
        if demand is None:
            return (loss,)
        first_row = 0 if mesh is None else mesh.get_local_rank() * -(-classes // mesh.size())
        finish = functools.partial(_scaled_and_capped, logits.outer, logits.inner)
        product = HeadProduct(logits.head, hidden, weight, bias, first_row, classes, finish)
        known = predictions.view(hidden.shape[:-1]) if predictions is not None and predicts_all else None
        source = Source(product, known, functools.partial(demand.raise_to, training))
        return loss, Defer.apply(source, hidden, weight, bias)  # type: ignore[no-untyped-call]


class _DeferringModel(WithoutLogits):
    """The language model inside a vision-language model. Calling it gives an output whose logits are deferred."""

    def __init__(self, model: Any, path: tuple[str, ...]) -> None:
        super().__init__(model, path, wants_accuracy=False)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return type(self._model).forward(self, *args, **kwargs)


def _scaled_and_capped(outer: float | None, inner: float | None, logits: Tensor) -> Tensor:
    logits = logits if inner is None else torch.tanh(logits * inner)
    return logits if outer is None else logits * outer


def _targets(labels: Tensor, options: Mapping[str, Any]) -> tuple[Tensor, int]:
    """The token that each position should predict, flattened, and the value that marks an ignored position."""
    targets, ignore_index = options.get("shift_labels"), options.get("ignore_index", -100)
    if targets is None:
        # Ascend pads int64 on its slow AI CPU.
        targets = torch.cat((labels[..., 1:], torch.full_like(labels[..., :1], ignore_index)), -1)
    return targets.flatten(), ignore_index


def accuracy_of(predictions: Tensor, labels: Tensor, options: Mapping[str, Any]) -> Tensor:
    targets, ignore_index = _targets(labels, options)
    targets = targets.to(predictions.device)
    counted = targets != ignore_index
    return ((predictions.flatten() == targets) & counted).sum() / counted.sum().clamp_min(1)
