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


def _grouped(tensor: Tensor, norms: int) -> Tensor:
    """`[rows, norms, group size]`."""
    rows = as_rows(tensor)
    return rows.view(rows.shape[0], norms, -1)


def _by_row(rstd: Tensor) -> Tensor:
    """`[rows, norms, 1]`."""
    return rstd.reshape(rstd.shape[0], -1, 1).transpose(0, 1)


def rms_norm_forward(
    x: Tensor, gate: Tensor | None, weight: Tensor | None, eps: float, offset: float, activation: str,
    gate_first: bool, norms: int, out: Tensor, rstd: Tensor,
) -> None:  # fmt: skip
    x, out, rstd, dtype = _grouped(x, norms), _grouped(out, norms), _by_row(rstd), rstd.dtype
    gate = None if gate is None else _grouped(gate, norms)
    scale = None if weight is None else (weight.to(dtype) + offset).view(norms, -1)
    for span in row_spans(x):
        rows = x[span].to(dtype)
        # A result narrower than the sums means that x is too, so `rows` is a copy.
        work = out[span] if out.dtype == dtype else rows
        if gate is not None and gate_first:
            rows = torch.mul(rows, _activate(gate[span].to(dtype), activation, overwrite=gate.dtype != dtype), out=work)
        inverse = vector_norm(rows, dim=-1, keepdim=True).square_().div_(x.shape[2]).add_(eps).rsqrt_()
        rstd[span] = inverse
        torch.mul(rows, inverse, out=work)
        if scale is not None:
            work *= scale
        if gate is not None and not gate_first:
            work *= _activate(gate[span].to(dtype), activation, overwrite=gate.dtype != dtype)
        if out.dtype != dtype:
            out[span] = work


def _row_dots(rows: Tensor, scale: Tensor) -> Tensor:
    """`[rows, norms, 1]`: the product of each group of features with its own part of the scale."""
    if len(scale) == 1:
        return (rows[:, 0] @ scale[0])[:, None, None]
    return torch.bmm(rows.transpose(0, 1), scale[:, :, None]).transpose(0, 1)


def rms_norm_backward(
    d_out: Tensor, x: Tensor, gate: Tensor | None, weight: Tensor | None, rstd: Tensor, offset: float,
    activation: str, gate_first: bool, weight_trains: bool, d_x: Tensor, d_gate: Tensor | None, d_weight: Tensor | None,
) -> None:  # fmt: skip
    norms, dtype = rstd.shape[0], rstd.dtype
    d_out, x, d_x, rstd = _grouped(d_out, norms), _grouped(x, norms), _grouped(d_x, norms), _by_row(rstd)
    gates = None if gate is None or d_gate is None else (_grouped(gate, norms), _grouped(d_gate, norms))
    scale = rstd.new_ones(x.shape[1:]) if weight is None else (weight.to(dtype) + offset).view(norms, -1)
    d_scale = rstd.new_zeros(x.shape[1:])
    for span in row_spans(x):
        d_rows, normed = d_out[span].to(dtype), x[span].to(dtype)
        normed = torch.mul(normed, rstd[span], out=None if x.dtype == dtype else normed)
        work = torch.mul(d_rows, normed, out=d_x[span] if d_x.dtype == dtype else None)
        if gates is not None:
            gate, d_gate = gates
            activated, slope = _activate_with_slope(gate[span].to(dtype), activation, overwrite=gate.dtype != dtype)
            if gate_first:
                normed *= activated
                work *= activated
            else:
                d_gate[span] = slope.mul_(work).mul_(scale)
                del slope
                work *= activated
                d_rows = activated.mul_(d_rows)
        if weight_trains:
            d_scale += work.sum(0)
        along_row = _row_dots(work, scale)
        torch.mul(d_rows, scale, out=work).addcmul_(normed, along_row, value=-1 / x.shape[2]).mul_(rstd[span])
        if gates is not None and gate_first:
            gates[1][span] = slope.mul_(work).mul_(x[span])
            work *= activated
        if d_x.dtype != dtype:
            d_x[span] = work
    if d_weight is not None:
        d_weight.copy_(d_scale.flatten())
