"""Tile sizes and grids, by chip."""

from typing import NamedTuple

from torch import Tensor

from hp_ops._core.chips import Chip
from hp_ops._core.simulation import chip_of, is_dry_run

# Ascend moves and computes in blocks of 32 bytes: 16 half-precision values.
MIN_BLOCK = 16
# A GPU hides latency with many small programs, where Ascend wants few large tiles.
_GPU_TILE = 2048
# Elements in a tile of the torch back end: a CPU's cache holds a few of them; an accelerator needs enough work
# in each call to hide the cost of launching it.
_HOST_TILE = 1 << 18
_ACCELERATOR_TILE = 1 << 24


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def next_power_of_2(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def previous_power_of_2(count: int) -> int:
    return 1 << (max(count, 1).bit_length() - 1)


def block_size(size: int, largest: int) -> int:
    """The side of a Triton tile that covers `size`, or as much of it as the power of two `largest` does."""
    return max(min(next_power_of_2(size), largest), MIN_BLOCK)


class Tile(NamedTuple):
    rows: int
    columns: int


def tile_capacity(chip: Chip, bytes_per_element: int) -> int:
    """The largest power of two of elements that fits on chip.

    `bytes_per_element` counts all that a kernel keeps alive for one element, second buffers included. The Ascend
    compile check prints what each kernel really takes.
    """
    return previous_power_of_2(chip.buffer_bytes // bytes_per_element)


def row_tile(chip: Chip, width: int, bytes_per_element: int, *, whole_rows: bool = True, max_rows: int = 64) -> Tile:
    """A Triton tile over rows of `width`. It never depends on the row count, so new lengths compile nothing.

    With `whole_rows` a row is split only if it cannot fit. Without, columns are chosen to waste few lanes.
    """
    capacity = tile_capacity(chip, bytes_per_element)
    target = min(capacity, _GPU_TILE) if chip.generation == "gpu" else capacity
    columns = block_size(width, capacity if whole_rows else target)
    while not whole_rows and columns > 256 and -width % columns > width // 8:
        columns //= 2
    return Tile(min(max(target // columns, 1), max_rows), columns)


def grid(chip: Chip, tasks: int, *, uses_dot: bool = False) -> int:
    """Programs for a kernel that strides over its tasks: at most one a core, so never near Ascend's 65,535."""
    return min(tasks, chip.cube_cores if uses_dot else chip.vector_cores)


def warps(elements: int) -> int:
    """GPU warps for a tile of so many elements."""
    return min(max(elements // 512, 4), 16)


def spans(count: int, size: int) -> list[slice]:
    """Cut `range(count)` into slices of `size`. A dry run keeps the first two and the last two."""
    starts = range(0, count, size)
    kept = [*starts[:2], *starts[-2:]] if is_dry_run() and len(starts) > 4 else starts
    return [slice(start, min(start + size, count)) for start in kept]


def rows_per_span(like: Tensor, row_elements: int) -> int:
    """How many rows of `row_elements` the torch back end takes at once on the device of `like`."""
    budget = _HOST_TILE if chip_of(like).device_type == "cpu" else _ACCELERATOR_TILE
    return max(budget // max(row_elements, 1), 1)


def row_spans(rows: Tensor) -> list[slice]:
    """The torch back end's tiles over the first axis of `rows`."""
    return spans(rows.shape[0], rows_per_span(rows, rows.shape[1:].numel()))
