from collections.abc import Iterator

import torch
from torch import Tensor

from hp_eager.precision import compute_dtype
from hp_ops._core.tiling import rows_per_span, spans


def _pairs(tensor: Tensor, interleave: bool) -> tuple[Tensor, Tensor]:
    half = tensor.shape[-1] // 2
    return (tensor[..., 0::2], tensor[..., 1::2]) if interleave else (tensor[..., :half], tensor[..., half:])


def _tiles(x: Tensor, *others: Tensor) -> Iterator[list[Tensor]]:
    """Matching pieces of x and of tensors that broadcast over it, cut along its longest leading axis."""
    if x.dim() == 1:
        yield [x, *others]
        return
    axis = max(range(-x.dim(), -1), key=x.size)
    for span in spans(x.shape[axis], rows_per_span(x, x.numel() // x.shape[axis])):
        yield [
            tensor.narrow(axis, span.start, span.stop - span.start)
            if tensor.dim() >= -axis and tensor.shape[axis] > 1
            else tensor
            for tensor in (x, *others)
        ]


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, interleave: bool, transposed: bool, out: Tensor) -> None:
    dtype, width = compute_dtype(x, cos, sin), cos.shape[-1]
    if width < x.shape[-1]:
        out[..., width:] = x[..., width:]
    for values, cosines, sines, target in _tiles(x[..., :width], cos, sin, out[..., :width]):
        values = values.to(dtype)
        rotated = torch.mul(values, cosines.to(dtype), out=target if target.dtype == dtype else None)
        (a, b), (sin_a, sin_b) = _pairs(values, interleave), _pairs(sines.to(dtype), interleave)
        rotated_a, rotated_b = _pairs(rotated, interleave)
        if transposed:
            rotated_a.addcmul_(b, sin_b)
            rotated_b.addcmul_(a, sin_a, value=-1)
        else:
            rotated_a.addcmul_(b, sin_a, value=-1)
            rotated_b.addcmul_(a, sin_b)
        if target.dtype != dtype:
            target.copy_(rotated)


def rotary_mul_forward(x: Tensor, cos: Tensor, sin: Tensor, interleave: bool, out: Tensor) -> None:
    _rotate(x, cos, sin, interleave, False, out)


def rotary_mul_backward(d_out: Tensor, cos: Tensor, sin: Tensor, interleave: bool, d_x: Tensor) -> None:
    _rotate(d_out, cos, sin, interleave, True, d_x)


def rotary_mul_qk_forward(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, interleave: bool, query_out: Tensor, key_out: Tensor
) -> None:
    _rotate(query, cos, sin, interleave, False, query_out)
    _rotate(key, cos, sin, interleave, False, key_out)


def rotary_mul_qk_backward(
    d_query_out: Tensor, d_key_out: Tensor, cos: Tensor, sin: Tensor, interleave: bool, d_query: Tensor, d_key: Tensor
) -> None:
    _rotate(d_query_out, cos, sin, interleave, True, d_query)
    _rotate(d_key_out, cos, sin, interleave, True, d_key)


def rotary_tables_backward(
    d_out: Tensor, x: Tensor, cos: Tensor, sin: Tensor, interleave: bool, d_cos: Tensor, d_sin: Tensor
) -> None:
    dtype, width = compute_dtype(x, cos, sin), cos.shape[-1]
    cos_sum, sin_sum = cos.new_zeros(cos.shape, dtype=dtype), sin.new_zeros(sin.shape, dtype=dtype)
    for values, d_values, cos_part, sin_part in _tiles(x[..., :width], d_out[..., :width], cos_sum, sin_sum):
        values, d_values = values.to(dtype), d_values.to(dtype)
        cos_part += (d_values * values).sum_to_size(cos_part.shape)
        (a, b), (d_a, d_b), (sin_a, sin_b) = (_pairs(tensor, interleave) for tensor in (values, d_values, sin_part))
        sin_a -= (d_a * b).sum_to_size(sin_a.shape)
        sin_b += (d_b * a).sum_to_size(sin_b.shape)
    d_cos.copy_(cos_sum)
    d_sin.copy_(sin_sum)
