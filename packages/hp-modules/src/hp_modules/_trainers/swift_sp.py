"""ms-swift's SFT loss under its own sequence parallelism. Each rank scores its tokens, and ms-swift gathers them."""

import sys
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from hp_modules._trainers.entry import Call, Entry
from hp_modules._trainers.scored_logits import log_probs_in
from hp_modules._trainers.scoring import expecting

_UTILS = "swift.trainers.utils"
_FILLER = -1  # the position of a token that only makes the length divisible


def _token_losses(call: Call, outputs: Any, labels: Tensor, enable_dft_loss: bool, return_labels: bool) -> Any:
    """`labels`, `[B, S / ranks]`, are this rank's, and already shifted."""
    log_probs = log_probs_in(getattr(outputs, "logits", outputs), labels)
    if log_probs is None:
        return call.stock()
    utils = sys.modules[_UTILS]
    losses = -log_probs * log_probs.detach().exp() if enable_dft_loss else -log_probs
    positions = utils.sequence_parallel.real_position_ids
    if positions is not None:
        positions = utils.sequence_parallel.pad(positions, padding_value=_FILLER, position_ids=positions)
    losses, labels = utils.GatherLoss.apply(losses, labels.to(losses.device), 1, positions)
    if positions is not None and (positions == _FILLER).any():
        losses, labels = losses[positions != _FILLER], labels[positions != _FILLER]
    return (losses, labels) if return_labels else losses


def _case(module: ModuleType, model: Any) -> Any:
    """A case runs on one rank, so here a gather repeats that rank's tokens."""
    from unittest import mock

    def gather(losses: Tensor, labels: Tensor, axis: int, positions: Tensor | None) -> tuple[Tensor, Tensor]:
        return torch.cat([losses, 2 * losses], axis), torch.cat([labels, labels], axis)

    def pad(tensor: Tensor, padding_value: int, position_ids: Tensor) -> Tensor:
        return torch.nn.functional.pad(tensor, (0, tensor.shape[1] % 2), value=padding_value)

    rows, length = model.labels.shape
    results = []
    for filler, is_on in ((0, False), (1, True)):
        ranks = SimpleNamespace(real_position_ids=torch.arange(2 * length - filler).expand(rows, -1), pad=pad)
        with (
            mock.patch.multiple(sys.modules[_UTILS], GatherLoss=SimpleNamespace(apply=gather), sequence_parallel=ranks),
            expecting(Call(list, "", "torch"), model, model.labels),
        ):
            outputs = model(model.input_ids)
            results.append(module.per_token_loss_func_sp(outputs, model.labels, is_on, return_labels=is_on))
    return results


ENTRIES = (
    Entry(
        "ms-swift's sequence-parallel loss",
        "swift.trainers.seq2seq_trainer",
        {"per_token_loss_func_sp": _token_losses},
        _case,
    ),
)
