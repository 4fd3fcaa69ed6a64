import torch
from torch import Tensor
from torch.nn.functional import silu

from hp_eager.precision import compute_dtype
from hp_ops._core.layout import as_rows
from hp_ops._core.silu import silu_and_slope
from hp_ops._core.tiling import row_spans
from hp_ops._ops.swiglu.halves import halves, rows_from


def _operands(gate: Tensor, up: Tensor, limit: float | None) -> tuple[Tensor, Tensor]:
    """Widened and clamped."""
    dtype = compute_dtype(gate, up)
    gate, up = gate.to(dtype), up.to(dtype)
    return (gate, up) if limit is None else (gate.clamp(max=limit), up.clamp(-limit, limit))


def _multiply_into(out: Tensor, spare: Tensor, factor: Tensor) -> None:
    """`spare` may be overwritten: a tile that is worked on in place stays in the cache."""
    if out.dtype == spare.dtype:
        torch.mul(spare, factor, out=out)
    else:
        out.copy_(spare.mul_(factor))


def silu_mul_forward(gate: Tensor, up: Tensor, limit: float | None, out: Tensor) -> None:
    gate, up, out = as_rows(gate), as_rows(up), as_rows(out)
    for span in row_spans(gate):
        gates, ups = _operands(gate[span], up[span], limit)
        _multiply_into(out[span], silu(gates, inplace=gates.dtype != gate.dtype), ups)


def silu_mul_backward(
    d_out: Tensor,
    gate: Tensor,
    up: Tensor,
    limit: float | None,
    with_product: bool,
    d_gate: Tensor,
    d_up: Tensor,
    product: Tensor | None,
) -> None:
    d_out, gate, up = as_rows(d_out), as_rows(gate), as_rows(up)
    # These may be the halves of one buffer, which `as_rows` would be free to copy.
    d_gate, d_up = d_gate.view(gate.shape), d_up.view(gate.shape)
    for span in row_spans(gate):
        gates, ups = _operands(gate[span], up[span], limit)
        d_rows = d_out[span].to(gates.dtype)
        activated, slope = silu_and_slope(gates, overwrite=gates.dtype != gate.dtype)
        _multiply_into(d_gate[span], slope.mul_(d_rows), ups)
        del slope
        if product is not None:
            torch.mul(activated, ups, out=product.view(gate.shape)[span])
        _multiply_into(d_up[span], activated, d_rows)
        if limit is not None:
            d_gate[span].masked_fill_(gate[span].to(gates.dtype) > limit, 0)
            d_up[span].masked_fill_(up[span].to(gates.dtype).abs() > limit, 0)


def swiglu_forward(x: Tensor, dim: int, limit: float | None, out: Tensor) -> None:
    silu_mul_forward(*halves(x, dim), limit, rows_from(out, dim))


def swiglu_backward(d_out: Tensor, x: Tensor, dim: int, limit: float | None, d_x: Tensor) -> None:
    silu_mul_backward(rows_from(d_out, dim), *halves(x, dim), limit, False, *halves(d_x, dim), None)
