from typing import Any

from torch import Tensor

import hp_eager
from hp_ops._core.kernel_op import KernelOp
from hp_ops._core.operator import Operator
from hp_ops._ops.gated_delta_rule import formula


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
) -> formula.Results:  # fmt: skip
    """The output, the final state, the cumulated gates and the inverse."""
    return formula.new_results(q, k, v, g, beta, initial_state, cu_seqlens, output_final_state, ())


@KernelOp
def gated_delta_rule_backward(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial_state: Tensor | None, cu_seqlens: Tensor | None,
    gates: Tensor, inverse: Tensor, d_out: Tensor, d_final: Tensor | None,
    scale: float, normalize: bool, state_trains: bool, backend: str,
) -> formula.Gradients:  # fmt: skip
    return formula.new_gradients(q, k, v, g, beta, initial_state, state_trains)


def _fused(backend: str, **arguments: Any) -> tuple[Tensor, Tensor | None]:
    return formula.run(gated_delta_rule_forward, backend, **arguments)


formula.differentiate(gated_delta_rule_forward, gated_delta_rule_backward)
_OPERATOR = Operator(hp_eager.chunk_gated_delta_rule, _fused)
