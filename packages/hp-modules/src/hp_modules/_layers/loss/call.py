"""One call of a rewritten forward, in which the head's product moves into the loss function.

So all else that the forward does, such as adding a router's auxiliary loss, stays the model's own code.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from hp_eager.precision import autocast_operand
from hp_modules._core.autocast import is_autocasting
from hp_modules._core.guards import are_plain
from hp_modules._layers.loss.casts import autocast_weight
from hp_modules._layers.loss.deferred import DeferredLogits, HeadCall, apply_steps
from hp_modules._layers.loss.heads import can_hold_loss, keeps_weight_until_backward, loss_in_head
from hp_modules._layers.loss.lazy import Defer, Demand, Need, Source
from hp_modules._layers.loss.product import HeadProduct, is_in_trainers_step
from hp_modules._layers.loss.rewrite import KEYWORD
from hp_modules._layers.loss.settings import LossSettings
from hp_ops.layers import head_loss


class FusedCall:
    """With a `demand`, the forward returns lazy logits, and otherwise None in their place."""

    def __init__(
        self, model: nn.Module, settings: LossSettings, backend: str, wants_accuracy: bool, demand: Demand | None
    ) -> None:
        self._model, self._settings, self._backend = model, settings, backend
        self._wants_accuracy, self._demand = wants_accuracy, demand
        self._head_calls: list[HeadCall] = []
        self.accuracy: Tensor | None = None
        self.left_out_logits = False

    def head(self, child: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._settings.inner_forward is None:
            return self.defer(child, *args)
        if args or kwargs.get("labels") is not None:
            return child(*args, **kwargs)
        return self._settings.inner_forward(child, **kwargs, **{KEYWORD: _InnerCall(self)})

    def defer(self, head: Any, hidden: Any) -> Any:
        # The forward may have changed the head since the call began.
        if not isinstance(hidden, Tensor) or hidden.dim() < 2 or not can_hold_loss(head, self._backend):
            return head(hidden)
        self._head_calls.append(HeadCall(head, hidden))
        device = hidden.device.type
        is_autocast = is_autocasting(hidden) and hidden.dtype != torch.float64
        return DeferredLogits(
            self._head_calls[-1], (), torch.get_autocast_dtype(device) if is_autocast else hidden.dtype
        )

    def loss(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        logits = args[0] if args else kwargs["logits"]
        if isinstance(logits, DeferredLogits) and logits.call.result is None and function is self._settings.loss:
            classes, options = _loss_arguments(*args, **kwargs)
            if classes == logits.shape[-1] and _has_target_for_each(logits, options):
                call = logits.call
                loss, *kept = loss_in_head(call.head, call.hidden, functools.partial(self._loss, logits, options))
                call.is_in_loss, call.lazy = True, (logits.without_last_casts(), kept[0]) if kept else None
                return loss
        if args:
            return function(self.real(logits), *args[1:], **kwargs)
        return function(**{**kwargs, "logits": self.real(logits)})

    def settle(self) -> None:
        """Call the head now if the loss has not, before the forward goes on to code that could change it."""
        for call in self._head_calls:
            if not call.is_in_loss:
                call.make()

    def real(self, value: Any) -> Any:
        return _map_logits(DeferredLogits.computed, value)

    def returned(self, value: Any) -> Any:
        return _map_logits(self._returned, value)

    def _returned(self, logits: DeferredLogits) -> Tensor | None:
        call = logits.call
        if call.is_in_loss and call.lazy is None:
            self.left_out_logits = True
            return None
        if call.lazy is None or call.lazy[0] != logits.without_last_casts():
            return logits.computed()
        return apply_steps(logits.steps[len(call.lazy[0]) :], call.lazy[1])

    def _loss(
        self, logits: DeferredLogits, options: Mapping[str, Any], hidden: Tensor, weight: Tensor, bias: Tensor | None,
        mesh: Any,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        """What the model's loss function gives for `logits`, and then lazy logits if the caller may want them.

        The head computes `linear(hidden, weight, bias)`. With a device `mesh`, those are this rank's rows of the head.
        """
        demand, training, classes = self._demand, self._model.training, logits.shape[-1]
        finish = functools.partial(apply_steps, logits.without_last_casts())
        if mesh is None and not are_plain(hidden, weight, bias, options["labels"], options["shift_labels"]):
            whole = finish(nn.functional.linear(hidden, weight, bias))
            self.accuracy = accuracy_of(whole.argmax(-1), options) if self._wants_accuracy else None
            loss = self._settings.loss(whole, vocab_size=classes, **options)
            return (loss,) if demand is None else (loss, whole)
        if demand is not None and mesh is not None:
            demand.agree(training, mesh.get_group(), hidden.device)
        predicts_all = demand is not None and demand.needs[training] is Need.PREDICTIONS
        hidden, cast, count = autocast_operand(hidden), autocast_weight(weight), options["num_items_in_batch"]
        loss, predictions = head_loss(
            hidden.flatten(0, -2),
            cast,
            _targets(options).to(hidden.device),
            bias=bias,
            **logits.loss_options(),
            group=None if mesh is None else mesh.get_group(),
            classes=None if mesh is None else classes,
            ignore_index=options["ignore_index"],
            reduction="mean" if count is None else "sum",
            predict="all" if predicts_all else "counted" if self._wants_accuracy else "none",
            backend=self._backend,
        )
        if predictions is not None and self._wants_accuracy:
            self.accuracy = accuracy_of(predictions, options)
        if count is not None:
            loss = torch.div(loss, count.to(loss.device) if isinstance(count, Tensor) else count)
        if demand is None:
            return (loss,)
        product = HeadProduct(hidden, cast, bias, finish, classes, owns_weight=cast is not weight)
        if mesh is not None:
            product.gather(mesh)
        elif self._can_wait(logits.call.head, loss, cast, cast is not weight):
            product.secure_later(loss)
        else:
            product.secure()
        known = predictions.view(hidden.shape[:-1]) if predictions is not None and predicts_all else None
        source = Source(product, loss, known, demand.listener(training, mesh is not None, bias))
        first_row = 0 if mesh is None else mesh.get_local_rank() * -(-classes // mesh.size())
        return loss, Defer.apply(source, first_row, hidden, weight, bias)  # type: ignore[no-untyped-call]

    def _can_wait(self, head: nn.Module, loss: Tensor, weight: Tensor, owns_weight: bool) -> bool:
        """Whether the logits may do without a copy of their own for now. A graph holds a cast weight in any case."""
        if owns_weight:
            return loss.requires_grad or is_in_trainers_step()
        return not weight.is_inference() and is_in_trainers_step() and keeps_weight_until_backward(head, self._model)


class _InnerCall:
    """For the language model inside a vision-language model. It has no labels, and returns its logits deferred."""

    def __init__(self, outer: FusedCall) -> None:
        self._outer = outer

    def head(self, head: Any, hidden: Any) -> Any:
        return self._outer.defer(head, hidden)

    def settle(self) -> None:
        pass

    def returned(self, value: Any) -> Any:
        return value

    real = returned


def _map_logits(function: Any, value: Any) -> Any:
    """`value` is the logits, or the output of an inner language model, as a ModelOutput or a tuple."""
    if isinstance(value, DeferredLogits):
        return function(value)
    if type(value) is tuple:
        return tuple(function(each) if isinstance(each, DeferredLogits) else each for each in value)
    if isinstance(value, dict) and isinstance(value.get("logits"), DeferredLogits):
        return type(value)(**dict(value.items(), logits=function(value["logits"])))
    return value


def _loss_arguments(
    logits: Any, labels: Any, vocab_size: int, num_items_in_batch: Any = None, ignore_index: int = -100,
    shift_labels: Any = None, **unused: Any,
) -> tuple[int, dict[str, Any]]:  # fmt: skip
    """This has the signature of Transformers' causal loss."""
    return vocab_size, {
        "labels": labels,
        "num_items_in_batch": num_items_in_batch,
        "ignore_index": ignore_index,
        "shift_labels": shift_labels,
    }


def _has_target_for_each(logits: DeferredLogits, options: Mapping[str, Any]) -> bool:
    labels = options["labels"] if options["shift_labels"] is None else options["shift_labels"]
    return isinstance(labels, Tensor) and labels.dtype == torch.int64 and labels.numel() == math.prod(logits.shape[:-1])


def _targets(options: Mapping[str, Any]) -> Tensor:
    """The token that each position should predict, flattened."""
    targets: Tensor | None = options.get("shift_labels")
    if targets is None:
        labels = options["labels"]
        # Ascend pads int64 on its slow AI CPU.
        targets = torch.cat((labels[..., 1:], torch.full_like(labels[..., :1], options.get("ignore_index", -100))), -1)
    return targets.flatten()


def accuracy_of(predictions: Tensor, options: Mapping[str, Any]) -> Tensor:
    """`options` has `labels`, and perhaps the loss function's other arguments."""
    targets = _targets(options).to(predictions.device)
    counted = targets != options.get("ignore_index", -100)
    accuracy: Tensor = ((predictions.flatten() == targets) & counted).sum() / counted.sum().clamp_min(1)
    return accuracy
