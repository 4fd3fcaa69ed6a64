from functools import partial

from torch import Tensor

from hp_ops._core.launch import Launcher
from hp_ops._core.simulation import chip_of
from hp_ops._core.tiling import ceil_div, grid, row_tile
from hp_ops._ops.linear_cross_entropy import logit_tiles

_launch = Launcher(f"{__package__}.triton_kernels")


def _over_rows(name: str, logits: Tensor, targets: Tensor, *vectors: Tensor) -> None:
    (rows, width), chip = logits.shape, chip_of(logits)
    tile = row_tile(chip, min(width, 1024), 24 + 4 * logits.element_size())
    # Ascend compares integer vectors lane by lane; fp32 holds a tile's class numbers exactly.
    _launch(
        name, grid(chip, ceil_div(rows, tile.rows)), logits, targets.float(), *vectors, rows, width,
        ROWS=tile.rows, COLUMNS=tile.columns,
    )  # fmt: skip


def _reduce(logits: Tensor, targets: Tensor, picked: Tensor) -> Tensor:
    log_sums = picked.new_empty(picked.shape)
    _over_rows("reduce", logits, targets, picked, log_sums)
    return log_sums


linear_cross_entropy_forward = partial(logit_tiles.forward, _reduce)
linear_cross_entropy_backward = partial(logit_tiles.backward, partial(_over_rows, "differentiate"))
