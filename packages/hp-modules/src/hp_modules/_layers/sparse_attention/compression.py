"""The compressor runs its own forward, but hands on a list of entries in place of its mask."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from hp_modules._core.forwards import call_stock, runs_fused_forward
from hp_modules._core.fusion import is_in_effect, settings_of
from hp_modules._core.guards import has_hooks
from hp_modules._layers.sparse_attention.indexer import IS_PLAIN, scores_itself
from hp_modules._layers.sparse_attention.parts import is_ours_alone
from hp_modules._parallel.split import SPLIT


@dataclass(frozen=True)
class CompressorSettings:
    builds_own_bias: bool  # It turns its indexer's list into a mask with no helper, as in 5.25 and before.


class Chosen(NamedTuple):
    """The entries that each query takes, as `sparse_attention_with_sink` is told of them."""

    indices: Tensor | None  # int32 [B,S,K], or None for all that the ratio leaves
    compress_ratio: int = 0
    query_offset: int = 0
    full_lists: bool = False


def _is_ours(module: Any) -> bool:
    return runs_fused_forward(module) and is_in_effect(module)


def only_hides_entries(compressor: Any) -> bool:
    """Whether the additive mask that the compressor returns can hold nothing but 0 and -inf."""
    return is_ours_alone(compressor)


def choose(
    compressor: Any, cached: int | None, is_plain: bool, boundaries: Any, /, *args: Any, **kwargs: Any
) -> tuple[Tensor, Chosen]:
    """Call a compressor for its `[B,1,C,D]` entries, and say which of them each query takes.

    `cached` is the number of tokens before the first query. It is None if that is unknown, or if the compressor goes by
    positions, which may be any. A plain batch has no padding, packed samples or cached tokens.
    """
    indexer = getattr(compressor, "indexer", None)
    is_causal = only_hides_entries(compressor) and (indexer is None or (_is_ours(indexer) and not has_hooks(indexer)))
    if is_causal and is_plain and cached == 0:
        if indexer is None:
            return compressor(*args, **kwargs)[0], Chosen(None, compressor.compress_rate)
        entries, indices = _compress(compressor, *args, **kwargs, **{IS_PLAIN: True})
        return entries, Chosen(indices, compressor.compress_rate, full_lists=scores_itself(indexer))
    if boundaries is None:
        (entries, indices), ahead = _compress(compressor, *args, **kwargs), 0
    else:
        entries, indices, ahead = _compress_each_sample(compressor, boundaries, *args, **kwargs)
    if not is_causal or cached is None:
        return entries, Chosen(indices)
    return entries, Chosen(indices, compressor.compress_rate, cached + ahead)


def _compress(compressor: Any, /, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    """The entries, and the int32 `[B,S,K]` list of those that each query takes."""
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


def _compress_each_sample(
    compressor: Any, boundaries: Any, hidden: Tensor, latent: Tensor, positions: Tensor, /, *rest: Any, **kwargs: Any
) -> tuple[Tensor, Tensor, int]:
    """`_compress` for packed samples, none of whose entries may pool, or be offered to, another's tokens.

    hidden is `[B,S,H]`, latent `[B,S,R]` and positions `[B or 1,S]`. From 5.26 `rest` begins with the running number of
    real tokens, `[B,S+1]`. `boundaries` count through the rows joined end to end. Such a call has no cache.
    A sample's incomplete group takes an entry too. The third result is by how many tokens that puts entries ahead.
    """
    rows, length = hidden.shape[:2]
    lengths = [end - start for start, end in pairwise(boundaries)]
    parts = [tensor.flatten(0, 1)[None].split(lengths, 1) for tensor in (hidden, latent, positions.expand(rows, -1))]
    entries: list[list[Tensor]] = [[] for _ in range(rows)]
    lists, entries_before, ahead = [], [0] * rows, 0
    for start, size, *sample in zip(boundaries[:-1], lengths, *parts, strict=True):
        row, first = divmod(start, length)
        counts = rest[0]
        if isinstance(counts, Tensor):
            counts = counts[row : row + 1, first : first + size + 1]
            counts = counts - counts[:, :1]
        own_entries, chosen = _compress(compressor, *sample, counts, *rest[1:], **kwargs)
        lists.append(torch.where(chosen[0] < 0, -1, chosen[0] + entries_before[row]))
        entries[row].append(own_entries[0, 0])
        ahead = max(ahead, entries_before[row] * compressor.compress_rate - first)
        entries_before[row] += own_entries.shape[2]
    width = max(chosen.shape[1] for chosen in lists)
    chosen = torch.cat([functional.pad(chosen, (0, width - chosen.shape[1]), value=-1) for chosen in lists])
    joined = pad_sequence([torch.cat(row) for row in entries], batch_first=True)[:, None]
    return joined, chosen.view(rows, length, width), ahead


def forward(
    own: Callable[..., Any], on_stretch: Callable[..., Any], compressor: Any, *args: Any, keep_indices: bool = False,
    **kwargs: Any,
) -> Any:  # fmt: skip
    """Only `_compress` and a split layer ask for a list of indices. Any other caller gets the stock mask."""
    if SPLIT in kwargs:
        return on_stretch(compressor, *args, **kwargs)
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
