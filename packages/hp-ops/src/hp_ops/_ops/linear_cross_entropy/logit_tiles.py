"""The walk over tiles of logits. Matrix products are the platform's; a back end supplies the work on one tile.

Classes are the outer loop, so each tile of the weight's gradient is finished, and rounded, before the next begins:
there is never an fp32 copy of the whole of it.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from hp_ops._core.simulation import chip_of, is_dry_run
from hp_ops._core.tiling import spans

# (logits [T, C], targets [T], picked [T]) -> log-sum-exp [T]. Where a target is in [0, C), its logit goes to picked.
Reduce = Callable[[Tensor, Tensor, Tensor], Tensor]
# (logits [T, C], targets [T], log_sums [T], d_losses [T]): overwrite the logits with their gradient.
Differentiate = Callable[[Tensor, Tensor, Tensor, Tensor], None]


def _on_host(tensor: Tensor) -> bool:
    return chip_of(tensor).device_type == "cpu"


def _tiles(hidden: Tensor, weight: Tensor) -> tuple[list[slice], list[slice]]:
    """Tokens and classes: large enough for efficient products, and on a CPU small enough to stay in its cache."""
    side = 1024 if _on_host(hidden) else 8192
    return spans(hidden.shape[0], side), spans(weight.shape[0], side)


def _product_dtype(hidden: Tensor, weight: Tensor, wide: torch.dtype) -> torch.dtype:
    """An accelerator's matrix unit is fast only in half precision, so there the logits are rounded, as a Linear's."""
    return wide if _on_host(hidden) else torch.promote_types(hidden.dtype, weight.dtype)


def _targets(labels: Tensor, classes: slice) -> Tensor:
    """Labels counted from a tile's first class, and held just outside the tile when they are elsewhere."""
    return labels.sub(classes.start).clamp_(-1, classes.stop - classes.start)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    else:
        total.add_(left @ right)


def _fp16_scale(d_losses: Tensor, hidden: Tensor) -> Tensor:
    """A factor for the logits' gradient, so that small probabilities over a token count do not underflow fp16.

    It rises above 1 only while neither product can overflow. So an overflow always comes from the caller's own loss
    scale, and lowering that scale cures it. d_losses is `[T]`, and hidden `[T, H]`.
    """
    sizes = d_losses.abs()
    # A row of the logits' gradient sums to at most twice its d_loss, so this keeps d_hidden below the largest weight.
    hidden_limit = 1 / (16 * sizes.amax())
    # No entry of d_weight exceeds this sum. The limit keeps it within half of fp16's range.
    weight_limit = 2**15 / (sizes * torch.maximum(hidden.amax(1), -hidden.amin(1))).sum()
    return torch.minimum(hidden_limit, weight_limit).nan_to_num_(1.0).clamp_(1.0, 1e18)


def _check_labels(labels: Tensor, ignored: Tensor, classes: int) -> None:
    """Only where it stalls no device. Elsewhere such a label is never picked, and its loss is NaN."""
    if labels.device.type == "cpu" and not is_dry_run():
        wrong = labels[((labels < 0) | (labels >= classes)) & ~ignored]
        if wrong.numel():
            raise IndexError(f"labels holds {int(wrong[0])}, which is neither ignore_index nor in [0, {classes})")


def _update_argmax(logits: Tensor, first_class: int, peaks: Tensor, predictions: Tensor) -> None:
    """Merge a tile `[T, C]` into the running maximum and argmax `[T]`. As in torch, the first tie or NaN wins."""
    tile_peaks, columns = logits.max(1)
    stays = (tile_peaks <= peaks) | peaks.isnan()
    torch.where(stays, predictions, columns + first_class, out=predictions)
    torch.maximum(peaks, tile_peaks, out=peaks)


def forward(
    reduce: Reduce, hidden: Tensor, weight: Tensor, labels: Tensor, ignore_index: int, predict: bool,
    losses: Tensor, log_sums: Tensor, predictions: Tensor | None,
) -> None:  # fmt: skip
    hidden, labels, log_sums = hidden.reshape(-1, hidden.shape[-1]), labels.flatten(), log_sums.view(-1)
    ignored = labels == ignore_index
    _check_labels(labels, ignored, weight.shape[0])
    dtype = _product_dtype(hidden, weight, log_sums.dtype)
    picked = torch.full_like(log_sums, math.nan)
    log_sums.fill_(-math.inf)
    if predictions is not None:
        peaks, predictions = log_sums.clone(), predictions.view(-1).zero_()
    token_tiles, class_tiles = _tiles(hidden, weight)
    for classes in class_tiles:
        weights, targets = weight[classes].to(dtype), _targets(labels, classes)
        for tokens in token_tiles:
            logits = hidden[tokens].to(dtype) @ weights.T
            if predictions is not None:  # before `reduce`, which may overwrite the logits
                _update_argmax(logits, classes.start, peaks[tokens], predictions[tokens])
            tile_sums = reduce(logits, targets[tokens], picked[tokens])
            del logits  # or the next tile would be made beside it
            torch.logaddexp(log_sums[tokens], tile_sums, out=log_sums[tokens])
    torch.sub(log_sums, picked, out=losses.view(-1)).masked_fill_(ignored, 0)


def backward(
    differentiate: Differentiate,
    d_losses: Tensor,
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    log_sums: Tensor,
    ignore_index: int,
    hidden_trains: bool,
    weight_trains: bool,
    d_hidden: Tensor | None,
    d_weight: Tensor | None,
) -> None:
    hidden, labels, log_sums = hidden.reshape(-1, hidden.shape[-1]), labels.flatten(), log_sums.flatten().contiguous()
    d_losses = d_losses.flatten().masked_fill(labels == ignore_index, 0).contiguous()
    dtype = _product_dtype(hidden, weight, log_sums.dtype)
    scale = _fp16_scale(d_losses, hidden) if dtype == torch.float16 else None
    if scale is not None:
        d_losses = d_losses * scale
    hidden_sum = log_sums.new_zeros(hidden.shape if hidden_trains else 0)
    token_tiles, class_tiles = _tiles(hidden, weight)
    for classes in class_tiles:
        weights, targets = weight[classes].to(dtype), _targets(labels, classes)
        weight_sum = log_sums.new_zeros(weights.shape if weight_trains else 0)
        for tokens in token_tiles:
            states = hidden[tokens].to(dtype)
            d_logits = states @ weights.T
            differentiate(d_logits, targets[tokens], log_sums[tokens], d_losses[tokens])
            if hidden_trains:
                _add_product(hidden_sum[tokens], d_logits, weights)
            if weight_trains:
                _add_product(weight_sum, d_logits.T, states)
            del d_logits  # or the next tile would be made beside it
        if d_weight is not None:
            d_weight[classes] = weight_sum if scale is None else weight_sum.div_(scale)
        del weight_sum
    if d_hidden is not None:
        d_hidden.view(hidden.shape).copy_(hidden_sum if scale is None else hidden_sum.div_(scale))
