from typing import Any

import torch
from torch import Tensor

import hp_eager
from hp_ops._core.kernel_op import KernelOp, contiguous_like
from hp_ops._core.operator import Operator

_TAKE_NO_MATRIX = ("eager", "torch", "triton")


def mhc_post(
    x: Tensor, residual: Tensor, h_post: Tensor, h_res: Tensor | None, num_stream: int, *, backend: str = "auto"
) -> Tensor:
    """Mix the residual streams and add a block's output: `y[j] = h_post[j] x + sum_i h_res[i, j] residual[i]`.

    With n = num_stream, x is `[..., D]`, residual `[..., n * D]`, h_post `[..., n]` and h_res `[..., n, n]`, or None
    for the identity. Returns residual's shape, in the promoted dtype of x and residual. Saves only its inputs.
    """
    return _OPERATOR(backend, x=x, residual=residual, h_post=h_post, h_res=h_res, num_stream=num_stream)


@KernelOp
def mhc_post_forward(x: Tensor, residual: Tensor, h_post: Tensor, h_res: Tensor, backend: str) -> Tensor:
    return residual.new_empty(residual.shape, dtype=torch.promote_types(x.dtype, residual.dtype))


@KernelOp
def mhc_post_backward(
    d_out: Tensor, x: Tensor, residual: Tensor, h_post: Tensor, h_res: Tensor, backend: str
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    d_x, d_residual, d_post, d_res = (tensor.new_empty(tensor.shape) for tensor in (x, residual, h_post, h_res))
    return d_x, d_residual, d_post, d_res


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])


def _backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, ...]:
    x, residual, h_post, h_res = ctx.saved_tensors
    return mhc_post_backward(d_out, x, residual, h_post, h_res, ctx.backend)


@KernelOp
def mhc_add_forward(x: Tensor, residual: Tensor, h_post: Tensor, backend: str) -> Tensor:
    """`mhc_post` with the identity for h_res."""
    return residual.new_empty(residual.shape, dtype=torch.promote_types(x.dtype, residual.dtype))


@KernelOp
def mhc_add_backward(d_out: Tensor, x: Tensor, h_post: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    return contiguous_like(x), contiguous_like(h_post)


def _save_add(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, residual, h_post, _ = inputs
    ctx.residual_dtype = residual.dtype
    ctx.save_for_backward(x, h_post)


def _add_backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, ...]:
    x, h_post = ctx.saved_tensors
    d_x, d_post = mhc_add_backward(d_out, x, h_post, ctx.backend)
    return d_x, d_out.to(ctx.residual_dtype), d_post


def _fused(backend: str, x: Tensor, residual: Tensor, h_post: Tensor, h_res: Tensor | None, num_stream: int) -> Tensor:
    if h_res is None:
        return mhc_add_forward(x, residual, h_post, backend)
    return mhc_post_forward(x, residual, h_post, h_res, backend)


class _PostOperator(Operator[Tensor]):
    """The kernels of vendors and plug-ins always mix the streams, so for `h_res=None` they get identity matrices."""

    def run(self, backend: str, arguments: dict[str, Any]) -> Tensor:
        return super().run(backend, _given_to(backend, arguments))

    def _objection(self, backend: str, arguments: dict[str, Any], automatic: bool) -> str | None:
        reason = super()._objection(backend, _given_to(backend, arguments), automatic)
        if reason is None and automatic and _needs_identity(backend, arguments):
            return "its kernels would multiply the streams by an identity matrix, and copy their gradient"
        return reason


def _needs_identity(backend: str, arguments: dict[str, Any]) -> bool:
    return arguments["h_res"] is None and backend not in _TAKE_NO_MATRIX


def _given_to(backend: str, arguments: dict[str, Any]) -> dict[str, Any]:
    if not _needs_identity(backend, arguments):
        return arguments
    h_post, n = arguments["h_post"], arguments["num_stream"]
    return {**arguments, "h_res": torch.eye(n, dtype=torch.float32, device=h_post.device).expand(*h_post.shape, n)}


mhc_post_forward.differentiate(_save, _backward)
mhc_add_forward.differentiate(_save_add, _add_backward)
_OPERATOR = _PostOperator(hp_eager.mhc_post, _fused)
