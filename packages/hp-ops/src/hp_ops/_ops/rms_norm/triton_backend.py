"""A row that fits on chip is read once. A wider one is read twice: for its sum, then column tile by column tile."""

import functools
from typing import NamedTuple

from torch import Tensor

from hp_ops._core.chips import Chip
from hp_ops._core.launch import Launcher
from hp_ops._core.layout import as_rows
from hp_ops._core.simulation import chip_of
from hp_ops._core.tiling import PLANS, ceil_div, grid, row_tile, warps

_launch = Launcher(f"{__package__}.triton_kernels")
# Each group of rows reads the weight and writes its own fp32 gradient of it; this keeps both small beside the rows.
_MIN_GROUP_ROWS = 32


class _Plan(NamedTuple):
    programs: int
    groups: int  # The rows are dealt into groups, and a task is one group's share of one column tile.
    is_wide: bool  # Whether a row spans several tiles, so that its sum needs a pass of its own.
    constants: dict[str, int]


@functools.lru_cache(PLANS)
def _plan(chip: Chip, rows: int, norms: int, width: int, element_bytes: int, backward: bool) -> _Plan:
    """Each row holds `norms` runs of `width` features, which are normalised apart."""
    tile, on_gpu = row_tile(chip, width, element_bytes), chip.generation == "gpu"
    min_rows = _MIN_GROUP_ROWS if backward else 1 if on_gpu else _MIN_GROUP_ROWS // 2
    # A GPU's registers hold half as many backward programs at once, and each further one writes a partial sum.
    programs, column_tiles = chip.vector_cores // (2 if backward and on_gpu else 1), ceil_div(width, tile.columns)
    groups = min(max(programs // (norms * column_tiles), 1), ceil_div(rows, max(tile.rows, min_rows)))
    constants = {"ROWS": tile.rows, "COLUMNS": tile.columns, "warps": warps(tile.rows * tile.columns)}
    return _Plan(grid(chip, groups * norms * column_tiles), groups, column_tiles > 1, constants)


def _stride(rows: Tensor | None) -> int:
    return 0 if rows is None else rows.stride(0)


def _row_dots(
    x: Tensor, d_out: Tensor | None, gate: Tensor | None, weight: Tensor | None, offset: float, activation: str,
    rstd: Tensor,
) -> Tensor:  # fmt: skip
    """In rstd's shape, with `y = x * activation(gate)`: the sum of `y * y`, or of `y * d_out * (offset + weight)`."""
    rows, norms, chip = x.shape[0], rstd.shape[0], chip_of(x)
    width = x.shape[1] // norms
    tile, dots = row_tile(chip, width, 40 if gate is None else 64, whole_rows=False), rstd.new_empty(norms, rows)
    _launch(
        "row_dots", grid(chip, norms * ceil_div(rows, tile.rows)),
        x, d_out, gate, weight, dots, *map(_stride, (x, d_out, gate)), rows, norms, width, offset,
        ROWS=tile.rows, COLUMNS=tile.columns, ACTIVATION=activation,
    )  # fmt: skip
    return dots


def rms_norm_forward(
    x: Tensor, gate: Tensor | None, weight: Tensor | None, eps: float, offset: float, activation: str,
    gate_first: bool, norms: int, out: Tensor, rstd: Tensor,
) -> None:  # fmt: skip
    x, gate = as_rows(x), None if gate is None else as_rows(gate)
    rows, width = x.shape[0], x.shape[1] // norms
    weight = None if weight is None else weight.contiguous()
    plan = _plan(chip_of(x), rows, norms, width, 16 + 4 * x.element_size() + (0 if gate is None else 16), False)
    squares = _row_dots(x, None, gate if gate_first else None, None, 0.0, activation, rstd) if plan.is_wide else None
    _launch(
        "forward", plan.programs,
        x, gate, weight, squares, out, rstd, _stride(x), _stride(gate), rows, norms, width, plan.groups, eps, offset,
        ACTIVATION=activation, GATE_FIRST=gate_first, **plan.constants,
    )  # fmt: skip


def rms_norm_backward(
    d_out: Tensor, x: Tensor, gate: Tensor | None, weight: Tensor | None, rstd: Tensor, offset: float,
    activation: str, gate_first: bool, weight_trains: bool, d_x: Tensor, d_gate: Tensor | None, d_weight: Tensor | None,
) -> None:  # fmt: skip
    d_out, x, gate = as_rows(d_out), as_rows(x), None if gate is None else as_rows(gate)
    weight = None if weight is None else weight.contiguous()
    rows, norms = x.shape[0], rstd.shape[0]
    width = x.shape[1] // norms
    plan = _plan(chip_of(x), rows, norms, width, 20 + 6 * x.element_size() + (0 if gate is None else 32), True)
    dots = _row_dots(x, d_out, gate, weight, offset, activation, rstd) if plan.is_wide else None
    partials = rstd.new_empty(plan.groups, norms * width) if weight_trains else None
    _launch(
        "backward", plan.programs,
        d_out, x, gate, weight, rstd.contiguous(), dots, d_x, d_gate, partials,
        _stride(d_out), _stride(x), _stride(gate), rows, norms, width, plan.groups, offset,
        ACTIVATION=activation, GATE_FIRST=gate_first, **plan.constants,
    )  # fmt: skip
    if d_weight is not None and partials is not None:
        d_weight.copy_(partials.sum(0))
