"""The indexer's forward. Its projections, RoPE and cache are Transformers', and its scores and selection are ours.

The stock forward scores inline, with no function that ours could stand for, so this one restates it.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import hp_ops
from hp_modules._core.factory import Context
from hp_modules._core.forwards import call_stock, runs_fused_forward
from hp_modules._core.function_copy import used_globals
from hp_modules._core.fusion import fusion_of, is_in_effect, replacement, settings_of
from hp_modules._core.guards import are_plain, has_hooks
from hp_modules._layers.attention.mask_description import MaskDescription
from hp_modules._layers.indexed_attention.versions import require_tested_indexer
from hp_modules._layers.packing.samples import SAMPLES, Samples, has_boundaries
from hp_modules._parallel.counts import SplitCounts
from hp_modules._parallel.splittable import cannot_split
from hp_ops.parallel import all_gather

# With this keyword a fused decoder says that there is no padding or cached token, and that every selection is ours.
UNPADDED = "hp_unpadded"


@dataclass(frozen=True)
class IndexerSettings:
    rope: Callable[..., Any]
    drop_padding: Any  # Transformers' helper, which comes with the counts


class CausalKeys:
    """What a layer of 5.25 or before takes for its causal mask, when its decoder has only described that."""

    def __init__(self, description: MaskDescription, samples: Samples | None) -> None:
        self.description, self.samples = description, samples

    @property
    def is_plain(self) -> bool:
        return self.samples is None and self.description.tokens is None

    def __getitem__(self, index: object) -> "CausalKeys":
        return self  # The layer drops the mask's axis of heads for its indexer.


def replace_indexer(indexer: nn.Module, context: Context) -> nn.Module:
    require_tested_indexer(indexer)
    helpers = used_globals(type(indexer).forward)
    (rope,) = (helper for name, helper in helpers.items() if name.startswith("apply_rotary_pos_emb"))
    settings = IndexerSettings(rope, helpers.get("prepare_indexer_keys"))
    forward: Callable[..., Any] = _forward_with_mask if settings.drop_padding is None else _forward
    return replacement(indexer, context, forward, settings=settings)


def has_our_selection(indexer: nn.Module) -> bool:
    """Whether a call of the indexer returns just what our forward chose."""
    return runs_fused_forward(indexer) and is_in_effect(indexer) and not has_hooks(indexer)


def is_plain_batch(keywords: Mapping[str, Any]) -> bool:
    """Whether each row of a layer's call is one whole sample, with no padding or cached token."""
    return bool(keywords.get(UNPADDED)) and keywords.get(SAMPLES) is None and not has_boundaries(keywords)


def refuse_samples(samples: Samples | None) -> None:
    """For a call of the stock indexer, which would let packed samples choose each other's tokens."""
    message = "the packed samples of this batch cannot be kept apart: an indexer runs its stock forward"
    if samples is not None and samples.boundaries is not None:
        raise ValueError(message)
    if samples is not None:
        torch._assert_async(~samples.starts.any(), message)


def _forward(
    indexer: Any,
    hidden: Tensor,
    q_resid: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: Tensor | SplitCounts,
    cache: Any = None,
    **kwargs: Any,
) -> Any:
    """int32 `[B,S,index_topk]`: the places of each query's best tokens among the layer's keys, and then -1.

    `attention_mask` is Transformers' running count of real tokens. It is `[B,1+L]`, or has one axis for a packed row.
    """
    if isinstance(attention_mask, SplitCounts):
        return _full_width(indexer, _select_on_stretch(indexer, hidden, q_resid, position_embeddings, attention_mask))
    cache = kwargs.pop("past_key_values", None) if cache is None else cache  # Older callers use this name.
    counts, length = attention_mask, hidden.shape[1]
    samples = kwargs.get(SAMPLES) if counts.dim() == 2 else None
    if not are_plain(hidden, q_resid, counts):
        refuse_samples(samples)
        return call_stock(indexer, hidden, q_resid, position_embeddings, counts, cache=cache, **kwargs)
    with torch.no_grad():
        query, key = _query_and_key(indexer, hidden, q_resid, position_embeddings)
        key = settings_of(indexer, IndexerSettings).drop_padding(key, counts)
        if cache is not None:
            key = cache.update_compressed_states(key, indexer.layer_idx, counts, length)
        if is_plain_batch(kwargs):
            places = _select_causally(indexer, query, key, _weights(indexer, hidden))
        else:
            places = _select(indexer, query, key, _weights(indexer, hidden), torch.atleast_2d(counts), samples)
    return _full_width(indexer, places)


def _full_width(indexer: Any, places: Tensor) -> Tensor:
    missing = indexer.index_topk - places.shape[2]
    return functional.pad(places, (0, missing), value=-1) if missing else places


def _select_on_stretch(indexer: Any, hidden: Tensor, q_resid: Tensor, tables: Any, told: SplitCounts) -> Tensor:
    """This rank's queries choose among the tokens of all ranks up to itself, whose keys are gathered."""
    if not are_plain(hidden, q_resid):
        raise cannot_split(indexer, "its inputs are not ordinary tensors")
    split, samples = told.split, told.split.samples
    with torch.no_grad():
        query, key = _query_and_key(indexer, hidden, q_resid, tables)
        key, weight = all_gather(key, 1, split.group)[:, : split.stop], _weights(indexer, hidden)
        if told.is_plain:
            return _select_causally(indexer, query, key, weight)
        key = _without_padding(key, told.counts)
        samples = None if samples is None else Samples(samples.starts[:, : split.stop])
        return _select(indexer, query, key, weight, told.counts, samples)


def _forward_with_mask(indexer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The forward for 5.25 and before. Only a fused layer passes `CausalKeys`, and its cache holds no tokens yet.

    Stock fills a short list with keys that the mask hides. This fills it with -1.
    """
    if len(args) < 4 or not isinstance(args[3], CausalKeys):
        return call_stock(indexer, *args, **kwargs)
    hidden, q_resid, tables, keys, *rest = args
    if not are_plain(hidden, q_resid):
        visible = keys.description.dense(hidden[:, None])[:, 0]
        indices = call_stock(indexer, hidden, q_resid, tables, visible, *rest, **kwargs)
        return indices.masked_fill(~visible.gather(2, indices.long()), -1)
    (rows, length), real = hidden.shape[:2], keys.description.tokens
    cache = kwargs.get("cache", kwargs.get("past_key_values"))
    with torch.no_grad():
        query, key = _query_and_key(indexer, hidden, q_resid, tables)
        if cache is not None:
            key = cache.update_indexer(key, indexer.layer_idx)
        if keys.is_plain:
            return _select_causally(indexer, query, key, _weights(indexer, hidden))
        if real is None:
            counts = torch.arange(length + 1, dtype=torch.int32, device=key.device).expand(rows, -1)
        else:
            counts = functional.pad(real[:, 0, 0].to(key.device).cumsum(1, dtype=torch.int32), (1, 0))
            key = _without_padding(key, counts)
        return _select(indexer, query, key, _weights(indexer, hidden), counts, keys.samples, padding_attends=True)


def _without_padding(key: Tensor, counts: Tensor) -> Tensor:
    """Moves the real tokens of `[B,L,D]` to the front. `counts` is their running count, `[B,1+L]`."""
    length = key.shape[1]
    places = (_entries_up_to(counts, length)[:, 1:-1] - 1).clamp_max(length - 1)
    return key.gather(1, places.long()[..., None].expand_as(key))


def _query_and_key(indexer: Any, hidden: Tensor, q_resid: Tensor, tables: Any) -> tuple[Tensor, Tensor]:
    """`[B,S,H,D]` and `[B,S,D]`, rotated."""
    rope, rotated = settings_of(indexer, IndexerSettings).rope, indexer.qk_rope_head_dim
    parts = (indexer.wq_b(q_resid).unflatten(2, (indexer.n_heads, -1)), indexer.k_norm(indexer.wk(hidden))[:, :, None])
    fronts = rope(*(part[..., :rotated] for part in parts), *tables, unsqueeze_dim=2)
    query, key = (torch.cat((front, part[..., rotated:]), 3) for front, part in zip(fronts, parts, strict=True))
    # Stock scales before its ReLU, so the scale's sign belongs here and only its size in the weights.
    return -query if indexer.softmax_scale < 0 else query, key[:, :, 0]


def _weights(indexer: Any, hidden: Tensor) -> Tensor:
    weights: Tensor = indexer.weights_proj(hidden.to(indexer.weights_proj.weight.dtype)).float()
    scale: float = abs(indexer.softmax_scale) * indexer.n_heads**-0.5
    return weights * scale


def _select_causally(indexer: Any, query: Tensor, key: Tensor, weight: Tensor) -> Tensor:
    """The selection in a plain batch, where a token's row in `key` is its place, and the queries are the last."""
    batch, length, first = len(key), key.shape[1], key.shape[1] - query.shape[1]
    if length <= indexer.index_topk:  # Every visible key is chosen, so no score is needed.
        places = torch.arange(length, dtype=torch.int32, device=key.device)
        return torch.where(places <= places[first:, None], places, -1).repeat(batch, 1, 1)
    backend = fusion_of(indexer).backends["compressed_causal_topk"]
    return hp_ops.compressed_causal_topk(
        query, key, weight, compress_ratio=1, sparse_count=indexer.index_topk, query_offset=first, backend=backend
    )


def _select(
    indexer: Any, query: Tensor, key: Tensor, weight: Tensor, counts: Tensor, samples: Samples | None,
    padding_attends: bool = False,
) -> Tensor:  # fmt: skip
    """`key` is `[B,C,D]` and holds no padding, so a token's row in it is the count of real tokens before it.

    `samples` may begin before the first query, and ends with the last.
    """
    length, budget = query.shape[1], indexer.index_topk
    counts = counts.int()  # Ascend scatters, fills and pads int64 on its slow AI CPU.
    span = length if samples is None else samples.starts.shape[1]
    before, through = counts[:, -span - 1 : -1], counts[:, -span:]
    # Transformers marks the start of a packed sample by a jump in the counts.
    first = torch.where(through > before + 1, through - 1, 0)
    if samples is not None:
        first = torch.where(samples.starts.to(counts.device), before, first)
    first = _carried_forward(first)[:, -length:]
    end = (through if padding_attends else torch.where(through > before, through, 0))[:, -length:]
    if key.shape[1] <= budget:  # Every visible key is chosen, so no score is needed.
        rows = first[..., None] + torch.arange(key.shape[1], dtype=torch.int32, device=key.device)
        rows = rows.masked_fill_(rows >= end[..., None], -1)
    else:
        rows = hp_ops.compressed_causal_topk(
            query, key, weight, compress_ratio=1, sparse_count=budget, minimum_key_indices=first,
            query_offset=counts.shape[1] - 1 - length,  # This upper bound needs no value from the device.
            visible_key_counts=end, backend=fusion_of(indexer).backends["compressed_causal_topk"],
        )  # fmt: skip
    # The layer's keys do hold padding. The counts begin with one negative entry for each unused place of a cache.
    places = _entries_up_to(counts, key.shape[1]).gather(1, rows.flatten(1).long() + 1)
    return places.add_(counts[0, 0] - 1).view(rows.shape)


# These two stand for `cummax` and `searchsorted`, which Ascend runs on its slow AI CPU.


def _carried_forward(marks: Tensor) -> Tensor:
    """`[B,S]`: each zero becomes the last positive value before it in its row."""
    is_marked = marks > 0
    numbers = is_marked.cumsum(1, dtype=torch.int32).long()
    return marks.new_zeros(len(marks), marks.shape[1] + 1).scatter_(1, numbers * is_marked, marks).gather(1, numbers)


def _entries_up_to(counts: Tensor, keys: int) -> Tensor:
    """int32 `[B,keys+2]`: column `1 + r` is the number of entries of `counts`, `[B,1+L]`, that are at most r."""
    ones = torch.ones_like(counts, dtype=torch.int32)
    histogram = ones.new_zeros(len(counts), keys + 2).scatter_add_(1, counts.long().clamp(-1, keys) + 1, ones)
    return histogram.cumsum(1, dtype=torch.int32)
