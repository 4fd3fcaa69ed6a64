"""Loops over a few rows at a time, which bound the size of fp32 temporaries."""

from torch import Tensor

# A CPU's tile should fit its cache. An accelerator's should be large enough to hide the cost of a launch.
_HOST_TILE, _ACCELERATOR_TILE = 1 << 18, 1 << 24


def row_spans(rows: Tensor, row_elements: int | None = None) -> list[slice]:
    """Slices of the first axis. `row_elements` is the size of one row's largest temporary, by default the row's own."""
    budget = _HOST_TILE if rows.device.type == "cpu" else _ACCELERATOR_TILE
    size = max(budget // max(row_elements or rows.shape[1:].numel(), 1), 1)
    return [slice(start, min(start + size, len(rows))) for start in range(0, len(rows), size)]
