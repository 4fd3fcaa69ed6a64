"""TRL. Its trainers share one head for log-probabilities and one for divergences."""

import copy
import sys
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import hp_ops
from hp_modules._core.guards import are_plain
from hp_modules._layers.loss.requests import Head
from hp_modules._layers.loss.targets import IGNORED, next_tokens
from hp_modules._trainers.entry import Call, Entry
from hp_modules._trainers.operands import held, weight_for
from hp_modules._trainers.own_tokens import group_for, shared_log_probs
from hp_modules._trainers.scoring import demand_in, labels_for, scores_from

_UTILS, _GKD = "trl.trainer.utils", "trl.experimental.gkd.gkd_trainer"
_METRICS = ("log_sum_sq_probs", "mean_logits", "is_top1")
_RESULTS = ("log_probs", "entropy", *_METRICS, "score_log_probs")


def _drops_ignored_tokens(call: Call, device: torch.device) -> Any:
    """These two callers ask whether they are on Triton only to learn whether the number of tokens may vary."""
    return call.caller in ("_fused_forward", "_chunked_divergence_loss") or call.stock()


def _log_probs(
    call: Call, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, temperature: float,
    chunk_size: int, final_logit_softcapping: float | None, logit_scale: float, outputs: tuple[str, ...],
) -> Any:  # fmt: skip
    if not are_plain(hidden, weight, bias, targets) or logit_scale <= 0 or not set(outputs) <= set(_RESULTS[:-1]):
        return call.stock()
    names = [name for name in _RESULTS if name == "log_probs" or name in outputs]
    results = shared_log_probs(
        group_for(weight) if call.caller == "_fused_forward" else None,
        hidden,
        weight_for(hidden, weight),
        targets,
        bias=held(bias),
        temperature=temperature,
        logit_scale=logit_scale,
        softcap=final_logit_softcapping,
        return_entropy="entropy" in names,
        metrics=tuple(name for name in names if name in _METRICS),
        backend=call.backend("linear_log_probs"),
    )
    found = dict(zip(names, results, strict=True))
    return tuple(found.get(name) for name in _RESULTS)


def _log_probs_case(utils: ModuleType, model: Any) -> Any:
    utils.add_fused_lm_head(model, temperature=0.7, outputs=_RESULTS[:-1])
    return dict(model(model.input_ids, labels=model.labels, fused_lm_head=True))


def _divergence(
    call: Call, student_hidden: Tensor, student_weight: Tensor, student_bias: Tensor | None, teacher_hidden: Tensor,
    teacher_weight: Tensor, teacher_bias: Tensor | None, beta: float, temperature: float, student_logit_scale: float,
    student_final_logit_softcapping: float | None, teacher_logit_scale: float,
    teacher_final_logit_softcapping: float | None,
) -> Any:  # fmt: skip
    operands = student_hidden, student_weight, student_bias, teacher_hidden, teacher_weight, teacher_bias
    if not are_plain(*operands) or min(student_logit_scale, teacher_logit_scale) <= 0:
        return call.stock()
    gathering = sys.modules[_UTILS].maybe_gather_lm_head_ctx
    with gathering(student_weight, student_bias), gathering(teacher_weight, teacher_bias):
        return hp_ops.linear_divergence(
            student_hidden,
            weight_for(student_hidden, student_weight),
            teacher_hidden,
            weight_for(teacher_hidden, teacher_weight),
            beta=beta,
            temperature=temperature,
            bias=held(student_bias),
            teacher_bias=held(teacher_bias),
            logit_scale=student_logit_scale,
            teacher_logit_scale=teacher_logit_scale,
            softcap=student_final_logit_softcapping,
            teacher_softcap=teacher_final_logit_softcapping,
            return_entropy=True,
            backend=call.backend("linear_divergence"),
        )


def _teacher_for(model: Any) -> Any:
    teacher = copy.deepcopy(model)
    for ours, theirs in zip(model.parameters(), teacher.parameters(), strict=True):
        theirs.data.mul_(-0.8)
        vars(theirs).update(vars(ours))  # A copy of a parameter loses its attributes.
    return teacher


def _divergence_case(module: ModuleType, model: Any) -> Any:
    teacher = _teacher_for(model).requires_grad_(False)
    hidden = [each.base_model(model.input_ids).last_hidden_state for each in (model, teacher)]
    operands = *hidden, model.lm_head.weight, teacher.lm_head.weight, model.labels != IGNORED
    options = {
        "student_lm_head_bias": model.lm_head.bias, "teacher_lm_head_bias": teacher.lm_head.bias,
        "student_logit_scale": 1.3, "teacher_logit_scale": 0.8, "student_final_logit_softcapping": 4.0,
        "teacher_final_logit_softcapping": 3.0, "temperature": 0.7,
    }  # fmt: skip
    return [module._chunked_divergence_loss(*operands, beta, **options) for beta in (0.0, 0.3, 1.0)]


def _gkd_loss(call: Call, self: Any, model: Any, inputs: Any, return_outputs: bool, num_items_in_batch: Any) -> Any:
    """The teacher runs first, so that the divergence can be computed inside the call of the student's head."""
    has_own_loss = self.generalized_jsd_loss is not sys.modules[_GKD].GKDTrainer.generalized_jsd_loss
    if return_outputs or has_own_loss or demand_in(model) is None:
        return call.stock()
    arguments, labels = {name: inputs[name] for name in ("input_ids", "attention_mask")}, next_tokens(inputs["labels"])
    teachers: list[Head] = []

    def keep(head: Head) -> tuple[Tensor, ...]:
        weight = head.weight.detach()
        bias = None if head.bias is None else head.bias.detach().clone()
        teachers.append(head._replace(weight=weight.clone() if head.may_be_freed else weight, bias=bias))
        return (head.hidden.new_zeros(()),)

    def score(head: Head) -> tuple[Tensor, ...] | None:
        teacher, targets = teachers.pop(), labels_for(head, labels)
        if targets is None or teacher.hidden.device != head.hidden.device:
            return None
        divergence = hp_ops.linear_divergence(
            head.hidden, head.weight, teacher.hidden, teacher.weight, beta=self.beta, mask=targets != IGNORED,
            bias=head.bias, teacher_bias=teacher.bias, **head.options,
            **{f"teacher_{name}": value for name, value in teacher.options.items()},
            backend=call.backend("linear_divergence"),
        )  # fmt: skip
        return (divergence,)

    self.teacher_model.eval()
    with torch.no_grad():
        has_teacher = scores_from(self.teacher_model, arguments, keep) is not None
    scores = scores_from(model, arguments, score) if has_teacher else None
    if scores is None:
        return call.stock()
    total = scores[0].sum(dtype=torch.float32)
    count = (labels != IGNORED).sum().clamp_min(1) if num_items_in_batch is None else num_items_in_batch
    return total / (count.to(total.device) if isinstance(count, Tensor) else count)


def _gkd_case(module: ModuleType, model: Any) -> Any:
    kind, teacher = module.GKDTrainer, _teacher_for(model)
    inputs = {"input_ids": model.input_ids, "attention_mask": torch.ones_like(model.labels), "labels": model.labels}
    common = {"teacher_model": teacher, "generalized_jsd_loss": kind.generalized_jsd_loss, "temperature": 0.7}
    return [
        kind.compute_loss(SimpleNamespace(beta=beta, **common), model, inputs, num_items_in_batch=count)
        for beta, count in ((0.0, None), (0.3, 11), (1.0, None))
    ]


ENTRIES = (
    Entry(
        "TRL's head",
        _UTILS,
        {"_ChunkedLogProbFunction": _log_probs, "_use_triton": _drops_ignored_tokens},
        _log_probs_case,
    ),
    Entry(
        "TRL's distillation loss",
        "trl.trainer.distillation_trainer",
        {"ChunkedDivergenceFunction": _divergence, "_use_triton": _drops_ignored_tokens},
        _divergence_case,
    ),
    Entry("TRL's GKD loss", _GKD, {"GKDTrainer.compute_loss": _gkd_loss}, _gkd_case),
)
