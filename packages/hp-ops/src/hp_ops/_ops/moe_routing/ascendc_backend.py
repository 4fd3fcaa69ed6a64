"""`npu_moe_token_permute` and `npu_moe_token_unpermute`, with torch_npu's autograd.

Their `sorted_indices` is ours: the inverse of the argsort, giving each route its row.
"""

from typing import Any

import torch
from torch import Tensor

import hp_eager
from hp_ops._core.chips import Chip
from hp_ops._core.vendor import absence, load_torch_npu, needed_copy, needs_gradient, npu

load = load_torch_npu

_MAX_ROUTES_A_TOKEN = 512
_MAX_ROUTES = 16_777_214


def _size_refusal(routes: Tensor) -> str | None:
    """`routes` has an entry for each: `[T, K]` or `[T]`."""
    if routes.shape[1:].numel() > _MAX_ROUTES_A_TOKEN:
        return f"its kernel takes at most {_MAX_ROUTES_A_TOKEN} routes a token, not {routes.shape[1]}"
    if routes.numel() > _MAX_ROUTES:
        return f"its kernel takes at most {_MAX_ROUTES} routes, not {routes.numel()}"
    return None


def refuse_moe_token_permute(chip: Chip, tokens: Tensor, indices: Tensor) -> str | None:
    return absence("npu_moe_token_permute") or _size_refusal(indices)


def avoid_moe_token_permute(tokens: Tensor, **_: Any) -> str | None:
    return needed_copy(tokens=tokens)


def refuse_moe_token_unpermute(
    chip: Chip, permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor | None
) -> str | None:
    # The backward is reported to give NaN for fp32 probs with bf16 rows, and rounding probs first would round twice.
    trains = needs_gradient(permuted_tokens, probs)
    if trains and probs is not None and permuted_tokens.dtype not in (probs.dtype, torch.float32):
        return f"its backward needs probs in the rows' {permuted_tokens.dtype}, not {probs.dtype}"
    return absence("npu_moe_token_unpermute") or _size_refusal(sorted_indices if probs is None else probs)


def avoid_moe_token_unpermute(permuted_tokens: Tensor, **_: Any) -> str | None:
    return needed_copy(permuted_tokens=permuted_tokens)


def moe_token_permute(tokens: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    if indices.numel() == 0:
        return hp_eager.moe_token_permute(tokens, indices)
    rows, sorted_indices = npu().npu_moe_token_permute(
        tokens.contiguous(), indices.contiguous().view(tokens.shape[0], -1)
    )
    return rows, sorted_indices


def moe_token_unpermute(permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor | None) -> Tensor:
    if probs is not None:
        probs = (probs.float() if permuted_tokens.dtype == torch.float32 else probs).contiguous()
    out: Tensor = npu().npu_moe_token_unpermute(
        permuted_tokens.contiguous(), sorted_indices.int().contiguous(), probs=probs
    )
    return out
