"""`mhc_pre`, `sinkhorn` and `mhc_post` through Omni, which takes one token axis, and its coefficients in fp32."""

from typing import Any

import torch
from torch import Tensor

from hp_omni_compat import _outputs
from hp_omni_compat._library import custom_ops
from hp_omni_compat._outputs import Tensors3, Tensors4, Tensors5, Tensors6, like, omitted


def mhc_pre(
    x: Tensor, phi: Tensor, alpha: Tensor, bias: Tensor, gamma: Tensor | None, norm_eps: float, hc_eps: float
) -> Tensors3:
    *tokens, n, width = x.shape
    parameters = [None if tensor is None else tensor.float().contiguous() for tensor in (phi, alpha, bias, gamma)]
    keep = needs_gradient(x, *parameters)
    h_in, h_post, h_res, *_ = pre_op(_by_token(x, n, width), *parameters, norm_eps, hc_eps, keep)
    return h_in.view(*tokens, width), h_post.view(*tokens, n), h_res.view(*tokens, n, n)


def sinkhorn(logits: Tensor, iters: int, eps: float) -> Tensor:
    n = logits.shape[-1]
    matrix: Tensor = sinkhorn_op(_by_token(logits.float(), n, n), iters, eps, needs_gradient(logits))[0]
    return matrix.view(logits.shape).to(logits.dtype)


def mhc_post(x: Tensor, residual: Tensor, h_post: Tensor, h_res: Tensor, num_stream: int) -> Tensor:
    n, width = num_stream, x.shape[-1]
    out: Tensor = post_op(
        _by_token(residual, n, width), _by_token(h_res.float(), n, n), _by_token(x, width), _by_token(h_post.float(), n)
    )
    return out.view(residual.shape)


def needs_gradient(*values: object) -> bool:
    return torch.is_grad_enabled() and any(isinstance(value, Tensor) and value.requires_grad for value in values)


def _by_token(tensor: Tensor, *shape: int) -> Tensor:
    return tensor.contiguous().view(-1, *shape)


def _gamma_or_ones(gamma: Tensor | None, x: Tensor, phi: Tensor) -> Tensor:
    """Early releases of the backward require gamma."""
    return phi.new_ones(x.shape[-2:]) if gamma is None else gamma


@torch.library.custom_op("hp_omni::mhc_pre", mutates_args=())
def pre_op(
    x: Tensor,
    phi: Tensor,
    alpha: Tensor,
    bias: Tensor,
    gamma: Tensor | None,
    norm_eps: float,
    hc_eps: float,
    keep: bool,
) -> Tensors6:
    h_in, h_post, h_res, *kept = custom_ops().npu_manifold_constrained_hyper_connection_pre(
        x, phi, alpha, bias, gamma=gamma, out_flag=int(keep), norm_eps=norm_eps, hc_eps=hc_eps
    )
    inv_rms, h_mix, h_pre = kept if keep else omitted(x, 3)
    return h_in, h_post, h_res, inv_rms, h_mix, h_pre


@torch.library.custom_op("hp_omni::mhc_pre_backward", mutates_args=())
def _pre_backward(
    x: Tensor, phi: Tensor, alpha: Tensor, gamma: Tensor | None, incoming: list[Tensor], kept: list[Tensor], eps: float
) -> Tensors5:
    d_x, d_phi, d_alpha, d_bias, d_gamma = custom_ops().npu_manifold_constrained_hyper_connection_pre_grad(
        x, phi, alpha, *incoming, *kept, gamma=_gamma_or_ones(gamma, x, phi), hc_eps=eps
    )
    return d_x, d_phi, d_alpha, d_bias, d_gamma


def _save_pre(ctx: Any, inputs: tuple[Any, ...], output: Tensors6) -> None:
    x, phi, alpha, _, gamma, _, ctx.hc_eps, _ = inputs
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*output[3:])
    ctx.save_for_backward(x, phi, alpha, gamma, *output[3:], output[1])


def _pre_gradients(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
    x, phi, alpha, gamma, *kept = ctx.saved_tensors
    *tokens, n, width = x.shape
    results = ((x, [width]), (kept[3], [n]), (kept[3], [n, n]))
    incoming = [
        source.new_zeros(*tokens, *rest) if gradient is None else gradient.contiguous()
        for gradient, (source, rest) in zip(gradients[:3], results, strict=True)
    ]
    *leading, d_gamma = _pre_backward(x, phi, alpha, gamma, incoming, kept, ctx.hc_eps)
    return *leading, None if gamma is None else d_gamma, None, None, None


pre_op.register_fake(lambda x, phi, alpha, bias, gamma, norm_eps, hc_eps, keep: _outputs.pre(x, keep))
_pre_backward.register_fake(lambda x, phi, alpha, *_: _outputs.pre_gradients(x, phi, alpha))
pre_op.register_autograd(_pre_gradients, setup_context=_save_pre)


@torch.library.custom_op("hp_omni::sinkhorn", mutates_args=())
def sinkhorn_op(logits: Tensor, iters: int, eps: float, keep: bool) -> Tensors3:
    matrix, *kept = custom_ops().npu_sinkhorn(logits, out_flag=int(keep), eps=eps, num_iters=iters)
    norm_out, sum_out = kept if keep else omitted(logits, 2)
    return matrix, norm_out, sum_out


@torch.library.custom_op("hp_omni::sinkhorn_backward", mutates_args=())
def _sinkhorn_backward(d_out: Tensor, norm_out: Tensor, sum_out: Tensor) -> Tensor:
    d_logits: Tensor = custom_ops().npu_sinkhorn_grad(d_out, norm_out, sum_out)
    return d_logits


def _save_sinkhorn(ctx: Any, inputs: tuple[Any, ...], output: Tensors3) -> None:
    ctx.set_materialize_grads(False)  # or the two caches would each get a gradient of zeros
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*output[1:])


def _sinkhorn_gradients(ctx: Any, d_out: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    return None if d_out is None else _sinkhorn_backward(d_out.contiguous(), *ctx.saved_tensors), None, None, None


sinkhorn_op.register_fake(lambda logits, iters, eps, keep: _outputs.sinkhorn(logits, iters, keep))
_sinkhorn_backward.register_fake(lambda d_out, *_: like(d_out)[0])
sinkhorn_op.register_autograd(_sinkhorn_gradients, setup_context=_save_sinkhorn)


@torch.library.custom_op("hp_omni::mhc_post", mutates_args=())
def post_op(streams: Tensor, h_res: Tensor, h_out: Tensor, h_post: Tensor) -> Tensor:
    out: Tensor = custom_ops().npu_ai_infra_manifold_constrained_hyper_connection_post(streams, h_res, h_out, h_post)
    return out


@torch.library.custom_op("hp_omni::mhc_post_backward", mutates_args=())
def _post_backward(d_out: Tensor, streams: Tensor, h_res: Tensor, h_out: Tensor, h_post: Tensor) -> Tensors4:
    d_streams, d_res, d_block, d_post = custom_ops().npu_ai_infra_mhc_post_grad(d_out, streams, h_res, h_out, h_post)
    return d_streams, d_res, d_block, d_post


def _save_post(ctx: Any, inputs: Tensors4, output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


post_op.register_fake(lambda streams, *_: like(streams)[0])
_post_backward.register_fake(lambda d_out, *inputs: like(*inputs))
post_op.register_autograd(
    lambda ctx, d_out: _post_backward(d_out.contiguous(), *ctx.saved_tensors), setup_context=_save_post
)
