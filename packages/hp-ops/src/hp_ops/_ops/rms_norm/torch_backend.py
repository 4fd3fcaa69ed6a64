import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.functional import silu

from hp_ops._core.layout import as_rows
from hp_ops._core.silu import silu_and_slope
from hp_ops._core.tiling import row_spans


def _activate(gates: Tensor, activation: str, *, overwrite: bool) -> Tensor:
    if activation == "silu":
        return silu(gates, inplace=overwrite)
    return torch.sigmoid(gates, out=gates if overwrite else None)


def _activate_with_slope(gates: Tensor, activation: str, *, overwrite: bool) -> tuple[Tensor, Tensor]:
    if activation == "silu":
        return silu_and_slope(gates, overwrite=overwrite)
    shares = _activate(gates, activation, overwrite=overwrite)
    return shares, torch.addcmul(shares, shares, shares, value=-1)


def rms_norm_forward(
    x: Tensor,
    gate: Tensor | None,
    weight: Tensor | None,
    eps: float,
    offset: float,
    activation: str,
    out: Tensor,
    rstd: Tensor,
) -> None:
    x, out, rstd = as_rows(x), as_rows(out), rstd.view(-1, 1)
    gate = None if gate is None else as_rows(gate)
    scale = None if weight is None else weight.to(rstd.dtype) + offset
    for span in row_spans(x):
        rows = x[span].to(rstd.dtype)
        torch.rsqrt(vector_norm(rows, dim=-1, keepdim=True).square_().div_(x.shape[1]).add_(eps), out=rstd[span])
        # A result narrower than the sums means that x is too, so `rows` is a copy.
        work = torch.mul(rows, rstd[span], out=out[span] if out.dtype == rstd.dtype else rows)
        if scale is not None:
            work *= scale
        if gate is not None:
            work *= _activate(gate[span].to(rstd.dtype), activation, overwrite=gate.dtype != rstd.dtype)
        if out.dtype != rstd.dtype:
            out[span] = work


def rms_norm_backward(
    d_out: Tensor,
    x: Tensor,
    gate: Tensor | None,
    weight: Tensor | None,
    rstd: Tensor,
    offset: float,
    activation: str,
    weight_trains: bool,
    d_x: Tensor,
    d_gate: Tensor | None,
    d_weight: Tensor | None,
) -> None:
    d_out, x, d_x, rstd = as_rows(d_out), as_rows(x), as_rows(d_x), rstd.reshape(-1, 1)
    gate = None if gate is None else as_rows(gate)
    width = x.shape[1]
    scale = rstd.new_ones(width) if weight is None else weight.to(rstd.dtype) + offset
    d_scale = rstd.new_zeros(width)
    for span in row_spans(x):
        d_rows, normed = d_out[span].to(rstd.dtype), x[span].to(rstd.dtype)
        normed = torch.mul(normed, rstd[span], out=None if x.dtype == rstd.dtype else normed)
        work = torch.mul(d_rows, normed, out=d_x[span] if d_x.dtype == rstd.dtype else None)
        if gate is not None and d_gate is not None:
            activated, slope = _activate_with_slope(
                gate[span].to(rstd.dtype), activation, overwrite=gate.dtype != rstd.dtype
            )
            as_rows(d_gate)[span] = slope.mul_(work).mul_(scale)
            del slope
            work *= activated
            d_rows = activated.mul_(d_rows)
        if weight_trains:
            d_scale += work.sum(0)
        along_row = (work @ scale)[:, None]
        torch.mul(d_rows, scale, out=work).addcmul_(normed, along_row, value=-1 / width).mul_(rstd[span])
        if d_x.dtype != rstd.dtype:
            d_x[span] = work
    if d_weight is not None:
        d_weight.copy_(d_scale)
