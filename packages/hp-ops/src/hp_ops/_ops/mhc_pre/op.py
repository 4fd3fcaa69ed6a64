from typing import Any

from torch import Tensor

import hp_eager
from hp_eager.precision import compute_dtype
from hp_ops._core.device_kind import chip_generation
from hp_ops._core.kernel_op import KernelOp, gradient_like
from hp_ops._core.vendor_option import OperatorWithVendorOption
from hp_ops._ops.mhc_pre import ascendc_sinkhorn
from hp_ops._ops.sinkhorn.op import SINKHORN, sinkhorn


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
    backend: str = "auto",
) -> tuple[Tensor, Tensor, Tensor]:
    """Collapse n residual streams into a block's input, and give the coefficients that put its output back.

    With m = n * n + 2 * n, x is `[..., n, D]`, phi `[m, n * D]`, alpha `[3]`, bias `[m]` and gamma `[n, D]`.
    Returns h_in `[..., D]` in x's dtype, and in fp32 h_post `[..., n]` and the logits of h_res `[..., n, n]`.
    With `sinkhorn_iters`, the last is h_res itself: `sinkhorn(logits, iters=sinkhorn_iters, eps=hc_eps)`.
    Saves its inputs and m + 1 fp32 values a token.
    """
    return _OPERATOR(
        backend, x=x, phi=phi, alpha=alpha, bias=bias, gamma=gamma, norm_eps=norm_eps, hc_eps=hc_eps,
        sinkhorn_iters=sinkhorn_iters,
    )  # fmt: skip


@KernelOp
def mhc_pre_forward(
    x: Tensor,
    phi: Tensor,
    alpha: Tensor,
    bias: Tensor,
    gamma: Tensor | None,
    norm_eps: float,
    hc_eps: float,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """h_in, h_post, h_res, then each token's inverse RMS and `mix`, its projection before that is applied."""
    *tokens, n, width = x.shape
    dtype = compute_dtype(x, phi, alpha, bias, gamma)
    h_post, h_res, rstd, mix = (x.new_empty([*tokens, *rest], dtype=dtype) for rest in ([n], [n, n], [], bias.shape))
    return x.new_empty(*tokens, width), h_post, h_res, rstd, mix


@KernelOp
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
    backend: str,
) -> tuple[Tensor, Tensor | None, Tensor, Tensor, Tensor | None]:
    d_x, d_alpha, d_bias = (tensor.new_empty(tensor.shape) for tensor in (x, alpha, bias))
    return d_x, gradient_like(phi, projection_trains), d_alpha, d_bias, gradient_like(gamma, projection_trains)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.hc_eps = inputs[6]
    ctx.mark_non_differentiable(*output[3:])
    ctx.save_for_backward(*inputs[:5], *output[3:])


def _backward(
    ctx: Any, d_in: Tensor | None, d_post: Tensor | None, d_res: Tensor | None, *_: None
) -> tuple[Tensor | None, ...]:
    x, phi, alpha, bias, gamma, rstd, mix = ctx.saved_tensors
    *tokens, n, width = x.shape
    d_in = x.new_zeros(width).expand(*tokens, width) if d_in is None else d_in
    d_post = mix.new_zeros(*tokens, n) if d_post is None else d_post
    d_res = mix.new_zeros(*tokens, n, n) if d_res is None else d_res
    trains = ctx.needs_input_grad[1] or ctx.needs_input_grad[4]
    return mhc_pre_backward(x, phi, alpha, bias, gamma, rstd, mix, d_in, d_post, d_res, ctx.hc_eps, trains, ctx.backend)


def _fused(
    backend: str,
    x: Tensor,
    phi: Tensor,
    alpha: Tensor,
    bias: Tensor,
    gamma: Tensor | None,
    norm_eps: float,
    hc_eps: float,
    **_: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    return mhc_pre_forward(x, phi, alpha, bias, gamma, norm_eps, hc_eps, backend)[:3]


class _PreOperator(OperatorWithVendorOption[tuple[Tensor, Tensor, Tensor]]):
    """Only Huawei's kernel for A2 and A3 includes the iterations. After any other, `sinkhorn` runs."""

    def takes_option(self, backend: str, arguments: dict[str, Any]) -> bool:
        is_vendor = super().takes_option(backend, arguments)
        return is_vendor and chip_generation(arguments["x"].device) in ascendc_sinkhorn.GENERATIONS

    def __call__(self, backend: str, **arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
        chosen, iters = self.resolve(backend, arguments), arguments["sinkhorn_iters"]
        h_in, h_post, h_res = self.run(chosen, arguments)
        if iters and not self.takes_option(chosen, arguments):
            asked = backend if SINKHORN.has_backend(backend) else "auto"
            h_res = sinkhorn(h_res, iters=iters, eps=arguments["hc_eps"], backend=asked)
        return h_in, h_post, h_res


mhc_pre_forward.differentiate(_save, _backward)
_OPERATOR = _PreOperator(hp_eager.mhc_pre, _fused, "sinkhorn_iters")
