"""Tile sizes and grids, by chip."""

from typing import NamedTuple

from torch import Tensor

from hp_ops._core.chips import Chip
from hp_ops._core.simulation import chip_of, current_observer, is_dry_run

# Ascend moves and computes in blocks of 32 bytes: 16 half-precision values.
MIN_BLOCK = 16
# A GPU hides latency with many small programs, where Ascend wants few large tiles.
_GPU_TILE = 2048
# These are the elements in one tile of the torch back end. A few tiles should fit a CPU's cache, while an accelerator
# needs enough work in each call to hide the cost of launching it.
_HOST_TILE = 1 << 18
_ACCELERATOR_TILE = 1 << 24
# How many launch plans a back end keeps. A step needs one for each distinct shape, and lengths may change every step.
PLANS = 256


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def next_power_of_2(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def previous_power_of_2(count: int) -> int:
    return 1 << (max(count, 1).bit_length() - 1)


def block_size(size: int, largest: int) -> int:
    """The side of a Triton tile: the power of two that covers `size`, kept between `MIN_BLOCK` and `largest`."""
    return max(min(next_power_of_2(size), largest), MIN_BLOCK)


class Tile(NamedTuple):
    rows: int
    columns: int


def tile_capacity(chip: Chip, bytes_per_element: int) -> int:
    """How many elements a tile can hold on chip, rounded down to a power of two.

    `bytes_per_element` counts everything that a kernel keeps alive for one element, including the second copy that
    double buffering needs. The Ascend compile check prints what each kernel really takes.
    """
    return previous_power_of_2(int(chip.buffer_bytes * min(chip.tile_scale, 1)) // bytes_per_element)


def row_tile(chip: Chip, width: int, bytes_per_element: int, *, whole_rows: bool = True, max_rows: int = 64) -> Tile:
    """A Triton tile over rows of `width`. It never depends on the row count, so new lengths compile nothing.

    With `whole_rows`, a row is split over several tiles only if it cannot fit in one. Otherwise the tile is narrowed
    until little of a row's last tile is padding.
    """
    capacity = tile_capacity(chip, bytes_per_element)
    target = min(capacity, int(_GPU_TILE * chip.tile_scale)) if chip.generation == "gpu" else capacity
    columns = block_size(width, capacity if whole_rows else target)
    while not whole_rows and columns > 256 and -width % columns > width // 8:
        columns //= 2
    return Tile(min(max(target // columns, 1), max_rows), columns)


def grid(chip: Chip, tasks: int, *, uses_dot: bool = False) -> int:
    """How many programs to launch for a kernel that loops over its tasks: at most one for each core.

    That keeps every grid far below Ascend's limit of 65,535.
    """
    return min(tasks, chip.cube_cores if uses_dot else chip.vector_cores)


def warps(elements: int) -> int:
    """How many warps a GPU gives to a tile of this many elements."""
    return min(max(elements // 512, 4), 16)


def spans(count: int, size: int) -> list[slice]:
    """Cut `range(count)` into slices of `size`.

    A dry run keeps only the first two slices and the last two, which is enough to reach the peak memory of the loop.
    One that has an observer keeps them all, so that every launch is counted.
    """
    starts = range(0, count, size)
    kept = [*starts[:2], *starts[-2:]] if len(starts) > 4 and is_dry_run() and current_observer() is None else starts
    return [slice(start, min(start + size, count)) for start in kept]


def rows_per_span(like: Tensor, row_elements: int) -> int:
    """How many rows of `row_elements` the torch back end takes at once on the device of `like`."""
    budget = _HOST_TILE if chip_of(like).device_type == "cpu" else _ACCELERATOR_TILE
    return max(budget // max(row_elements, 1), 1)


def row_spans(rows: Tensor) -> list[slice]:
    """Slices of the first axis of `rows`, each as large as the torch back end takes at once."""
    return spans(rows.shape[0], rows_per_span(rows, rows.shape[1:].numel()))
