import torch
from torch import Tensor

from hp_ops._core.layout import as_rows
from hp_ops._core.tiling import row_spans


def rms_norm_forward(x: Tensor, weight: Tensor | None, eps: float, offset: float, out: Tensor, rstd: Tensor) -> None:
    x, out, rstd = as_rows(x), as_rows(out), rstd.view(-1, 1)
    scale = None if weight is None else weight.to(rstd.dtype) + offset
    for span in row_spans(x):
        rows = x[span].to(rstd.dtype)
        work = rows * rows
        torch.rsqrt(work.mean(-1, keepdim=True).add_(eps), out=rstd[span])
        torch.mul(rows, rstd[span], out=work)
        out[span] = work if scale is None else work.mul_(scale)


def rms_norm_backward(
    d_out: Tensor,
    x: Tensor,
    weight: Tensor | None,
    rstd: Tensor,
    offset: float,
    weight_trains: bool,
    d_x: Tensor,
    d_weight: Tensor | None,
) -> None:
    d_out, x, d_x, rstd = as_rows(d_out), as_rows(x), as_rows(d_x), rstd.reshape(-1, 1)
    width = x.shape[1]
    scale = rstd.new_ones(width) if weight is None else weight.to(rstd.dtype) + offset
    d_scale = rstd.new_zeros(width)
    for span in row_spans(x):
        d_rows, normed = d_out[span].to(rstd.dtype), x[span].to(rstd.dtype, copy=True).mul_(rstd[span])
        work = d_rows * normed
        if weight_trains:
            d_scale += work.sum(0)
        along_row = work.mul_(scale).mean(-1, keepdim=True)
        d_x[span] = torch.mul(d_rows, scale, out=work).addcmul_(normed, along_row, value=-1).mul_(rstd[span])
    if d_weight is not None:
        d_weight.copy_(d_scale)
