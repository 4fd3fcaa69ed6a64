"""ms-swift: DPO, GRPO, and the SFT losses that weigh or group the tokens."""

from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from hp_modules._layers.loss.requests import Head
from hp_modules._layers.loss.targets import IGNORED, next_tokens
from hp_modules._trainers.entry import Call, Entry
from hp_modules._trainers.scored_logits import log_probs_in, token_means
from hp_modules._trainers.scoring import expecting, labels_for, score_labels, scores_from


def _ranks_to_a_row(trainer: Any) -> int:
    """0 if the trainer does not say."""
    return getattr(getattr(trainer, "template", None), "sequence_parallel_size", None) or 0


def _is_whole(trainer: Any) -> bool:
    """Whether each rank has whole sequences."""
    return _ranks_to_a_row(trainer) == 1


def _trainer(**attributes: Any) -> Any:
    return SimpleNamespace(template=SimpleNamespace(sequence_parallel_size=1, padding_free=False), **attributes)


def _expecting_labels(call: Call, trainer: Any, model: Any, batch: Any, predicts: bool = False) -> Any:
    labels = batch.get("labels")
    if not _is_whole(trainer) or not isinstance(labels, Tensor):
        return call.stock()
    with expecting(call, model, labels.roll(-1, -1), predicts=predicts):
        return call.stock()


def _sft_loss(call: Call, self: Any, model: Any, inputs: Any, return_outputs: bool, num_items_in_batch: Any) -> Any:
    """For plain SFT the trainer passes the labels on, and the model then runs its fused loss."""
    if getattr(self, "label_smoother", None) is not None:
        return call.stock()
    if _ranks_to_a_row(self) > 1 and isinstance(inputs.get("labels"), Tensor):
        with expecting(call, model, inputs["labels"], predicts=True):  # They are this rank's, and already shifted.
            return call.stock()
    return _expecting_labels(call, self, model, inputs, predicts=True)


def _token_losses(call: Call, outputs: Any, labels: Tensor, enable_dft_loss: bool) -> Any:
    log_probs = log_probs_in(outputs.logits, labels.roll(-1, -1))
    if log_probs is None:
        return call.stock()
    log_probs = log_probs.flatten()
    return -log_probs * log_probs.detach().exp() if enable_dft_loss else -log_probs


def _sft_case(module: ModuleType, model: Any) -> Any:
    def losses() -> Any:
        outputs = model(model.input_ids)
        return [module.per_token_loss_func(outputs, model.labels, enable_dft_loss=dft) for dft in (False, True)]

    return _expecting_labels(Call(losses, "", "torch"), _trainer(), model, {"labels": model.labels})


def _dpo_forward(call: Call, self: Any, model: Any, batch: Any, is_ref_model: bool) -> Any:
    return _expecting_labels(call, self, model, batch)


def _token_log_probs(call: Call, self: Any, logits: Any, labels: Tensor) -> Any:
    log_probs = log_probs_in(logits, labels) if _is_whole(self) else None
    if log_probs is None:
        return call.stock()
    counted = labels != IGNORED
    return log_probs, token_means(logits).masked_fill(~counted, 0), counted


def _dpo_case(module: ModuleType, model: Any) -> Any:
    def log_probs() -> Any:
        logits = model(model.input_ids).logits
        return module.RLHFTrainerMixin.get_per_token_logps(_trainer(), logits, model.labels.roll(-1, -1))

    return _expecting_labels(Call(log_probs, "", "torch"), _trainer(), model, {"labels": model.labels})


def _grpo_log_probs(
    call: Call, self: Any, model: Any, model_inputs: Any, logits_to_keep: int, input_ids: Tensor, compute_entropy: bool
) -> Any:
    """The last `logits_to_keep` tokens' log-probabilities, `[B, logits_to_keep]`, and their entropies or None."""
    options = {"use_cache": False, "logits_to_keep": logits_to_keep + 1}
    model_inputs.update({name: value for name, value in options.items() if name in self.model_kwarg_keys})
    labels = next_tokens(input_ids)
    labels[:, : -logits_to_keep - 1] = IGNORED

    def score(head: Head) -> tuple[Tensor, ...] | None:
        targets = labels_for(head, labels)
        if targets is None:
            return None
        return score_labels(call, head, targets, temperature=self.temperature, return_entropy=compute_entropy)

    scores = scores_from(model, model_inputs, score) if 0 < logits_to_keep < input_ids.shape[1] else None
    if scores is None:
        return call.stock()
    log_probs, *entropy = (each[:, -logits_to_keep - 1 : -1].to(torch.float32, copy=True) for each in scores)
    return log_probs, entropy[0] if entropy else None


def _grpo_case(module: ModuleType, model: Any) -> Any:
    results = []
    for keys, samples, compute_entropy in ((("logits_to_keep", "use_cache"), 4, True), ((), 1, False)):
        trainer, input_ids = _trainer(model_kwarg_keys=keys, temperature=0.7), model.input_ids[:samples]
        trainer.template.padding_free, inputs = samples == 1, {"input_ids": input_ids}
        forward = module.GRPOTrainer._get_logps_via_local_forward
        results += [forward(trainer, model, inputs, 4, input_ids, compute_entropy), sorted(inputs)]
    return results


ENTRIES = (
    Entry(
        "ms-swift's per-token loss",
        "swift.trainers.seq2seq_trainer",
        {
            "Seq2SeqTrainer.compute_loss": _sft_loss,
            "per_token_loss_func": _token_losses,
            "swift.trainers:per_token_loss_func": _token_losses,
        },
        _sft_case,
    ),
    Entry(
        "ms-swift's DPO head",
        "swift.rlhf_trainers.dpo_trainer",
        {"DPOTrainer.concatenated_forward": _dpo_forward, "RLHFTrainerMixin.get_per_token_logps": _token_log_probs},
        _dpo_case,
    ),
    Entry(
        "ms-swift's GRPO head",
        "swift.rlhf_trainers.grpo_trainer",
        {"GRPOTrainer._get_logps_via_local_forward": _grpo_log_probs},
        _grpo_case,
    ),
)
