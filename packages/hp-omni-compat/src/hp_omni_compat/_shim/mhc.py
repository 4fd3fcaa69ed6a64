from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import hp_eager
import hp_ops
from hp_eager.checks import argument_check, check_integer, check_number, check_shape
from hp_eager.precision import compute_dtype
from hp_omni_compat import _outputs
from hp_omni_compat._backend.mhc import post_op, pre_op, sinkhorn_op
from hp_omni_compat._outputs import like, omitted
from hp_omni_compat._shim.define import define
from hp_omni_compat._shim.own_kernels import call, gradients
from hp_omni_compat._tiles import row_spans

_check_pre = argument_check(hp_eager.mhc_pre)


def _check_shapes(**tensors: tuple[Tensor | None, Sequence[int | str]]) -> None:
    for name, (tensor, shape) in tensors.items():
        if tensor is not None:
            check_shape(name, tensor, shape)


def _check_square(name: str, tensor: Tensor) -> None:
    if tensor.dim() < 2 or tensor.shape[-1] != tensor.shape[-2]:
        raise ValueError(f"{name} must have shape [..., n, n], not {list(tensor.shape)}")


def _projection(phi: Tensor, gamma: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`[m, n * D]`: phi with gamma folded in."""
    return phi.to(dtype) if gamma is None else phi.to(dtype) * gamma.flatten()


def _check_kept(name: str, kept: Tensor, gradient: Tensor) -> None:
    if kept.numel() == 0 and gradient.numel() > 0:
        raise ValueError(f"{name} is empty: the forward fills it only with out_flag=1")


@define(
    "npu_manifold_constrained_hyper_connection_pre(Tensor x, Tensor phi, Tensor alpha, Tensor bias, *,"
    " Tensor? gamma=None, int out_flag=0, float norm_eps=1e-6, float hc_eps=1e-6)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    fake=lambda x, out_flag, **_: _outputs.pre(x, bool(out_flag)),
    differentiable=lambda out_flag, **arguments: pre_op(**arguments, keep=True),
)
def _pre(x: Tensor, phi: Tensor, alpha: Tensor, bias: Tensor, out_flag: int, **options: Any) -> tuple[Tensor, ...]:
    results = call(hp_ops.mhc_pre, x, phi, alpha, bias, **options)
    if not out_flag:
        return *results, *omitted(x, 3)
    # hp-ops does not return what Omni's backward reads, so it is computed here.
    (n, width), (inv_rms, h_mix, h_pre) = x.shape[-2:], _outputs.pre(x, keep=True)[3:]
    rows, weight = x.reshape(-1, n * width), _projection(phi, options["gamma"], h_mix.dtype)
    for span in row_spans(rows):
        tile = rows[span].to(weight.dtype)
        inv_rms.view(-1)[span] = (tile.square().mean(-1) + options["norm_eps"]).rsqrt()
        h_mix.view(-1, len(phi))[span] = tile @ weight.T
    logits = h_mix[..., :n] * inv_rms[..., None] * alpha[0] + bias[:n]
    return *results, inv_rms, h_mix, h_pre.copy_(logits.sigmoid() + options["hc_eps"])


@define(
    "npu_manifold_constrained_hyper_connection_pre_grad(Tensor x, Tensor phi, Tensor alpha, Tensor h_in_grad,"
    " Tensor h_post_grad, Tensor h_comb_before_grad, Tensor inv_rms, Tensor mm_res, Tensor h_pre, Tensor h_post,"
    " Tensor? gamma=None, float hc_eps=1e-6, Tensor? grad_x_post=None) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    fake=lambda x, phi, alpha, **_: _outputs.pre_gradients(x, phi, alpha),
)
def _pre_backward(
    x: Tensor,
    phi: Tensor,
    alpha: Tensor,
    h_in_grad: Tensor,
    h_post_grad: Tensor,
    h_comb_before_grad: Tensor,
    inv_rms: Tensor,
    mm_res: Tensor,
    h_pre: Tensor,
    h_post: Tensor,
    gamma: Tensor | None,
    hc_eps: float,
    grad_x_post: Tensor | None,
) -> tuple[Tensor, ...]:
    """hp-ops' backward recomputes the gates from the bias. Omni's is given the gates and no bias, so this is apart."""
    _check_pre(x=x, phi=phi, alpha=alpha, bias=phi.new_empty(phi.shape[:1]), gamma=gamma, norm_eps=0.0, hc_eps=hc_eps)
    (*tokens, n, width), m, dtype = x.shape, len(phi), compute_dtype(x)
    _check_kept("inv_rms", inv_rms, x)
    _check_shapes(
        h_in_grad=(h_in_grad, [*tokens, width]), h_post_grad=(h_post_grad, [*tokens, n]),
        h_comb_before_grad=(h_comb_before_grad, [*tokens, n, n]), inv_rms=(inv_rms, tokens),
        mm_res=(mm_res, [*tokens, m]), h_pre=(h_pre, [*tokens, n]), h_post=(h_post, [*tokens, n]),
        grad_x_post=(grad_x_post, x.shape),
    )  # fmt: skip
    d_x, d_phi, d_alpha, d_bias, d_gamma = outputs = _outputs.pre_gradients(x, phi, alpha)
    x, d_x, d_in = x.reshape(-1, n, width), d_x.view(-1, n, width), h_in_grad.reshape(-1, 1, width)
    d_residual = None if grad_x_post is None else grad_x_post.reshape(x.shape)
    inv_rms, h_pre, h_post = inv_rms.reshape(-1, 1), h_pre.reshape(-1, n), h_post.reshape(-1, n)
    normed, gate = mm_res.reshape(-1, m) * inv_rms, h_pre - hc_eps
    d_post = h_post * (1 - h_post / 2) * h_post_grad.reshape(-1, n)
    d_logits = torch.cat([gate * (1 - gate), d_post, h_comb_before_grad.reshape(-1, n * n)], 1).to(dtype)
    scales = torch.cat([scale.expand(count) for scale, count in zip(alpha, (n, n, n * n), strict=True)])
    weight = _projection(phi, gamma, dtype)
    d_weight = torch.zeros_like(weight)
    for span in row_spans(x):
        streams, d_tile = x[span].to(dtype), d_in[span].to(dtype)
        d_logits[span, :n] *= (streams * d_tile).sum(-1)
        d_mix = d_logits[span] * scales * inv_rms[span]
        d_weight += d_mix.T @ streams.flatten(1)
        through_norm = (d_mix * normed[span]).sum(-1, keepdim=True) * inv_rms[span] / (n * width)
        d_streams = (d_mix @ weight).view(-1, n, width) - through_norm[..., None] * streams
        d_streams += h_pre[span, :, None] * d_tile
        d_x[span] = d_streams if d_residual is None else d_streams + d_residual[span]
    d_bias.copy_(d_logits.sum(0))
    d_alpha.copy_(torch.stack([part.sum() for part in (d_logits * normed).split([n, n, n * n], 1)]))
    d_phi.copy_(_projection(d_weight, gamma, dtype))
    d_gamma.view(-1).copy_((d_weight * phi).sum(0))
    return outputs


def _summed_axis(step: int) -> int:
    """Of `[n, n, ...]`: even steps normalise the rows, and odd ones the columns."""
    return 1 - step % 2


@define(
    "npu_sinkhorn(Tensor x, *, int out_flag=0, float eps=1e-6, int num_iters=20) -> (Tensor, Tensor, Tensor)",
    fake=lambda x, out_flag, eps, num_iters: _outputs.sinkhorn(x, num_iters, bool(out_flag)),
    differentiable=lambda x, out_flag, eps, num_iters: sinkhorn_op(x, num_iters, eps, True),
)
def _sinkhorn(x: Tensor, out_flag: int, eps: float, num_iters: int) -> tuple[Tensor, ...]:
    _check_square("x", x)
    check_integer("num_iters", num_iters, at_least=1)
    check_number("eps", eps, at_least=0)
    if not out_flag:
        return call(hp_ops.sinkhorn, x, iters=num_iters, eps=eps), *omitted(x, 2)
    # Omni's backward reads every step, and hp-ops keeps none. The first is the softmax before eps, with no divisor.
    y, norm_out, sum_out = _outputs.sinkhorn(x, num_iters, keep=True)
    norm_out[0], sum_out[0] = x.softmax(-1, dtype=norm_out.dtype).movedim((-2, -1), (0, 1)), 0
    matrix = norm_out[0] + eps
    for step in range(1, 2 * num_iters):
        axis = _summed_axis(step)
        divisors = torch.add(matrix.sum(axis), eps, out=sum_out[step])
        matrix = torch.div(matrix, divisors.unsqueeze(axis), out=norm_out[step])
    return y.copy_(matrix.movedim((0, 1), (-2, -1))), norm_out, sum_out


@define(
    "npu_sinkhorn_grad(Tensor grad_output, Tensor norm_out, Tensor sum_out) -> Tensor",
    fake=lambda grad_output, **_: like(grad_output)[0],
)
def _sinkhorn_backward(grad_output: Tensor, norm_out: Tensor, sum_out: Tensor) -> Tensor:
    _check_square("grad_output", grad_output)
    gradient = grad_output.movedim((-2, -1), (0, 1))
    _check_kept("norm_out", norm_out, gradient)
    check_shape("norm_out", norm_out, ["2 * num_iters", *gradient.shape])
    check_shape("sum_out", sum_out, [len(norm_out), *gradient.shape[1:]])
    for step in reversed(range(len(norm_out))):
        axis = _summed_axis(step)
        gradient = gradient - (gradient * norm_out[step]).sum(axis, keepdim=True)
        gradient = gradient / sum_out[step].unsqueeze(axis) if step else gradient * norm_out[0]
    return like(grad_output)[0].copy_(gradient.movedim((0, 1), (-2, -1)))


@define(
    "npu_ai_infra_manifold_constrained_hyper_connection_post(Tensor x, Tensor h_res, Tensor h_out, Tensor h_post)"
    " -> Tensor",
    fake=lambda x, **_: like(x)[0],
    differentiable=lambda x, h_res, h_out, h_post: post_op(x, h_res, h_out, h_post),
)
def _post(x: Tensor, h_res: Tensor, h_out: Tensor, h_post: Tensor) -> Tensor:
    """Omni's x is hp-ops' residual, and its h_out is hp-ops' x."""
    if x.dim() < 2:
        raise ValueError(f"x must have shape [..., n, D], not {list(x.shape)}")
    check_shape("h_out", h_out, [*x.shape[:-2], x.shape[-1]])
    out: Tensor = call(hp_ops.mhc_post, h_out, x.flatten(-2), h_post, h_res, x.shape[-2])
    return out.view(x.shape).to(x.dtype)


def _post_backward(grad_output: Tensor, x: Tensor, h_res: Tensor, h_out: Tensor, h_post: Tensor) -> tuple[Tensor, ...]:
    check_shape("grad_output", grad_output, x.shape)
    return gradients(_post, grad_output, x, h_res, h_out, h_post)


# Omni has two kernels for this gradient.
for _name in ("npu_ai_infra_mhc_post_grad", "npu_ai_infra_manifold_constrained_hyper_connection_post_grad"):
    define(
        f"{_name}(Tensor grad_output, Tensor x, Tensor h_res, Tensor h_out, Tensor h_post)"
        " -> (Tensor, Tensor, Tensor, Tensor)",
        fake=lambda grad_output, x, h_res, h_out, h_post: like(x, h_res, h_out, h_post),
    )(_post_backward)
