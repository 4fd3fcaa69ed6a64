from torch import Tensor

from hp_ops._core.layout import as_rows


def rows_from(tensor: Tensor, dim: int) -> Tensor:
    """The axes before `dim` as rows, and the rest as columns."""
    return as_rows(tensor.flatten(dim))


def halves(packed: Tensor, dim: int, interleaved: bool) -> tuple[Tensor, Tensor]:
    """Gate and up as views of `rows_from(packed, dim)`."""
    rows = rows_from(packed, dim)
    gate, up = (rows[:, 0::2], rows[:, 1::2]) if interleaved else rows.chunk(2, 1)
    return gate, up
