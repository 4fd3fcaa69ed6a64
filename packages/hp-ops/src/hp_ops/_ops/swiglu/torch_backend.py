import torch
from torch import Tensor
from torch.nn.functional import silu

from hp_eager._precision import compute_dtype
from hp_ops._core.layout import as_rows
from hp_ops._core.tiling import row_spans
from hp_ops._ops.swiglu.halves import halves, rows_from


def _clamped(gate: Tensor, up: Tensor, limit: float | None) -> tuple[Tensor, Tensor]:
    return (gate, up) if limit is None else (gate.clamp(max=limit), up.clamp(-limit, limit))


def _multiply_into(out: Tensor, left: Tensor, right: Tensor) -> None:
    if out.dtype == left.dtype:
        torch.mul(left, right, out=out)
    else:
        out.copy_(left * right)


def silu_mul_forward(gate: Tensor, up: Tensor, limit: float | None, out: Tensor) -> None:
    gate, up, out, dtype = as_rows(gate), as_rows(up), as_rows(out), compute_dtype(gate, up)
    for span in row_spans(gate):
        gates, ups = _clamped(gate[span].to(dtype), up[span].to(dtype), limit)
        _multiply_into(out[span], silu(gates), ups)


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
    d_out, gate, up, dtype = as_rows(d_out), as_rows(gate), as_rows(up), compute_dtype(gate, up)
    # These may be the halves of one buffer, which `as_rows` would be free to copy.
    d_gate, d_up = d_gate.view(gate.shape), d_up.view(gate.shape)
    for span in row_spans(gate):
        raw_gates, raw_ups, d_rows = gate[span].to(dtype), up[span].to(dtype), d_out[span].to(dtype)
        gates, ups = _clamped(raw_gates, raw_ups, limit)
        activated = silu(gates)
        if product is not None:
            _multiply_into(product.view(gate.shape)[span], activated, ups)
        _multiply_into(d_up[span], activated, d_rows)
        _multiply_into(d_gate[span], torch.ops.aten.silu_backward(d_rows, gates), ups)
        if limit is not None:
            d_gate[span].masked_fill_(raw_gates > limit, 0)
            d_up[span].masked_fill_(raw_ups.abs() > limit, 0)


def swiglu_forward(x: Tensor, dim: int, limit: float | None, out: Tensor) -> None:
    silu_mul_forward(*halves(x, dim), limit, rows_from(out, dim))


def swiglu_backward(d_out: Tensor, x: Tensor, dim: int, limit: float | None, d_x: Tensor) -> None:
    silu_mul_backward(rows_from(d_out, dim), *halves(x, dim), limit, False, *halves(d_x, dim), None)
