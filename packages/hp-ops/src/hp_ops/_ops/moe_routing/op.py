from typing import Any

from torch import Tensor

import hp_eager
from hp_ops._core.kernel_op import KernelOp, gradient_like
from hp_ops._core.operator import Operator
from hp_ops._ops.moe_routing.slots import slots_of


def moe_token_permute(tokens: Tensor, indices: Tensor, *, backend: str = "auto") -> tuple[Tensor, Tensor]:
    """A copy of each token for each of its routes, sorted by expert and then by token.

    tokens is `[T, H]`; indices, the experts, is `[T, K]` or `[T]`. Returns the `[T * K, H]` rows, and the int32
    `sorted_indices`, whose entry `t * K + k` is the row that holds route k of token t. Saves only that.
    """
    return PERMUTE(backend, tokens=tokens, indices=indices)


def moe_token_unpermute(
    permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor | None = None, *, backend: str = "auto"
) -> Tensor:
    """The `[T * K, H]` rows back in token order; with probs, `[T, K]`, each token's weighted sum of them, `[T, H]`.

    sorted_indices is what `moe_token_permute` returned. The result has the dtype of the rows, which are saved only
    if probs needs a gradient.
    """
    return UNPERMUTE(backend, permuted_tokens=permuted_tokens, sorted_indices=sorted_indices, probs=probs)


@KernelOp
def moe_token_permute_forward(tokens: Tensor, slots: Tensor, backend: str) -> Tensor:
    return tokens.new_empty(slots.numel(), tokens.shape[1])


@KernelOp
def moe_token_permute_backward(d_rows: Tensor, slots: Tensor, backend: str) -> Tensor:
    return d_rows.new_empty(slots.shape[0], d_rows.shape[1])


@KernelOp
def moe_token_unpermute_forward(rows: Tensor, slots: Tensor, probs: Tensor | None, check: bool, backend: str) -> Tensor:
    """With `check`, a back end that can do so freely refuses slots that are no permutation."""
    return rows.new_empty(slots.shape[0], rows.shape[1])


@KernelOp
def moe_token_unpermute_backward(
    d_out: Tensor, slots: Tensor, probs: Tensor | None, rows: Tensor | None, backend: str
) -> tuple[Tensor, Tensor | None]:
    """`rows` is given when probs needs a gradient."""
    return d_out.new_empty(slots.numel(), d_out.shape[1]), gradient_like(probs, rows is not None)


def _save_permute(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])


def _backward_permute(ctx: Any, d_rows: Tensor) -> tuple[Tensor]:
    return (moe_token_permute_backward(d_rows, ctx.saved_tensors[0], ctx.backend),)


def _save_unpermute(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    rows, slots, probs, _, _ = inputs
    ctx.save_for_backward(slots, probs, rows if probs is not None and probs.requires_grad else None)


def _backward_unpermute(ctx: Any, d_out: Tensor) -> tuple[Tensor, None, Tensor | None]:
    slots, probs, rows = ctx.saved_tensors
    d_rows, d_probs = moe_token_unpermute_backward(d_out, slots, probs, rows, ctx.backend)
    return d_rows, None, d_probs


def _fused_permute(backend: str, tokens: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    slots = slots_of(indices)
    return moe_token_permute_forward(tokens, slots, backend), slots.flatten()


def _fused_unpermute(backend: str, permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor | None) -> Tensor:
    slots = sorted_indices[:, None] if probs is None else sorted_indices.reshape(probs.shape)
    return moe_token_unpermute_forward(permuted_tokens, slots, probs, True, backend)


moe_token_permute_forward.differentiate(_save_permute, _backward_permute)
moe_token_unpermute_forward.differentiate(_save_unpermute, _backward_unpermute)
PERMUTE = Operator(hp_eager.moe_token_permute, _fused_permute)
UNPERMUTE = Operator(hp_eager.moe_token_unpermute, _fused_unpermute)
