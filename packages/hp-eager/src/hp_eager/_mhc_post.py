import torch
from torch import Tensor

from hp_eager._checks import check_floating, check_has_features, check_integer, check_same_device, check_shape
from hp_eager.precision import compute_dtype


def mhc_post(x: Tensor, residual: Tensor, h_post: Tensor, h_res: Tensor | None, num_stream: int) -> Tensor:
    """Mix the residual streams and add a block's output: `y[j] = h_post[j] x + sum_i h_res[i, j] residual[i]`.

    With n = num_stream, x is `[..., D]`, residual `[..., n * D]`, h_post `[..., n]` and h_res `[..., n, n]`, or None
    for the identity. Returns residual's shape, in the promoted dtype of x and residual.
    """
    check_mhc_post(x, residual, h_post, h_res, num_stream)
    dtype = compute_dtype(x, residual, h_post, h_res)
    streams: Tensor = residual.to(dtype).unflatten(-1, (num_stream, x.shape[-1]))
    mixed = streams if h_res is None else (h_res.to(dtype)[..., :, :, None] * streams[..., :, None, :]).sum(-3)
    added = h_post.to(dtype)[..., :, None] * x.to(dtype)[..., None, :]
    return (mixed + added).flatten(-2).to(torch.promote_types(x.dtype, residual.dtype))


def check_mhc_post(x: Tensor, residual: Tensor, h_post: Tensor, h_res: Tensor | None, num_stream: int) -> None:
    check_floating(x=x, residual=residual, h_post=h_post)
    check_has_features("x", x)
    check_integer("num_stream", num_stream, at_least=1)
    *tokens, width = x.shape
    check_shape("residual", residual, [*tokens, num_stream * width])
    check_shape("h_post", h_post, [*tokens, num_stream])
    if h_res is not None:
        check_floating(h_res=h_res)
        check_shape("h_res", h_res, [*tokens, num_stream, num_stream])
    check_same_device(x=x, residual=residual, h_post=h_post, h_res=h_res)
