from functools import partial
from typing import Any

import torch
from torch import Tensor

from hp_ops._core.chips import Chip
from hp_ops._core.launch import Launcher
from hp_ops._core.simulation import chip_of
from hp_ops._core.tiling import Tile, ceil_div, grid, row_tile
from hp_ops._ops.linear_log_probs import passes, torch_backend
from hp_ops._ops.linear_log_probs.chunks import Head
from hp_ops._ops.linear_log_probs.softmax import Incoming, Sums

_launch = Launcher(f"{__package__}.triton_kernels")
# Ascend compares integer vectors lane by lane, so the kernels compare class numbers in fp32, which holds this many.
_MAX_CLASSES = 1 << 24


def refuse_linear_log_probs(chip: Chip, weight: Tensor, **_: Any) -> str | None:
    if weight.shape[0] > _MAX_CLASSES:
        return f"its kernel takes at most {_MAX_CLASSES} classes, not {weight.shape[0]}"
    return None


def logits_tile(head: Head, bytes_per_element: int) -> Tile:
    """The tile goes by the head's classes, not a chunk's, whose number changes with the batch."""
    return row_tile(chip_of(head.hidden), min(len(head.weight), 2048), bytes_per_element)


def scale_or_none(head: Head) -> float | None:
    """A kernel skips the multiplication for None."""
    return None if head.scale == 1 else head.scale


def softmax(head: Head, logits: Tensor, sums: Sums, incoming: Incoming | None, *, add_up: bool) -> None:
    rows, width = logits.shape
    is_plain = head.softcap is None and all(each is None for each in sums[2:])
    tile = logits_tile(head, (24 if is_plain else 48) + 4 * logits.element_size())
    _launch(
        "softmax", grid(chip_of(logits), ceil_div(rows, tile.rows)),
        logits, *sums, *(incoming or (None, None, None))[:3], rows, width, scale_or_none(head), head.softcap,
        ROWS=tile.rows, COLUMNS=tile.columns, ADD_UP=add_up,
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


linear_log_probs_forward = partial(passes.forward, softmax)
linear_log_probs_backward = partial(passes.backward, softmax)
