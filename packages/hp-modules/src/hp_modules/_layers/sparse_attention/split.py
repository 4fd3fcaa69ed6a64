"""DeepSeek-V4's attention on one rank's stretch. Windows and groups reach into a halo, and entries are gathered."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import hp_ops
from hp_modules._layers.sparse_attention import compression, indexer
from hp_modules._layers.sparse_attention.compression import Chosen
from hp_modules._layers.sparse_attention.parts import is_ours_alone
from hp_modules._layers.sparse_attention.window import Window, build_window
from hp_modules._parallel.counts import Groups, SplitCounts
from hp_modules._parallel.split import SPLIT, Split
from hp_ops.parallel import all_gather, halo

_Pool = Callable[..., tuple[Tensor, Tensor, Any, Any]]


def why_not_compress(layer: Any) -> str | None:
    """What keeps the layer's compressor or indexer from running on a stretch."""
    parts = {"compressor": layer.compressor, "indexer": getattr(layer.compressor, "indexer", None)}
    parts = {name: part for name, part in parts.items() if part is not None}
    for name, part in parts.items():
        if not is_ours_alone(part):
            return f"its {name} has a hook or a wrapper, or is no longer fused"
    rates = {part.compress_rate for part in parts.values()}
    if len(rates) > 1 or not rates <= {*layer.config.compress_rates.values()}:
        return "its rate of compression is not the config's"
    if "indexer" in parts and not indexer.scores_itself(parts["indexer"]):
        return "its indexer's scorer has a hook, or is not a version that we have tested"
    return None


class EarlierKeys:
    """Takes the place of a layer's cache. It holds those tokens of the earlier ranks that a window reaches."""

    def __init__(self, split: Split, window_size: int) -> None:
        self._split, self._size = split, window_size
        self._reach = min(window_size - 1, split.total - split.stretch)  # Every rank must ask for the same halo.
        self._held = min(self._reach, split.start)

    def update(self, keys: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """From `[B,1,S,D]` to the keys and values of `window()`."""
        before = halo(keys, 2, self._reach, self._split.group)
        joined = torch.cat((before[:, :, self._reach - self._held :], keys), 2)
        return joined, joined

    def window(self) -> Window:
        split, samples = self._split, self._split.samples

        def same_sample(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            if samples is None:
                return query >= key
            numbers = samples.numbers()
            return numbers[row, query] == numbers[row, key]

        return build_window(
            batch_size=split.rows,
            q_length=split.stretch,
            kv_length=self._held + split.stretch,
            q_offset=split.start,
            kv_offset=split.start - self._held,
            mask_function=same_sample,
            attention_mask=None if samples is not None and samples.isolates_padding else split.real,
            local_size=self._size,
            device=split.device,
            allow_is_causal_skip=split.real is None and samples is None,
        )


class _GroupedCounts:
    """What a compressor takes for its running counts, and hands on to the helpers that we stand for."""

    def __init__(self, counts: SplitCounts, rate: int) -> None:
        self._counts, self.split, self.groups = counts.counts, counts.split, counts.groups[rate]

    def __getitem__(self, index: Any) -> Tensor:
        return self._counts[index]  # A compressor with no indexer makes a mask of them, which is not used.


def choose(
    compressor: Any, hidden: Tensor, latent: Tensor, positions: Tensor, counts: SplitCounts
) -> tuple[Tensor, Chosen]:
    """Call a compressor for the `[B,1,C,D]` entries up to this rank's last token, and say which each query takes."""
    split, rate = counts.split, compressor.compress_rate
    groups = counts.groups[rate]
    own, chosen = compressor(hidden, latent, positions, _GroupedCounts(counts, rate), **{SPLIT: split})
    entries = _all_entries(own[:, 0], groups, split)[:, None]
    if compressor.indexer is not None:
        return entries, Chosen(chosen, rate, split.start, full_lists=counts.is_plain())
    if groups.first is None or groups.end is None:
        return entries, Chosen(None, rate, split.start)
    numbers = torch.arange(entries.shape[2], dtype=torch.int32, device=entries.device)
    is_seen = (numbers >= groups.first[..., None]) & (numbers < groups.end[..., None])
    return entries, Chosen(torch.where(is_seen, numbers, -1), rate, split.start)


@dataclass(frozen=True)
class SplitOverrides:
    """The globals of a compressor's or an indexer's forward that make it yield this rank's share of the entries."""

    pool: Any  # Transformers' `compress_kv`. Releases that lack it are never split.

    def __call__(self, backends: Mapping[str, str]) -> dict[str, object]:
        return compression.overrides(backends) | {
            "compress_kv": functools.partial(_pool, self.pool),
            "select_compression_indices": functools.partial(_select, backends["compressed_causal_topk"]),
        }


def _pool(
    pool: _Pool, kv: Tensor, gate: Tensor, bias: Tensor, counts: _GroupedCounts, *, overlap_groups: int, **_: Any
) -> tuple[Tensor, Tensor, None, None]:
    """From the `[B,S,D]` projections to this rank's `[B,E,D]` entries and their `[B,E]` positions.

    Transformers pools each group as a row of its own, as it would in a step of decoding that completes the group.
    """
    split, groups = counts.split, counts.groups
    states = torch.cat((kv, gate), 2)
    states = torch.cat((halo(states, 1, groups.halo, split.group), states), 1).flatten(0, 1)

    def step(tokens: Tensor, tail: Tensor | None) -> tuple[Tensor, Tensor, Any, Any]:
        picked = states.index_select(0, tokens.flatten()).unflatten(0, tokens.shape)
        return pool(*picked.chunk(2, 2), bias, groups.counts, tail=tail, overlap_groups=overlap_groups)

    # The step before leaves its group in the tail. A sample's first entry, at position 0, gives that no weight.
    tail = step(groups.tokens[:, 0], None)[2] if overlap_groups else None
    entries, positions = step(groups.tokens[:, 1], tail)[:2]
    return entries.view(split.rows, -1, entries.shape[2]), positions.view(split.rows, -1), None, None


def _all_entries(own: Tensor, groups: Groups, split: Split) -> Tensor:
    """From each rank's `[B,E,D]` to `[B,C,D]`, without the spare ones between the ranks' shares."""
    shares = all_gather(own, 1, split.group).flatten(0, 1)
    return shares.index_select(0, groups.order.flatten()).view(*groups.order.shape, -1)


def _select(backend: str, scores: Any, counts: _GroupedCounts, budget: int, group_size: int, **_: Any) -> Tensor:
    """int32 `[B,S,K]`: each query's best entries, among all the ranks'."""
    split, groups = counts.split, counts.groups
    query, own_keys, weight = scores.operands
    indices: Tensor = hp_ops.compressed_causal_topk(
        query, _all_entries(own_keys, groups, split), weight, compress_ratio=group_size, sparse_count=budget,
        query_offset=split.start, minimum_key_indices=groups.first, visible_key_counts=groups.end, backend=backend,
    )  # fmt: skip
    return indices
