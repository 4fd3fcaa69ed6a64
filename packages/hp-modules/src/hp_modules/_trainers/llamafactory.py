"""LLaMA-Factory. Its DPO and KTO trainers give the model's logits to `get_batch_logps`, and log their mean."""

from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from hp_modules._layers.loss.targets import IGNORED, next_tokens
from hp_modules._trainers.entry import Call, Entry
from hp_modules._trainers.scored_logits import log_probs_in
from hp_modules._trainers.scoring import expecting


def _batch_log_probs(call: Call, logits: Tensor, labels: Tensor) -> Any:
    targets = next_tokens(labels)
    log_probs = log_probs_in(logits, targets)
    return call.stock() if log_probs is None else (log_probs.sum(-1), (targets != IGNORED).sum(-1))


def _dpo_forward(call: Call, self: Any, model: Any, batch: Any, is_ref_model: bool) -> Any:
    if self.ld_alpha is not None and not is_ref_model:  # `_batch_log_probs` lacks this option.
        return call.stock()
    with expecting(call, model, next_tokens(batch["labels"])):
        return call.stock()


def _dpo_case(module: ModuleType, model: Any) -> Any:
    trainer = SimpleNamespace(finetuning_args=SimpleNamespace(use_ref_model=True), ld_alpha=None, loss_type="sigmoid")
    batch = {"input_ids": model.input_ids, "labels": model.labels}
    results = module.CustomDPOTrainer.concatenated_forward(trainer, model, batch)
    return {name: value.mean() if "logits" in name else value for name, value in results.items()}


def _kto_forward(call: Call, self: Any, model: Any, batch: Any, prefix: str) -> Any:
    with expecting(call, model, next_tokens(batch[f"{prefix}labels"])):
        return call.stock()


def _kto_case(module: ModuleType, model: Any) -> Any:
    batch = {"input_ids": model.input_ids, "attention_mask": torch.ones_like(model.labels), "labels": model.labels}
    logits, *rest = module.CustomKTOTrainer.forward(SimpleNamespace(), model, batch)
    return logits[torch.tensor([True, False, False, True])].nansum() / logits.shape[-1], rest


ENTRIES = (
    Entry(
        "LLaMA-Factory's DPO head",
        "llamafactory.train.dpo.trainer",
        {"CustomDPOTrainer.concatenated_forward": _dpo_forward, "get_batch_logps": _batch_log_probs},
        _dpo_case,
    ),
    Entry(
        "LLaMA-Factory's KTO head",
        "llamafactory.train.kto.trainer",
        {"CustomKTOTrainer.forward": _kto_forward, "get_batch_logps": _batch_log_probs},
        _kto_case,
    ),
)
