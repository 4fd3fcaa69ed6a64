"""x counts as one more stream, so that each pass is a batch of small matrix products."""

import torch
from torch import Tensor

from hp_eager.precision import compute_dtype
from hp_ops._core.tiling import row_spans


def _coefficients(h_post: Tensor, h_res: Tensor, dtype: torch.dtype) -> Tensor:
    """`[tokens, n + 1, n]`: what each source gives to each output stream."""
    n = h_post.shape[-1]
    return torch.cat([h_res.reshape(-1, n, n).to(dtype), h_post.reshape(-1, 1, n).to(dtype)], 1)


def _sources(x: Tensor, streams: Tensor, dtype: torch.dtype) -> Tensor:
    """`[tokens, n + 1, D]`: the streams, then x."""
    tokens, n, width = streams.shape
    sources = streams.new_empty(tokens, n + 1, width, dtype=dtype)
    sources[:, :n], sources[:, n] = streams, x
    return sources


def mhc_post_forward(x: Tensor, residual: Tensor, h_post: Tensor, h_res: Tensor, out: Tensor) -> None:
    dtype, n, width = compute_dtype(x, residual, h_post, h_res), h_post.shape[-1], x.shape[-1]
    x, streams, out = x.reshape(-1, width), residual.reshape(-1, n, width), out.view(-1, n, width)
    coefficients = _coefficients(h_post, h_res, dtype)
    for span in row_spans(streams):
        out[span] = coefficients[span].mT @ _sources(x[span], streams[span], dtype)


def mhc_post_backward(
    d_out: Tensor,
    x: Tensor,
    residual: Tensor,
    h_post: Tensor,
    h_res: Tensor,
    d_x: Tensor,
    d_residual: Tensor,
    d_post: Tensor,
    d_res: Tensor,
) -> None:
    dtype, n, width = compute_dtype(x, residual, h_post, h_res), h_post.shape[-1], x.shape[-1]
    x, streams, d_out = x.reshape(-1, width), residual.reshape(-1, n, width), d_out.reshape(-1, n, width)
    d_x, d_streams = d_x.view(x.shape), d_residual.view(streams.shape)
    coefficients = _coefficients(h_post, h_res, dtype)
    d_coefficients = torch.empty_like(coefficients)
    for span in row_spans(streams):
        # A product with a broadcast operand would fall back to one call a token.
        d_tile, sources = d_out[span].to(dtype).contiguous(), _sources(x[span], streams[span], dtype)
        torch.bmm(sources, d_tile.mT, out=d_coefficients[span])
        d_sources = torch.bmm(coefficients[span], d_tile, out=sources)
        d_streams[span], d_x[span] = d_sources[:, :n], d_sources[:, n]
    d_res.view(-1, n, n).copy_(d_coefficients[:, :n])
    d_post.view(-1, n).copy_(d_coefficients[:, n])


def mhc_add_forward(x: Tensor, residual: Tensor, h_post: Tensor, out: Tensor) -> None:
    dtype, n, width = compute_dtype(x, residual, h_post), h_post.shape[-1], x.shape[-1]
    x, streams, out = x.reshape(-1, 1, width), residual.reshape(-1, n, width), out.view(-1, n, width)
    gates = h_post.reshape(-1, n, 1).to(dtype)
    for span in row_spans(streams):
        out[span] = streams[span].to(dtype, copy=True).addcmul_(x[span].to(dtype), gates[span])


def mhc_add_backward(d_out: Tensor, x: Tensor, h_post: Tensor, d_x: Tensor, d_post: Tensor) -> None:
    dtype, n, width = compute_dtype(d_out, x, h_post), h_post.shape[-1], x.shape[-1]
    x, d_out, gates = x.reshape(-1, 1, width), d_out.reshape(-1, n, width), h_post.reshape(-1, 1, n).to(dtype)
    d_x, d_post = d_x.view(x.shape), d_post.view(gates.shape)
    for span in row_spans(d_out):
        d_tile = d_out[span].to(dtype).contiguous()
        d_x[span] = torch.bmm(gates[span], d_tile)
        d_post[span] = torch.bmm(x[span].to(dtype), d_tile.mT)
