from typing import Any

from torch import Tensor

import hp_eager
from hp_ops._core.kernel_op import KernelOp
from hp_ops._core.operator import Operator
from hp_ops._ops.gated_delta_rule import formula
from hp_ops._ops.gated_delta_rule.chunks import CHUNK


def chunk_kimi_delta_attention(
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
    """Kimi delta attention: `chunk_gated_delta_rule` with a decay for each key feature, so g is `[B, T, Hv, K]`.

    The other arguments and the results are that operator's. No decay is too strong, and -inf clears a state's row.
    Saves its inputs and, for each token and value head, 64 values of each of two chunk matrices.
    """
    return _OPERATOR(
        backend, q=q, k=k, v=v, g=g, beta=beta, scale=scale, initial_state=initial_state,
        output_final_state=output_final_state, use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel, cu_seqlens=cu_seqlens,
    )  # fmt: skip


@KernelOp
def kimi_delta_attention_forward(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial_state: Tensor | None, cu_seqlens: Tensor | None,
    scale: float, normalize: bool, output_final_state: bool, backend: str,
) -> formula.Results:  # fmt: skip
    """The output, the final state, the pairs and the inverse."""
    return formula.new_results(q, k, v, g, beta, initial_state, cu_seqlens, output_final_state, (CHUNK,))


@KernelOp
def kimi_delta_attention_backward(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial_state: Tensor | None, cu_seqlens: Tensor | None,
    pairs: Tensor, inverse: Tensor, d_out: Tensor, d_final: Tensor | None,
    scale: float, normalize: bool, state_trains: bool, backend: str,
) -> formula.Gradients:  # fmt: skip
    return formula.new_gradients(q, k, v, g, beta, initial_state, state_trains)


def _fused(backend: str, **arguments: Any) -> tuple[Tensor, Tensor | None]:
    return formula.run(kimi_delta_attention_forward, backend, **arguments)


formula.differentiate(kimi_delta_attention_forward, kimi_delta_attention_backward)
_OPERATOR = Operator(hp_eager.chunk_kimi_delta_attention, _fused)
