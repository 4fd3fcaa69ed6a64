"""Masks of one sequence by another that reach a decoder ready made: one `[B, 1 or N, S, S]` tensor, or a dict."""

from typing import Any

import torch
from torch import Tensor

from hp_modules._core.guards import are_plain
from hp_modules._layers.packing.samples import Samples, restarts

_ATTENTION_KINDS = ("full_attention", "sliding_attention", "chunked_attention")
# An additive mask hides a key with any number from here down, by the oldest convention.
_HIDING_BIAS = -1e4


def attention_masks(mask: Any) -> list[Any]:
    """The masks for attention. A dict also has entries for other kinds of layer."""
    return [mask[kind] for kind in _ATTENTION_KINDS if kind in mask] if isinstance(mask, dict) else [mask]


def is_square(mask: Any, length: int) -> bool:
    return isinstance(mask, Tensor) and are_plain(mask) and mask.dim() == 4 and mask.shape[2:] == (length, length)


def restricted(mask: Any, samples: Samples) -> Any:
    """`mask` with the samples hidden from each other. None stands for a causal mask, and other forms stay."""
    if isinstance(mask, dict):
        return {kind: restricted(each, samples) if kind in _ATTENTION_KINDS else each for kind, each in mask.items()}
    length = samples.starts.shape[1]
    if mask is None:
        mask = samples.starts.new_ones(1, 1, length, length).tril()
    if not is_square(mask, length):
        return mask
    hidden = torch.finfo(mask.dtype).min if mask.is_floating_point() else False
    return torch.where(_in_one_sample(samples.starts.to(mask.device)), mask, hidden)


def restarts_kept_apart(mask: Any, positions: Tensor) -> Tensor | None:
    """The `restarts` of `positions`, `[B, S]`, if the caller's mask already hides those samples from each other."""
    masks = attention_masks(mask)
    if not masks or not all(is_square(each, positions.shape[1]) for each in masks):
        return None
    seen = [(each > _HIDING_BIAS if each.is_floating_point() else each != 0).any(1, keepdim=True) for each in masks]
    real = seen[0][:, 0].diagonal(dim1=1, dim2=2).expand(positions.shape)  # Padding is hidden even from itself.
    starts = restarts(positions.to(real.device), real)
    across = ~_in_one_sample(starts)
    return starts & ~torch.stack([(each & across).any() for each in seen]).any()


def _in_one_sample(starts: Tensor) -> Tensor:
    """From `[B, S]` to bool `[B, 1, S, S]`."""
    numbers = starts.cumsum(1, dtype=torch.int32)[:, None, :, None]
    return numbers == numbers.mT
