"""Dense attention that sees only the listed keys. It saves a mask, or the lists where those are smaller."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import hp_ops
from hp_modules._budget.attention import KeptAttention, keepable
from hp_modules._core import saved_tensors


def mask_of(indices: Tensor, keys: int) -> Tensor:
    """bool `[B,1,S,keys]`, from `[B,S,K]` places. Those outside the keys count for nothing."""
    # Ascend scatters booleans on its slow AI CPU.
    listed = torch.zeros(*indices.shape[:2], keys + 2, dtype=torch.int8, device=indices.device)
    return listed.scatter_(2, indices.clamp(-1, keys).add_(1).long(), 1)[:, None, :, 1:-1].bool()


def attend(
    layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, indices: Tensor, sinks: Tensor | None, **options: Any
) -> Tensor:
    """Takes `[B,N,S,D]` and the options of `hp_ops.attention`, and returns `[B,S,N,V]`."""
    operands = (query, key, value, indices, sinks)
    saves_mask = (
        key.shape[2] <= indices.shape[2] * indices.itemsize
        or not torch.is_grad_enabled()
        or torch.compiler.is_compiling()
        or saved_tensors.is_checkpointed(layer)
        or not saved_tensors.can_add_hooks()
    )
    if saves_mask:
        return _attend(*operands, **options)
    # The backward builds the mask again. The kernel's results are kept for it, so the kernel runs only once.
    again = functools.partial(_attend_once, KeptAttention(), options)
    out: Tensor = checkpoint(again, *operands, use_reentrant=False, preserve_rng_state=False)
    return out


def _attend_once(kept: KeptAttention, options: dict[str, Any], *operands: Any) -> Tensor:
    with kept.serving(is_first=saved_tensors.backward_id() == -1):
        return _attend(*operands, **options)


def _attend(query: Tensor, key: Tensor, value: Tensor, indices: Tensor, sinks: Tensor | None, **options: Any) -> Tensor:
    mask = mask_of(indices, key.shape[2])
    return keepable(hp_ops.attention)(query, key, value, sinks=sinks, mask=mask, **options).transpose(1, 2)
