"""One call of a rewritten forward, in which the head's product moves into the loss function.

So all else that the forward does, such as adding a router's auxiliary loss, stays the model's own code.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hp_eager.precision import autocast_operand
from hp_modules._core.autocast import is_autocasting
from hp_modules._core.guards import are_plain
from hp_modules._layers.loss.casts import autocast_weight
from hp_modules._layers.loss.deferred import DeferredLogits, HeadCall, Steps, apply_steps
from hp_modules._layers.loss.heads import can_hold_loss, is_split, keeps_weight_until_backward, loss_in_head
from hp_modules._layers.loss.lazy import Defer, Demand, Need, Source
from hp_modules._layers.loss.product import HeadProduct, is_in_trainers_step
from hp_modules._layers.loss.requests import Head, Request
from hp_modules._layers.loss.rewrite import KEYWORD
from hp_modules._layers.loss.settings import LossSettings
from hp_modules._layers.loss.split import own_states, own_targets, whole_loss, whole_of
from hp_modules._layers.loss.targets import accuracy_of, log_probs_of, targets_of
from hp_modules._parallel.split import Split
from hp_modules._parallel.state import parallel_of
from hp_modules._parallel.stretch import whole_states
from hp_ops.layers import head_log_probs, head_loss

LOSS, LOG_PROBS = "linear_cross_entropy", "linear_log_probs"


class Wishes(NamedTuple):
    """What the caller wants of the head, beside or in place of the loss."""

    accuracy: bool = False
    log_probs: bool = False
    request: Request | None = None
    logits_to_keep: Any = 0


class FusedCall:
    """With a `demand`, the forward returns lazy logits, and otherwise None in their place."""

    def __init__(
        self, model: nn.Module, settings: LossSettings, backends: Mapping[str, str], wishes: Wishes,
        demand: Demand | None,
    ) -> None:  # fmt: skip
        self._model, self._settings, self._backends = model, settings, backends
        self._wishes, self._demand = wishes, demand
        self._head_calls: list[HeadCall] = []
        self._scored_steps: Steps | None = None
        self.found: dict[str, Any] = {}  # further fields of the output
        self.left_out_logits = False

    def head(self, child: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._settings.inner_forward is None:
            return self.defer(child, *args)
        if args or kwargs.get("labels") is not None:
            return child(*args, **kwargs)
        return self._settings.inner_forward(child, **kwargs, **{KEYWORD: _InnerCall(self)})

    def defer(self, head: Any, hidden: Any) -> Any:
        backend = self._backends[LOG_PROBS if self._wishes.log_probs else LOSS]
        # The forward may have changed the head since the call began.
        if not isinstance(hidden, Tensor) or hidden.dim() < 2 or not can_hold_loss(head, backend):
            return head(whole_states(hidden))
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
                if self._wishes.log_probs:
                    call.is_in_loss = True
                    return self._loss_from_log_probs(logits, options)
                hidden, split = own_states(call.hidden)
                loss, *kept = loss_in_head(call.head, hidden, functools.partial(self._loss, logits, options, split))
                call.is_in_loss, call.lazy = True, (logits.without_last_casts(), kept[0]) if kept else None
                return loss
        if args:
            return function(self.real(logits), *args[1:], **kwargs)
        return function(**{**kwargs, "logits": self.real(logits)})

    def settle(self) -> None:
        """Call the head now if the loss has not, before the forward goes on to code that could change it."""
        request = self._wishes.request
        for call in self._head_calls:
            if request is not None and call.result is None and not call.is_in_loss and not is_split(call.head):
                self._serve(request, call)
            if not call.is_in_loss:
                call.make()

    def real(self, value: Any) -> Any:
        return _map_logits(DeferredLogits.computed, value)

    def returned(self, value: Any) -> Any:
        return _map_logits(self._returned, value)

    def _returned(self, logits: DeferredLogits) -> Tensor | None:
        call = logits.call
        if self._scored_steps is not None and self._scored_steps != logits.without_last_casts():
            self.found.pop("scores", None)  # They are those of other logits than the trainer would have got.
            return logits.computed()
        if call.is_in_loss and call.lazy is None:
            self.left_out_logits = True
            return None
        if call.lazy is None or call.lazy[0] != logits.without_last_casts():
            return logits.computed()
        return apply_steps(logits.steps[len(call.lazy[0]) :], call.lazy[1])

    def _loss(
        self, logits: DeferredLogits, options: Mapping[str, Any], split: Split | None, hidden: Tensor, weight: Tensor,
        bias: Tensor | None, mesh: Any,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        """What the model's loss function gives for `logits`, and then lazy logits if the caller may want them.

        The head computes `linear(hidden, weight, bias)`. With a device `mesh`, those are this rank's rows of the head.
        With a `split`, `hidden` is this rank's stretch of the tokens.
        """
        demand, training, classes = self._demand, self._model.training, logits.shape[-1]
        if mesh is None and not are_plain(hidden, weight, bias, options["labels"], options["shift_labels"]):
            whole = self._whole(logits, options, whole_of(hidden, split), weight, bias)
            loss = self._settings.loss(whole, vocab_size=classes, **options)
            return (loss,) if demand is None else (loss, whole)
        if demand is not None and mesh is not None:
            demand.agree(training, mesh.get_group(), hidden.device)
        predicts_all = demand is not None and demand.needs[training] is Need.PREDICTIONS
        hidden, cast, count = autocast_operand(hidden), autocast_weight(weight), options["num_items_in_batch"]
        targets, ignored = targets_of(options).to(hidden.device), options["ignore_index"]
        loss, predictions = head_loss(
            hidden.flatten(0, -2),
            cast,
            own_targets(targets, split, ignored).flatten(),
            bias=bias,
            **logits.loss_options(),
            **_split(mesh, classes),
            ignore_index=ignored,
            reduction="mean" if count is None and split is None else "sum",
            predict="all" if predicts_all else "counted" if self._wishes.accuracy else "none",
            backend=self._backends[LOSS],
        )
        if split is not None:
            loss = whole_loss(loss, split, targets != ignored if count is None else None)
            predictions = None if predictions is None else split.gather(predictions.view(hidden.shape[:-1]))
        if predictions is not None and self._wishes.accuracy:
            self.found["token_accuracy"] = accuracy_of(predictions, options)
        if count is not None:
            loss = _divided(loss, count)
        if demand is None:
            return (loss,)
        hidden = whole_of(hidden, split)  # Any one rank may read the logits.
        known = predictions.view(hidden.shape[:-1]) if predictions is not None and predicts_all else None
        return loss, self._lazy(logits, loss, known, hidden, weight, cast, bias, mesh)

    def _loss_from_log_probs(self, logits: DeferredLogits, options: Mapping[str, Any]) -> Tensor:
        head, (hidden, split) = logits.call.head, own_states(logits.call.hidden)
        log_probs, entropy = loss_in_head(head, hidden, functools.partial(self._log_probs, logits, options, split))
        self.found["log_probs"], self.found["entropy"] = log_probs, entropy.to(log_probs.dtype)
        count = options["num_items_in_batch"]
        if count is None:
            count = (targets_of(options) != options["ignore_index"]).sum()
        return _divided(-log_probs.sum(), count)

    def _log_probs(
        self, logits: DeferredLogits, options: Mapping[str, Any], split: Split | None, hidden: Tensor, weight: Tensor,
        bias: Tensor | None, mesh: Any,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        if mesh is None and not are_plain(hidden, weight, bias, options["labels"], options["shift_labels"]):
            whole = self._whole(logits, options, whole_of(hidden, split), weight, bias)
            return tuple(log_probs_of(whole, options).values())
        targets = targets_of(options).to(hidden.device).view(logits.shape[:-1])
        results = head_log_probs(
            hidden,
            autocast_weight(weight),
            own_targets(targets, split, options["ignore_index"]),
            bias=bias,
            **logits.loss_options(),
            **_split(mesh, logits.shape[-1]),
            ignore_index=options["ignore_index"],
            return_entropy=True,
            metrics=("is_top1",) if self._wishes.accuracy else (),
            backend=self._backends[LOG_PROBS],
        )
        log_probs, entropy, *is_top1 = (whole_of(each, split) for each in results)
        if is_top1:
            self.found["token_accuracy"] = is_top1[0].sum() / (targets != options["ignore_index"]).sum().clamp_min(1)
        return log_probs, entropy

    def _whole(
        self, logits: DeferredLogits, options: Mapping[str, Any], hidden: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        """The logits, for operands that our operators do not take."""
        whole = apply_steps(logits.without_last_casts(), nn.functional.linear(hidden, weight, bias))
        if self._wishes.accuracy:
            self.found["token_accuracy"] = accuracy_of(whole.argmax(-1), options)
        return whole

    def _serve(self, request: Request, call: HeadCall) -> None:
        """Make the head's call for a trainer's request."""
        logits, has_scores = DeferredLogits(call, call.steps, call.hidden.dtype), False
        may_be_freed = not keeps_weight_until_backward(call.head, self._model)

        def score(hidden: Tensor, weight: Tensor, bias: Tensor | None, mesh: None) -> tuple[Tensor, ...]:
            nonlocal has_scores
            if are_plain(hidden, weight, bias):
                states, cast = autocast_operand(hidden), autocast_weight(weight)
                head = Head(states, cast, bias, logits.loss_options(), self._wishes.logits_to_keep, may_be_freed)
                if (scores := request.score(head)) is not None:
                    has_scores = True
                    if not request.keeps_logits:
                        return scores
                    return *scores, self._lazy(logits, scores[0], None, states, weight, cast, bias, None)
            return hidden.new_zeros(()), nn.functional.linear(hidden, weight, bias)

        results = list(loss_in_head(call.head, whole_states(call.hidden), score))
        if not has_scores:
            call.result = results[-1]
            return
        call.is_in_loss, self._scored_steps = True, logits.without_last_casts()
        call.lazy = (self._scored_steps, results.pop()) if request.keeps_logits else None
        self.found["scores"] = tuple(results)

    def _lazy(
        self, logits: DeferredLogits, loss: Tensor, predictions: Tensor | None, hidden: Tensor, weight: Tensor,
        cast: Tensor, bias: Tensor | None, mesh: Any,
    ) -> Tensor:  # fmt: skip
        """Lazy logits beside `loss`, which was computed from hidden and `cast`: the weight as autocast gives it."""
        assert self._demand is not None
        finish, classes = functools.partial(apply_steps, logits.without_last_casts()), logits.shape[-1]
        product = HeadProduct(hidden, cast, bias, finish, classes, owns_weight=cast is not weight)
        if mesh is not None:
            product.gather(mesh)
        elif self._can_wait(logits.call.head, loss, cast, cast is not weight):
            product.secure_later(loss)
        else:
            product.secure()
        is_shared = mesh is not None or parallel_of(self._model) is not None
        source = Source(product, loss, predictions, self._demand.listener(self._model.training, is_shared, bias))
        first_row = 0 if mesh is None else mesh.get_local_rank() * -(-classes // mesh.size())
        lazy: Tensor = Defer.apply(source, first_row, hidden, weight, bias)  # type: ignore[no-untyped-call]
        return lazy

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


def _split(mesh: Any, classes: int) -> dict[str, Any]:
    return {} if mesh is None else {"group": mesh.get_group(), "classes": classes}


def _divided(loss: Tensor, count: Tensor | int) -> Tensor:
    return torch.div(loss, count.to(loss.device) if isinstance(count, Tensor) else count)
