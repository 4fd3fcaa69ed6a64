"""The compressor runs its own forward, but hands on a list of entries in place of its mask."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from hp_modules._core.forwards import call_stock, runs_fused_forward
from hp_modules._core.fusion import is_in_effect, settings_of
from hp_modules._core.guards import belongs_to_fsdp, has_hooks, hooks_of
from hp_modules._core.zero3 import is_zero3_hook


@dataclass(frozen=True)
class CompressorSettings:
    builds_own_bias: bool  # It turns its indexer's list into a mask with no helper, as in 5.25 and before.


def _is_ours(module: Any) -> bool:
    return runs_fused_forward(module) and is_in_effect(module)


def only_hides_entries(compressor: Any) -> bool:
    """Whether the additive mask that the compressor returns can hold nothing but 0 and -inf."""
    return _is_ours(compressor) and all(is_zero3_hook(hook) or belongs_to_fsdp(hook) for hook in hooks_of(compressor))


def compress(compressor: Any, /, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    """Call a compressor for its `[B,1,C,D]` entries, and the int32 `[B,S,K]` list of those that each query takes."""
    indexer = getattr(compressor, "indexer", None)
    # A hook on the compressor expects the stock mask. One on the indexer may list an entry twice, which a mask ignores.
    if indexer is not None and all(_is_ours(part) and not has_hooks(part) for part in (compressor, indexer)):
        entries, chosen = compressor(*args, keep_indices=True, **kwargs)
        return entries, chosen.int()
    entries, mask = compressor(*args, **kwargs)
    numbers = torch.arange(entries.shape[2], dtype=torch.int32, device=entries.device)
    if mask is None:
        return entries, numbers.expand(*args[0].shape[:2], -1)
    return entries, torch.where(mask if mask.dtype == torch.bool else mask[:, 0] == 0, numbers, -1)


def compress_each_sample(
    compressor: Any, boundaries: Any, hidden: Tensor, latent: Tensor, positions: Tensor, /, *rest: Any, **kwargs: Any
) -> tuple[Tensor, Tensor]:
    """`compress` for packed samples, none of whose entries may pool, or be offered to, another's tokens.

    hidden is `[B,S,H]`, latent `[B,S,R]` and positions `[B or 1,S]`. From 5.26 `rest` begins with the running number of
    real tokens, `[B,S+1]`. `boundaries` count through the rows joined end to end. Such a call has no cache.
    """
    rows, length = hidden.shape[:2]
    lengths = [end - start for start, end in pairwise(boundaries)]
    parts = [tensor.flatten(0, 1)[None].split(lengths, 1) for tensor in (hidden, latent, positions.expand(rows, -1))]
    entries: list[list[Tensor]] = [[] for _ in range(rows)]
    lists, entries_before = [], [0] * rows
    for start, size, *sample in zip(boundaries[:-1], lengths, *parts, strict=True):
        row, first = divmod(start, length)
        counts = rest[0]
        if isinstance(counts, Tensor):
            counts = counts[row : row + 1, first : first + size + 1]
            counts = counts - counts[:, :1]
        own_entries, chosen = compress(compressor, *sample, counts, *rest[1:], **kwargs)
        lists.append(torch.where(chosen[0] < 0, -1, chosen[0] + entries_before[row]))
        entries[row].append(own_entries[0, 0])
        entries_before[row] += own_entries.shape[2]
    width = max(chosen.shape[1] for chosen in lists)
    chosen = torch.cat([functional.pad(chosen, (0, width - chosen.shape[1]), value=-1) for chosen in lists])
    return pad_sequence([torch.cat(row) for row in entries], batch_first=True)[:, None], chosen.view(
        rows, length, width
    )


def forward(own: Callable[..., Any], compressor: Any, *args: Any, keep_indices: bool = False, **kwargs: Any) -> Any:
    """Only `compress` asks for a list of indices. Any other caller gets the stock mask."""
    if not keep_indices:
        return call_stock(compressor, *args, **kwargs)
    if not settings_of(compressor, CompressorSettings).builds_own_bias:
        return own(compressor, *args, **kwargs)
    seen = _KeepingIndices(compressor)
    return own(seen, *args, **kwargs)[0], seen.indices


def overrides(backends: Mapping[str, str]) -> dict[str, object]:
    return {"build_selection_mask": lambda indices, length: indices}


class _KeepingIndices:
    """A compressor as its own forward should see it, for one call. It keeps the indexer's list, and hands on none."""

    def __init__(self, compressor: Any) -> None:
        self._compressor = compressor
        self.indices: Any = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._compressor, name)

    def indexer(self, *args: Any, **kwargs: Any) -> Any:
        self.indices = self._compressor.indexer(*args, **kwargs)
        return self.indices[..., :0]
