"""Reading and adding to the rows of a table that a list names. It imports Triton."""

import triton.language as tl

from hp_ops._core.triton_language import device_function, narrow, widen


@device_function
def rewritten(rows: tl.tensor) -> tl.tensor:
    """The same values, as the result of a vector instruction."""
    # The grid has one axis, so this multiplies by 1. The compiler would remove a constant.
    return narrow(widen(rows) * tl.num_programs(1), rows.dtype)


@device_function
def gather_operand(pointers: tl.tensor, REWRITE: tl.constexpr) -> tl.tensor:
    """Load whole rows for `dot`. `REWRITE` is `must_rewrite_gathers(chip)`."""
    rows = tl.load(pointers)
    if REWRITE:
        rows = rewritten(rows)
    return rows


@device_function
def scatter_add(pointers: tl.tensor, rows: tl.tensor, GPU: tl.constexpr) -> None:
    """Add whole rows to a table that the kernel does not read.

    The kernel must not call `dot`. On Ascend two vector cores serve each cube core, and both may then make the add.
    """
    # The default ordering is the only one that Ascend has. On a GPU it puts a fence after each add.
    tl.atomic_add(pointers, rows, sem="relaxed" if GPU else None)
