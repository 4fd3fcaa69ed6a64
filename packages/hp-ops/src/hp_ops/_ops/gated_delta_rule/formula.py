"""The results and the autograd formula that the gated delta rule and Kimi delta attention have in common.

A forward op returns the output, the final state, and two tensors that only its backward op reads.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from hp_eager.precision import compute_dtype
from hp_ops._core.kernel_op import KernelOp, gradient_like
from hp_ops._ops.gated_delta_rule.chunks import CHUNK, matrix_dtype

Results = tuple[Tensor, Tensor | None, Tensor, Tensor]
Gradients = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor | None]


def new_results(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial_state: Tensor | None, cu_seqlens: Tensor | None,
    output_final_state: bool, saved_for_token: tuple[int, ...],
) -> Results:  # fmt: skip
    """The last two, the rule's own values and the inverse's rows, are head first, so a chunk is contiguous."""
    dtype = compute_dtype(q, k, v, g, beta, initial_state)
    batch, length, heads = beta.shape
    sequences = batch if cu_seqlens is None else cu_seqlens.shape[0] - 1
    return (
        q.new_empty(v.shape),
        q.new_empty(sequences, heads, q.shape[3], v.shape[3], dtype=dtype) if output_final_state else None,
        q.new_empty(heads, batch, length, *saved_for_token, dtype=dtype),
        q.new_empty(heads, batch, length, CHUNK, dtype=matrix_dtype(q, k, v, dtype)),
    )


def new_gradients(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial_state: Tensor | None, state_trains: bool
) -> Gradients:
    d_q, d_k, d_v, d_g, d_beta = (tensor.new_empty(tensor.shape) for tensor in (q, k, v, g, beta))
    return d_q, d_k, d_v, d_g, d_beta, gradient_like(initial_state, state_trains)


def differentiate(forward_op: KernelOp[..., Results], backward_op: Callable[..., Gradients]) -> None:
    def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        *tensors, ctx.scale, ctx.normalize, _, _ = inputs
        ctx.mark_non_differentiable(*output[2:])
        ctx.save_for_backward(*tensors, *output[2:])

    def backward(ctx: Any, d_out: Tensor | None, d_final: Tensor | None, *_: None) -> Gradients:
        q, k, v, *others = ctx.saved_tensors
        return backward_op(
            q, k, v, *others, q.new_zeros(v.shape) if d_out is None else d_out, d_final,
            ctx.scale, ctx.normalize, ctx.needs_input_grad[5], ctx.backend,
        )  # fmt: skip

    forward_op.differentiate(save, backward)


def run(
    forward_op: Callable[..., Results], backend: str,
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, scale: float | None,
    initial_state: Tensor | None, output_final_state: bool, use_qk_l2norm_in_kernel: bool, cu_seqlens: Tensor | None,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    scale = float(q.shape[3]) ** -0.5 if scale is None else scale
    out, final, _, _ = forward_op(
        q, k, v, g, beta, initial_state, cu_seqlens, scale, use_qk_l2norm_in_kernel, output_final_state, backend
    )
    if q.shape[1] == 0 and final is not None and initial_state is not None:  # nothing ran, and the state passes through
        final = initial_state.to(final.dtype, copy=True)
    return out, final
