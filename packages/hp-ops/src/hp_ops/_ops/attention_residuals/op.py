from typing import Any

from torch import Tensor

import hp_eager
from hp_eager.precision import compute_dtype
from hp_ops._core.kernel_op import KernelOp, gradient_like
from hp_ops._core.operator import Operator
from hp_ops._ops.attention_residuals.common import only_block, result_dtype
from hp_ops._ops.rms_norm.op import rms_norm


def block_attention_residuals(
    prefix: Tensor,
    history: Tensor,
    projection: Tensor,
    norm_weight: Tensor,
    *,
    norm_eps: float,
    normalize_values: bool = False,
    backend: str = "auto",
) -> Tensor:
    """Mix each token's N finished blocks and its running one, by a softmax over how each meets a learned query.

    prefix is `[T, H]`; history is `[T, N, H]`; projection is `[H]` or `[1, H]`; norm_weight is `[H]`. Scores come
    from the RMS-normalised blocks. What is mixed is the raw blocks, or with `normalize_values` the normalised ones
    (without norm_weight). Returns `[T, H]` in the promoted dtype of prefix and history.
    Saves its inputs, its result, and two fp32 values for each block of each token.
    """
    return _OPERATOR(
        backend,
        prefix=prefix,
        history=history,
        projection=projection,
        norm_weight=norm_weight,
        norm_eps=norm_eps,
        normalize_values=normalize_values,
    )


@KernelOp
def attention_residuals_forward(
    prefix: Tensor,
    history: Tensor,
    projection: Tensor,
    norm_weight: Tensor,
    norm_eps: float,
    normalize_values: bool,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and each block's rstd and score, `[N + 1, T]` with the prefix first."""
    tokens, blocks, _ = history.shape
    rstd = prefix.new_empty(blocks + 1, tokens, dtype=compute_dtype(prefix, history, projection, norm_weight))
    out = prefix.new_empty(prefix.shape, dtype=result_dtype(prefix, history))
    return out, rstd, rstd.new_empty(rstd.shape)


@KernelOp
def attention_residuals_backward(
    d_out: Tensor,
    prefix: Tensor,
    history: Tensor,
    projection: Tensor,
    norm_weight: Tensor,
    out: Tensor,
    rstd: Tensor,
    scores: Tensor,
    normalize_values: bool,
    history_trains: bool,
    query_trains: bool,
    backend: str,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    return (
        prefix.new_empty(prefix.shape),
        gradient_like(history, history_trains),
        gradient_like(projection, query_trains),
        gradient_like(norm_weight, query_trains),
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *tensors, _, ctx.normalize_values, _ = inputs
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*tensors, *output)


def _backward(ctx: Any, d_out: Tensor, *_: None) -> tuple[Tensor | None, ...]:
    prefix, history, projection, norm_weight, out, rstd, scores = ctx.saved_tensors
    return attention_residuals_backward(
        d_out, prefix, history, projection, norm_weight, out, rstd, scores,
        ctx.normalize_values, ctx.needs_input_grad[1], any(ctx.needs_input_grad[2:4]), ctx.backend,
    )  # fmt: skip


def _fused(
    backend: str,
    prefix: Tensor,
    history: Tensor,
    projection: Tensor,
    norm_weight: Tensor,
    norm_eps: float,
    normalize_values: bool,
) -> Tensor:
    # The bundled kernel takes a lone prefix itself, and has no rms_norm to turn to.
    if history.shape[1] > 0 or (normalize_values and backend == "ascendc_bundled"):
        return attention_residuals_forward(
            prefix, history, projection, norm_weight, norm_eps, normalize_values, backend
        )[0]
    if normalize_values:
        prefix = rms_norm(prefix.to(result_dtype(prefix, history)), None, norm_eps, backend=backend)
    return only_block(prefix, history, projection, norm_weight)


attention_residuals_forward.differentiate(_save, _backward)
_OPERATOR = Operator(hp_eager.block_attention_residuals, _fused)
