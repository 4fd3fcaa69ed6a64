from torch import Tensor

from hp_eager.precision import compute_dtype
from hp_ops._core.tiling import row_spans


def _by_token(*tensors: Tensor) -> list[Tensor]:
    return [tensor.reshape(-1, *tensor.shape[-2:]) for tensor in tensors]


def gated_mean_forward(x: Tensor, gate: Tensor, out: Tensor) -> None:
    dtype, out = compute_dtype(x, gate), out.view(-1, out.shape[-1])
    x, gate = _by_token(x, gate)
    for span in row_spans(x):
        out[span] = gate[span].to(dtype, copy=True).sigmoid_().mul_(x[span]).mean(1)


def gated_mean_backward(d_out: Tensor, x: Tensor, gate: Tensor, d_x: Tensor, d_gate: Tensor) -> None:
    dtype, d_out = compute_dtype(x, gate), d_out.reshape(-1, 1, d_out.shape[-1])
    x, gate, d_x, d_gate = _by_token(x, gate, d_x, d_gate)
    for span in row_spans(x):
        shares = gate[span].to(dtype, copy=True).sigmoid_()
        d_values = shares * (d_out[span].to(dtype) / x.shape[1])
        d_x[span] = d_values
        d_gate[span] = d_values.addcmul_(d_values, shares, value=-1).mul_(x[span])
