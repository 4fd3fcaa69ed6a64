"""For trainers that call the model without labels, and take log-probabilities from its logits afterwards."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

import hp_ops
from hp_modules._core.fusion import find_fusion
from hp_modules._core.guards import belongs_to_fsdp
from hp_modules._layers.loss.factory import why_not_fused
from hp_modules._layers.loss.lazy import Demand, LazyLogits, Need, demand_on
from hp_modules._layers.loss.requests import Head, Request, Score
from hp_modules._trainers.entry import Call
from hp_modules._trainers.scored_logits import Scores, scored


def demand_in(model: object) -> Demand | None:
    """That of the fused model inside these wrappers, if its head can serve a request now."""
    if not isinstance(model, nn.Module) or model._compiled_call_impl is not None:
        return None
    for module in model.modules():
        if (demand := demand_on(module)) is not None and find_fusion(module):
            is_open = demand.needs.get(module.training, Need.NOTHING) < Need.LOGITS
            return demand if is_open and why_not_fused(module) is None else None
    return None


@contextlib.contextmanager
def _asking(demand: Demand, request: Request) -> Iterator[None]:
    before, demand.request = demand.request, request
    try:
        yield
    finally:
        demand.request = before


def scores_from(model: nn.Module, inputs: Mapping[str, Any], score: Score) -> tuple[Tensor, ...] | None:
    """What `score` gives for the `Head` of `model(**inputs)`, with no logits. None asks for the trainer's own way."""
    demand = demand_in(model)
    if demand is None:
        return None
    is_hooked = _has_output_hook(model)
    with _asking(demand, Request(score, keeps_logits=is_hooked)):
        output = model(**inputs)
    scores: tuple[Tensor, ...] | None = getattr(output, "scores", None)
    if scores is not None and is_hooked and not (isinstance(output.logits, LazyLogits) and output.logits._is_unread):
        scores = None  # A hook may have changed the logits.
    if scores is None:  # That forward was in vain, and the next would be too.
        demand.raise_to(model.training, Need.LOGITS)
    return scores


def _has_output_hook(model: nn.Module) -> bool:
    """Whether a hook of the model or of its wrapper may want the logits. FSDP's and DeepSpeed's do not."""
    modules = [model, *filter(demand_on, model.modules())]
    hooks = [hook for module in modules for hook in module._forward_hooks.values()]
    return not all(belongs_to_fsdp(hook) or getattr(hook, "__module__", "").startswith("deepspeed.") for hook in hooks)


def labels_for(head: Head, labels: Tensor) -> Tensor | None:
    """`labels` `[B, S]` at the positions that the head was given, or None if that is not known."""
    kept = head.logits_to_keep
    if labels.shape != head.hidden.shape[:-1] and labels.dim() == 2:
        if isinstance(kept, int):
            labels = labels[:, -kept:]
        elif isinstance(kept, Tensor) and kept.dtype == torch.bool and kept.shape == labels.shape[1:]:
            labels = labels[:, kept]
    fits = labels.shape == head.hidden.shape[:-1] and labels.dtype == torch.int64
    return labels.to(head.hidden.device) if fits else None


def score_labels(call: Call, head: Head, labels: Tensor, **options: Any) -> tuple[Tensor, ...]:
    backend = call.backend("linear_log_probs")
    results = hp_ops.linear_log_probs(
        head.hidden, head.weight, labels, bias=head.bias, **head.options, **options, backend=backend
    )
    return (results,) if isinstance(results, Tensor) else tuple(results)


@contextlib.contextmanager
def expecting(call: Call, model: Any, labels: Tensor, *, predicts: bool = False) -> Iterator[None]:
    """Inside the block, `model` returns `ScoredLogits` that know the log-probabilities of these labels, `[B, S]`.

    The labels are a forecast, already shifted. If the trainer goes on to ask for others, it gets the real logits.
    `predicts` says that it will ask for their argmax too.
    """
    demand = demand_in(model)
    if demand is None:
        yield
        return
    latest: list[Scores] = []

    def score(head: Head) -> tuple[Tensor, ...] | None:
        targets = labels_for(head, labels)
        if targets is None:
            return None
        log_probs, *likeliest = score_labels(call, head, targets, metrics=("argmax",) if predicts else ())
        latest[:] = [Scores(targets, log_probs, likeliest[0] if predicts else None, "softcap" in head.options)]
        return (log_probs,)

    def move_scores_into_logits(_: object, __: object, output: Any) -> Any:
        """As the last hook of the outermost wrapper, this gets the scores after all who hook or scale gradients."""
        if not isinstance(output, dict) or output.get("scores") is None:
            return None
        fields = dict(output.items())
        (log_probs,) = fields.pop("scores")
        if isinstance(fields.get("logits"), LazyLogits):
            fields["logits"] = scored(fields["logits"], dataclasses.replace(latest.pop(), log_probs=log_probs))
        return type(output)(**fields)

    with _asking(demand, Request(score, keeps_logits=True)), model.register_forward_hook(move_scores_into_logits):
        yield
