from functools import partial
from typing import Any

import torch
from torch import Tensor

from hp_ops._core.chips import Chip
from hp_ops._core.launch import Launcher
from hp_ops._core.simulation import chip_of
from hp_ops._core.tiling import ceil_div, grid, row_tile
from hp_ops._ops.linear_cross_entropy import chunks, torch_backend

_launch = Launcher(f"{__package__}.triton_kernels")
# Ascend compares integer vectors lane by lane, so the kernel compares class numbers in fp32, which holds this many.
_MAX_CLASSES = 1 << 24


def refuse_linear_cross_entropy(chip: Chip, weight: Tensor, **_: Any) -> str | None:
    if weight.shape[0] > _MAX_CLASSES:
        return f"its kernel takes at most {_MAX_CLASSES} classes, not {weight.shape[0]}"
    return None


def _softmax(
    logits: Tensor, targets: Tensor, losses: Tensor, gain: Tensor | None, logit_scale: float, softcap: float | None,
    differentiate: bool,
) -> None:  # fmt: skip
    (rows, width), chip = logits.shape, chip_of(logits)
    tile = row_tile(chip, min(width, 2048), (24 if softcap is None else 48) + 4 * logits.element_size())
    _launch(
        "softmax", grid(chip, ceil_div(rows, tile.rows)),
        logits, targets.float(), losses, gain, rows, width, logit_scale, softcap,
        ROWS=tile.rows, COLUMNS=tile.columns, DIFFERENTIATE=differentiate,
    )  # fmt: skip


def scale(x: Tensor, row_factors: Tensor | None, column_factors: Tensor | None) -> None:
    """In half precision this is one pass, which no torch call is on an NPU."""
    if x.dtype == torch.float32:
        torch_backend.scale(x, row_factors, column_factors)
        return
    (rows, width), chip = x.shape, chip_of(x)
    tile = row_tile(chip, min(width, 512), 24)  # One tile serves every real head, so one self-check does too.
    factors = [None if each is None else each.contiguous() for each in (row_factors, column_factors)]
    _launch(
        "scale", grid(chip, ceil_div(rows, tile.rows)), x, *factors, rows, width, ROWS=tile.rows, COLUMNS=tile.columns
    )


linear_cross_entropy_forward = partial(chunks.forward, _softmax, scale)
linear_cross_entropy_backward = partial(chunks.backward, _softmax, scale)
