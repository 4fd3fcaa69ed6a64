import torch
from torch import Tensor

from hp_eager._checks import check_floating, check_integer, check_number, check_same_device, check_shape
from hp_eager._sinkhorn import sinkhorn
from hp_eager.precision import compute_dtype, without_autocast


def mhc_pre(
    x: Tensor,
    phi: Tensor,
    alpha: Tensor,
    bias: Tensor,
    *,
    gamma: Tensor | None = None,
    norm_eps: float = 1e-6,
    hc_eps: float = 1e-6,
    sinkhorn_iters: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Collapse n residual streams into a block's input, and give the coefficients that put its output back.

    With m = n * n + 2 * n, x is `[..., n, D]`, phi `[m, n * D]`, alpha `[3]`, bias `[m]` and gamma `[n, D]`.
    Returns h_in `[..., D]` in x's dtype, and in fp32 h_post `[..., n]` and the logits of h_res `[..., n, n]`.
    With `sinkhorn_iters`, the last is h_res itself: `sinkhorn(logits, iters=sinkhorn_iters, eps=hc_eps)`.
    """
    check_mhc_pre(x, phi, alpha, bias, gamma, norm_eps, hc_eps, sinkhorn_iters)
    dtype, n = compute_dtype(x, phi, alpha, bias, gamma), x.shape[-2]
    streams, alpha = x.to(dtype), alpha.to(dtype)
    normed = streams * torch.rsqrt(streams.square().mean((-2, -1), keepdim=True) + norm_eps)
    if gamma is not None:
        normed = normed * gamma.to(dtype)
    with without_autocast(x):
        mix = normed.flatten(-2) @ phi.to(dtype).T
    mixes, biases = mix.split([n, n, n * n], -1), bias.to(dtype).split([n, n, n * n])
    pre, post, res = [alpha[part] * mixes[part] + biases[part] for part in range(3)]
    h_in = ((pre.sigmoid() + hc_eps)[..., None] * streams).sum(-2)
    h_res = res.unflatten(-1, (n, n))
    if sinkhorn_iters:
        h_res = sinkhorn(h_res, iters=sinkhorn_iters, eps=hc_eps)
    return h_in.to(x.dtype), 2 * post.sigmoid(), h_res


def check_mhc_pre(
    x: Tensor, phi: Tensor, alpha: Tensor, bias: Tensor, gamma: Tensor | None, norm_eps: float, hc_eps: float,
    sinkhorn_iters: int = 0,
) -> None:  # fmt: skip
    check_floating(x=x, phi=phi, alpha=alpha, bias=bias)
    if x.dim() < 2 or x.shape[-2] == 0 or x.shape[-1] == 0:
        raise ValueError(f"x must have shape [..., n, D] with n and D at least 1, not {list(x.shape)}")
    n, width = x.shape[-2:]
    check_shape("phi", phi, [n * (n + 2), n * width])
    check_shape("alpha", alpha, [3])
    check_shape("bias", bias, [n * (n + 2)])
    if gamma is not None:
        check_floating(gamma=gamma)
        check_shape("gamma", gamma, [n, width])
    check_same_device(x=x, phi=phi, alpha=alpha, bias=bias, gamma=gamma)
    check_number("norm_eps", norm_eps, at_least=0)
    check_number("hc_eps", hc_eps, at_least=0)
    check_integer("sinkhorn_iters", sinkhorn_iters, at_least=0)
