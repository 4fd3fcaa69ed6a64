"""Tiles are `[n, n, tokens]`: with the tokens last, every sum and quotient runs along a long contiguous axis."""

import torch
from torch import Tensor

from hp_eager.precision import compute_dtype
from hp_ops._core.tiling import row_spans


def _tile(matrices: Tensor) -> Tensor:
    n = matrices.shape[-1]
    return matrices.new_empty(n, n, matrices.shape[0], dtype=compute_dtype(matrices)).copy_(matrices.permute(1, 2, 0))


def _summed_axes(iters: int) -> list[int]:
    return [0] + [1, 0] * (iters - 1)


def _normalise(matrix: Tensor, axis: int, eps: float) -> Tensor:
    """One step, in place. Returns its divisors."""
    divisors = matrix.sum(axis, keepdim=True).add_(eps)
    matrix.div_(divisors)
    return divisors


def sinkhorn_forward(logits: Tensor, iters: int, eps: float, out: Tensor) -> None:
    logits, out = (tensor.reshape(-1, *logits.shape[-2:]) for tensor in (logits, out))
    for span in row_spans(logits):
        matrix = _tile(logits[span]).softmax(1).add_(eps)
        for axis in _summed_axes(iters):
            _normalise(matrix, axis, eps)
        out[span] = matrix.permute(2, 0, 1)


def sinkhorn_backward(d_out: Tensor, logits: Tensor, iters: int, eps: float, d_logits: Tensor) -> None:
    d_out, logits, d_logits = (tensor.reshape(-1, *logits.shape[-2:]) for tensor in (d_out, logits, d_logits))
    for span in row_spans(logits):
        start, gradient = _tile(logits[span]).softmax(1), _tile(d_out[span])
        matrix = start + eps
        steps = [(axis, _normalise(matrix, axis, eps)) for axis in _summed_axes(iters)]
        for axis, divisors in reversed(steps):
            gradient.sub_(torch.sum(gradient * matrix, axis, keepdim=True)).div_(divisors)
            matrix.mul_(divisors)
        gradient.sub_(torch.sum(gradient * start, 1, keepdim=True)).mul_(start)
        d_logits[span] = gradient.permute(2, 0, 1)
