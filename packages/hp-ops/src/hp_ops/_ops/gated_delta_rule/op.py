from typing import Any

from torch import Tensor

import hp_eager
from hp_eager.precision import compute_dtype
from hp_ops._core.kernel_op import KernelOp, gradient_like
from hp_ops._core.operator import Operator
from hp_ops._ops.gated_delta_rule.chunks import CHUNK, matrix_dtype


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    backend: str = "auto",
) -> tuple[Tensor, Tensor | None]:
    """The gated delta rule, 64 tokens at a time.

    q and k are `[B, T, H, K]`; v is `[B, T, Hv, V]`, where each of the H heads serves `Hv / H` consecutive value
    heads; g, the logarithm of the decay, and beta are `[B, T, Hv]`. scale defaults to `K ** -0.5`. States are
    `[N, Hv, K, V]`, one for each row of the batch or for each sequence of `cu_seqlens`.
    Returns v's shape in q's dtype, and the final state in fp32 if it is asked for.
    Saves its inputs and, for each token and value head, one cumulated gate and 64 values of a chunk matrix.
    """
    return _OPERATOR(
        backend, q=q, k=k, v=v, g=g, beta=beta, scale=scale, initial_state=initial_state,
        output_final_state=output_final_state, use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel, cu_seqlens=cu_seqlens,
    )  # fmt: skip


@KernelOp
def gated_delta_rule_forward(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial_state: Tensor | None, cu_seqlens: Tensor | None,
    scale: float, normalize: bool, output_final_state: bool, backend: str,
) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:  # fmt: skip
    """The output, the final state, then the gates and the rows of the inverse: head first, so a chunk is contiguous."""
    dtype = compute_dtype(q, k, v, g, beta, initial_state)
    batch, length, heads = g.shape
    sequences = batch if cu_seqlens is None else cu_seqlens.shape[0] - 1
    return (
        q.new_empty(v.shape),
        q.new_empty(sequences, v.shape[2], q.shape[3], v.shape[3], dtype=dtype) if output_final_state else None,
        q.new_empty(heads, batch, length, dtype=dtype),
        q.new_empty(heads, batch, length, CHUNK, dtype=matrix_dtype(q, k, v, dtype)),
    )


@KernelOp
def gated_delta_rule_backward(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial_state: Tensor | None, cu_seqlens: Tensor | None,
    gates: Tensor, inverse: Tensor, d_out: Tensor, d_final: Tensor | None,
    scale: float, normalize: bool, state_trains: bool, backend: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor | None]:  # fmt: skip
    d_q, d_k, d_v, d_g, d_beta = (tensor.new_empty(tensor.shape) for tensor in (q, k, v, g, beta))
    return d_q, d_k, d_v, d_g, d_beta, gradient_like(initial_state, state_trains)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    *tensors, ctx.scale, ctx.normalize, _, _ = inputs
    ctx.mark_non_differentiable(*output[2:])
    ctx.save_for_backward(*tensors, *output[2:])


def _backward(ctx: Any, d_out: Tensor | None, d_final: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    q, k, v, g, beta, initial_state, cu_seqlens, gates, inverse = ctx.saved_tensors
    return gated_delta_rule_backward(
        q, k, v, g, beta, initial_state, cu_seqlens, gates, inverse, q.new_zeros(v.shape) if d_out is None else d_out,
        d_final, ctx.scale, ctx.normalize, ctx.needs_input_grad[5], ctx.backend,
    )  # fmt: skip


def _fused(
    backend: str, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, scale: float | None,
    initial_state: Tensor | None, output_final_state: bool, use_qk_l2norm_in_kernel: bool, cu_seqlens: Tensor | None,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    scale = float(q.shape[3]) ** -0.5 if scale is None else scale
    out, final, _, _ = gated_delta_rule_forward(
        q, k, v, g, beta, initial_state, cu_seqlens, scale, use_qk_l2norm_in_kernel, output_final_state, backend
    )
    if q.shape[1] == 0 and final is not None and initial_state is not None:  # nothing ran, and the state passes through
        final = initial_state.to(final.dtype, copy=True)
    return out, final


gated_delta_rule_forward.differentiate(_save, _backward)
_OPERATOR = Operator(hp_eager.chunk_gated_delta_rule, _fused)
