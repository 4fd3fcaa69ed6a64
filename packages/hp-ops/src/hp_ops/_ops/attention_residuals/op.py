from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import hp_eager
from hp_eager.precision import compute_dtype, without_autocast
from hp_ops._core.backends import OWN_BACKENDS
from hp_ops._core.first_order import first_order_only
from hp_ops._core.kernel_op import KernelOp, gradient_like
from hp_ops._core.operator import BackendChoice, Operator
from hp_ops._ops.attention_residuals.common import only_block, result_dtype
from hp_ops._ops.rms_norm.op import rms_norm


def block_attention_residuals(
    prefix: Tensor,
    history: Tensor | Sequence[Tensor],
    projection: Tensor,
    norm_weight: Tensor,
    *,
    norm_eps: float,
    normalize_values: bool = False,
    backend: str = "auto",
) -> Tensor:
    """Mix each token's N finished blocks and its running one, by a softmax over how each meets a learned query.

    prefix is `[T, H]`; history is `[T, N, H]`, or a sequence of N blocks `[T, H]`; projection is `[H]` or `[1, H]`;
    norm_weight is `[H]`. Scores come from the RMS-normalised blocks. What is mixed is the raw blocks, or with
    `normalize_values` the normalised ones (without norm_weight). Returns `[T, H]` in the promoted dtype of the blocks.
    Saves its inputs, its result, and two fp32 values for each block of each token. A sequence's blocks are saved
    themselves, so all the layers that read one share it.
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


class _StackingOperator(Operator[Tensor]):
    """Back ends take the history as one tensor. So each pass stacks a sequence, and frees that copy again."""

    def __call__(self, backend: str, **arguments: Any) -> Tensor:
        blocks = arguments["history"]
        if isinstance(blocks, Tensor):
            return super().__call__(backend, **arguments)
        self.check(**arguments)
        stacked = {**arguments, "history": _stack(arguments["prefix"], blocks)}
        chosen = self.resolve(backend, stacked)
        if not blocks or chosen == "eager":
            return self.run(chosen, stacked)
        if chosen in OWN_BACKENDS:
            self.record(chosen)
            detached = [block.detach() for block in blocks]
            mixed: Tensor = _SaveBlocks.apply(*stacked.values(), chosen, *detached)  # type: ignore[no-untyped-call]
            return mixed
        del stacked
        # The function holds no block itself, so an offloading hook can free them all.
        others = {name: value for name, value in arguments.items() if name not in ("prefix", "history")}

        def run(prefix: Tensor, *blocks: Tensor) -> Tensor:
            return self.run(chosen, {"prefix": prefix, "history": _stack(prefix, blocks), **others})

        # A vendor's kernel or a plug-in saves the stack that it gets, so it runs again in backward instead.
        again: Tensor = checkpoint(run, arguments["prefix"], *blocks, use_reentrant=False, preserve_rng_state=False)
        return again

    def choose(self, backend: str, arguments: dict[str, Any], *, may_run: bool = True) -> BackendChoice:
        if not isinstance(arguments["history"], Tensor):  # `explain_backend` passes the caller's sequence.
            arguments = {**arguments, "history": _stack(arguments["prefix"], arguments["history"])}
        return super().choose(backend, arguments, may_run=may_run)


def _stack(prefix: Tensor, blocks: Sequence[Tensor]) -> Tensor:
    """`[T, N, H]`, in the blocks' promoted dtype."""
    if not blocks:
        return prefix.new_empty(prefix.shape[0], 0, prefix.shape[1])
    with without_autocast(prefix):
        return torch.stack(list(blocks), 1)


class _SaveBlocks(torch.autograd.Function):
    """The custom ops on a stack of `blocks`, which are saved in its place. Their gradients pass through the stack."""

    @staticmethod
    def forward(
        ctx: Any, prefix: Tensor, history: Tensor, projection: Tensor, norm_weight: Tensor, norm_eps: float,
        normalize_values: bool, backend: str, *blocks: Tensor,
    ) -> Tensor:  # fmt: skip
        ctx.normalize_values, ctx.backend = normalize_values, backend
        out, rstd, scores = attention_residuals_forward(
            prefix, history, projection, norm_weight, norm_eps, normalize_values, backend
        )
        ctx.save_for_backward(prefix, projection, norm_weight, out, rstd, scores, *blocks)
        return out

    @staticmethod
    @first_order_only
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        prefix, projection, norm_weight, out, rstd, scores, *blocks = ctx.saved_tensors
        gradients = _gradients(ctx, d_out, prefix, _stack(prefix, blocks), projection, norm_weight, out, rstd, scores)
        return *gradients, *[None] * (3 + len(blocks))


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
    return _gradients(ctx, d_out, *ctx.saved_tensors)


def _gradients(ctx: Any, d_out: Tensor, *saved: Tensor) -> tuple[Tensor | None, ...]:
    prefix, history, projection, norm_weight, out, rstd, scores = saved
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
_OPERATOR = _StackingOperator(hp_eager.block_attention_residuals, _fused)
