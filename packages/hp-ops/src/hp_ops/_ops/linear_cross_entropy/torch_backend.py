from functools import partial

import torch
from torch import Tensor

from hp_ops._ops.linear_cross_entropy import logit_tiles


def _columns(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """`[T, 1]` columns that are safe to index with, and `[T]` whether each is really the target."""
    columns = targets.clamp(0, logits.shape[1] - 1)
    return columns.long()[:, None], columns == targets


def _reduce(logits: Tensor, targets: Tensor, picked: Tensor) -> Tensor:
    logits = logits.to(picked.dtype)
    columns, is_target = _columns(logits, targets)
    torch.where(is_target, logits.gather(1, columns)[:, 0], picked, out=picked)
    peaks = logits.amax(1).clamp_min_(torch.finfo(logits.dtype).min)  # a tile may be all -inf
    return logits.sub_(peaks[:, None]).exp_().sum(1).log_().add_(peaks)


def _differentiate(logits: Tensor, targets: Tensor, log_sums: Tensor, d_losses: Tensor) -> None:
    columns, is_target = _columns(logits, targets)
    shares = logits.to(log_sums.dtype).sub_(log_sums[:, None]).exp_()
    shares.scatter_add_(1, columns, -is_target.to(shares.dtype)[:, None]).mul_(d_losses[:, None])
    if shares.dtype != logits.dtype:
        logits.copy_(shares)


linear_cross_entropy_forward = partial(logit_tiles.forward, _reduce)
linear_cross_entropy_backward = partial(logit_tiles.backward, _differentiate)
