import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from hp_eager.precision import compute_dtype
from hp_ops._core.layout import as_rows
from hp_ops._core.silu import silu_and_slope
from hp_ops._core.tiling import row_spans
from hp_ops._ops.swiglu.gating import Gating
from hp_ops._ops.swiglu.halves import halves, rows_from

_GELU_APPROXIMATIONS = {"gelu": "none", "gelu_tanh": "tanh"}


def _operands(gate: Tensor, up: Tensor, gating: Gating) -> tuple[Tensor, Tensor]:
    """Gate and up, widened and clamped, and up with its offset."""
    dtype = compute_dtype(gate, up)
    gate, up = gate.to(dtype), up.to(dtype)
    if gating.limit is not None:
        gate, up = gate.clamp(max=gating.limit), up.clamp(-gating.limit, gating.limit)
    return gate, up + gating.up_offset if gating.up_offset else up


def _activate(gates: Tensor, gating: Gating, *, overwrite: bool) -> Tensor:
    if gating.activation != "silu":
        return gelu(gates, approximate=_GELU_APPROXIMATIONS[gating.activation])
    if gating.alpha != 1:
        return (gates * gating.alpha).sigmoid_().mul_(gates)
    return silu(gates, inplace=overwrite)


def _activate_with_slope(gates: Tensor, gating: Gating, *, overwrite: bool) -> tuple[Tensor, Tensor]:
    if gating.activation != "silu":
        approximate, ones = _GELU_APPROXIMATIONS[gating.activation], torch.ones_like(gates)
        return gelu(gates, approximate=approximate), torch.ops.aten.gelu_backward(ones, gates, approximate=approximate)
    if gating.alpha != 1:
        activated, slope = silu_and_slope(gates * gating.alpha, overwrite=True)
        return activated.div_(gating.alpha), slope
    return silu_and_slope(gates, overwrite=overwrite)


def _multiply_into(out: Tensor, spare: Tensor, factor: Tensor) -> None:
    """`spare` may be overwritten: a tile that is worked on in place stays in the cache."""
    if out.dtype == spare.dtype:
        torch.mul(spare, factor, out=out)
    else:
        out.copy_(spare.mul_(factor))


def gate_rows(gate: Tensor, up: Tensor, gating: Gating, out: Tensor) -> None:
    """The forward over matrices of one shape and any strides."""
    for span in row_spans(gate):
        gates, ups = _operands(gate[span], up[span], gating)
        _multiply_into(out[span], _activate(gates, gating, overwrite=gates.dtype != gate.dtype), ups)


def gate_rows_backward(
    d_out: Tensor, gate: Tensor, up: Tensor, gating: Gating, d_gate: Tensor, d_up: Tensor, product: Tensor | None
) -> None:
    for span in row_spans(gate):
        gates, ups = _operands(gate[span], up[span], gating)
        d_rows = d_out[span].to(gates.dtype)
        activated, slope = _activate_with_slope(gates, gating, overwrite=gates.dtype != gate.dtype)
        _multiply_into(d_gate[span], slope.mul_(d_rows), ups)
        del slope
        if product is not None:
            torch.mul(activated, ups, out=product.view(gate.shape)[span])
        _multiply_into(d_up[span], activated, d_rows)
        if gating.limit is not None:
            d_gate[span].masked_fill_(gate[span].to(gates.dtype) > gating.limit, 0)
            d_up[span].masked_fill_(up[span].to(gates.dtype).abs() > gating.limit, 0)


def silu_mul_forward(gate: Tensor, up: Tensor, limit: float | None, activation: str, out: Tensor) -> None:
    gate_rows(as_rows(gate), as_rows(up), Gating(limit, activation), as_rows(out))


def silu_mul_backward(
    d_out: Tensor, gate: Tensor, up: Tensor, limit: float | None, activation: str, with_product: bool,
    d_gate: Tensor, d_up: Tensor, product: Tensor | None,
) -> None:  # fmt: skip
    d_out, gate, up = as_rows(d_out), as_rows(gate), as_rows(up)
    gate_rows_backward(d_out, gate, up, Gating(limit, activation), as_rows(d_gate), as_rows(d_up), product)


def swiglu_forward(
    x: Tensor, dim: int, limit: float | None, activation: str, alpha: float, up_offset: float, interleaved: bool,
    out: Tensor,
) -> None:  # fmt: skip
    gate_rows(*halves(x, dim, interleaved), Gating(limit, activation, alpha, up_offset), rows_from(out, dim))


def swiglu_backward(
    d_out: Tensor, x: Tensor, dim: int, limit: float | None, activation: str, alpha: float, up_offset: float,
    interleaved: bool, with_product: bool, d_x: Tensor, product: Tensor | None,
) -> None:  # fmt: skip
    gating, d_halves = Gating(limit, activation, alpha, up_offset), halves(d_x, dim, interleaved)
    gate_rows_backward(rows_from(d_out, dim), *halves(x, dim, interleaved), gating, *d_halves, product)


def weighted_swiglu_forward(
    x: Tensor, weights: Tensor, limit: float | None, activation: str, alpha: float, up_offset: float,
    interleaved: bool, out: Tensor,
) -> None:  # fmt: skip
    gating, (gate, up) = Gating(limit, activation, alpha, up_offset), halves(x, -1, interleaved)
    for span in row_spans(gate):
        gates, ups = _operands(gate[span], up[span], gating)
        activated = _activate(gates, gating, overwrite=gates.dtype != gate.dtype)
        _multiply_into(as_rows(out)[span], activated.mul_(weights.reshape(-1, 1)[span]), ups)


def weighted_swiglu_backward(
    d_out: Tensor, x: Tensor, weights: Tensor, limit: float | None, activation: str, alpha: float, up_offset: float,
    interleaved: bool, with_product: bool, d_x: Tensor, d_weights: Tensor, product: Tensor | None,
) -> None:  # fmt: skip
    gating, d_out, factors = Gating(limit, activation, alpha, up_offset), as_rows(d_out), weights.reshape(-1, 1)
    (gate, up), (d_gate, d_up) = halves(x, -1, interleaved), halves(d_x, -1, interleaved)
    for span in row_spans(gate):
        d_rows = d_out[span].to(compute_dtype(x, weights))
        unweighted = d_rows.new_empty(d_rows.shape)
        gate_rows_backward(d_rows * factors[span], gate[span], up[span], gating, d_gate[span], d_up[span], unweighted)
        d_weights.view(-1)[span] = (d_rows * unweighted).sum(-1)
        if product is not None:
            _multiply_into(as_rows(product)[span], unweighted, factors[span])
