"""Each pass widens one tile of the streams at a time, and finishes with it while it is in the cache."""

import torch
from torch import Tensor

from hp_ops._core.tiling import row_spans
from hp_ops._ops.mhc_pre.parameters import fill_logit_gradients, folded_weight, unfold_gradient


def _scales(alpha: Tensor, n: int) -> Tensor:
    """`[m]`: each logit's entry of alpha."""
    return torch.cat([alpha[0].expand(n), alpha[1].expand(n), alpha[2].expand(n * n)])


def mhc_pre_forward(
    x: Tensor,
    phi: Tensor,
    alpha: Tensor,
    bias: Tensor,
    gamma: Tensor | None,
    norm_eps: float,
    hc_eps: float,
    h_in: Tensor,
    h_post: Tensor,
    h_res: Tensor,
    rstd: Tensor,
    mix: Tensor,
) -> None:
    dtype, (n, width) = mix.dtype, x.shape[-2:]
    x, h_in, rstd, mix = x.reshape(-1, n, width), h_in.view(-1, 1, width), rstd.view(-1, 1), mix.view(-1, len(bias))
    weight, scales, bias = folded_weight(phi, gamma, dtype), _scales(alpha.to(dtype), n), bias.to(dtype)
    logits = torch.empty_like(mix)
    for span in row_spans(x):
        streams = x[span].to(dtype).contiguous()
        rows = streams.flatten(1)
        torch.rsqrt(rows.square().mean(-1, keepdim=True).add_(norm_eps), out=rstd[span])
        torch.mm(rows, weight.T, out=mix[span])
        torch.addcmul(bias, mix[span] * rstd[span], scales, out=logits[span])
        h_in[span] = logits[span, None, :n].sigmoid().add_(hc_eps) @ streams
    torch.mul(logits[:, n : 2 * n].sigmoid(), 2, out=h_post.view(-1, n))
    h_res.view(-1, n * n).copy_(logits[:, 2 * n :])


def mhc_pre_backward(
    x: Tensor,
    phi: Tensor,
    alpha: Tensor,
    bias: Tensor,
    gamma: Tensor | None,
    rstd: Tensor,
    mix: Tensor,
    d_in: Tensor,
    d_post: Tensor,
    d_res: Tensor,
    hc_eps: float,
    projection_trains: bool,
    d_x: Tensor,
    d_phi: Tensor | None,
    d_alpha: Tensor,
    d_bias: Tensor,
    d_gamma: Tensor | None,
) -> None:
    dtype, (n, width) = mix.dtype, x.shape[-2:]
    x, d_x, d_in = x.reshape(-1, n, width), d_x.view(-1, n, width), d_in.reshape(-1, 1, width)
    weight, scales, rstd = folded_weight(phi, gamma, dtype), _scales(alpha.to(dtype), n), rstd.reshape(-1, 1)
    normed = mix.reshape(-1, len(bias)) * rstd
    pre, post = torch.addcmul(bias.to(dtype), normed, scales)[:, : 2 * n].sigmoid().split(n, 1)
    # The first n columns still lack the gradient of the gates, which each tile multiplies in.
    d_logits = torch.cat([pre * (1 - pre), 2 * post * (1 - post) * d_post.reshape(-1, n), d_res.reshape(-1, n * n)], 1)
    d_weight = torch.zeros_like(weight) if projection_trains else None
    for span in row_spans(x):
        streams, d_tile = x[span].to(dtype).contiguous(), d_in[span].to(dtype).contiguous()
        d_logits[span, :n].mul_((d_tile @ streams.mT)[:, 0])
        d_mix = d_logits[span] * scales * rstd[span]
        if d_weight is not None:
            d_weight.addmm_(d_mix.T, streams.flatten(1))
        along_row = (d_mix * normed[span]).sum(-1, keepdim=True).mul_(rstd[span] / (n * width))
        d_streams = (d_mix @ weight).view_as(streams).addcmul_(streams, along_row[..., None], value=-1)
        d_x[span] = d_streams.addcmul_(pre[span, :, None] + hc_eps, d_tile)
    fill_logit_gradients(d_logits, normed, n, d_alpha, d_bias)
    if d_weight is not None and d_phi is not None:
        unfold_gradient(d_weight, phi, gamma, d_phi, d_gamma)
