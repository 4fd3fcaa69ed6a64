"""The indexer's forward. Its projections, RoPE and cache are Transformers', and its scores and selection are ours."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import hp_ops
from hp_modules._core.factory import Context
from hp_modules._core.forwards import call_stock, runs_fused_forward
from hp_modules._core.function_copy import used_globals
from hp_modules._core.fusion import fusion_of, replacement
from hp_modules._core.guards import are_plain, has_hooks
from hp_modules._layers.packing.samples import SAMPLES, Samples


def replace_indexer(indexer: nn.Module, context: Context) -> nn.Module:
    helpers = used_globals(type(indexer).forward)
    (rope,) = (helper for name, helper in helpers.items() if name.startswith("apply_rotary_pos_emb"))
    return replacement(indexer, context, _forward, rope=rope, drop_padding=helpers["prepare_indexer_keys"])


def has_our_selection(indexer: nn.Module) -> bool:
    """Whether a call of the indexer returns just what our forward chose."""
    return runs_fused_forward(indexer) and not has_hooks(indexer)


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
    attention_mask: Tensor,
    cache: Any = None,
    **kwargs: Any,
) -> Any:
    """int32 `[B,S,index_topk]`: the places of each query's best tokens among the layer's keys, and then -1.

    `attention_mask` is Transformers' running count of real tokens. It is `[B,1+L]`, or has one axis for a packed row.
    """
    cache = kwargs.pop("past_key_values", None) if cache is None else cache  # Older callers use this name.
    counts, length = attention_mask, hidden.shape[1]
    samples = kwargs.get(SAMPLES) if counts.dim() == 2 else None
    if not are_plain(hidden, q_resid, counts):
        refuse_samples(samples)
        return call_stock(indexer, hidden, q_resid, position_embeddings, counts, cache=cache, **kwargs)
    settings, rotated = fusion_of(indexer).settings, indexer.qk_rope_head_dim
    with torch.no_grad():
        parts = (
            indexer.wq_b(q_resid).unflatten(2, (indexer.n_heads, -1)),
            indexer.k_norm(indexer.wk(hidden))[:, :, None],
        )
        fronts = settings["rope"](*(part[..., :rotated] for part in parts), *position_embeddings, unsqueeze_dim=2)
        query, key = (torch.cat((front, part[..., rotated:]), 3) for front, part in zip(fronts, parts, strict=True))
        key = settings["drop_padding"](key[:, :, 0], counts)
        if cache is not None:
            key = cache.update_compressed_states(key, indexer.layer_idx, counts, length)
        weight = indexer.weights_proj(hidden.to(indexer.weights_proj.weight.dtype)).float()
        weight = weight * (indexer.softmax_scale * indexer.n_heads**-0.5)
        return _select(indexer, query, key, weight, torch.atleast_2d(counts), samples)


def _select(
    indexer: Any, query: Tensor, key: Tensor, weight: Tensor, counts: Tensor, samples: Samples | None
) -> Tensor:
    """`key` is `[B,C,D]` and holds no padding, so a token's row in it is the count of real tokens before it."""
    length, budget = query.shape[1], indexer.index_topk
    counts = counts.int()  # Ascend scatters, fills and pads int64 on its slow AI CPU.
    before, through = counts[:, -length - 1 : -1], counts[:, -length:]
    # Transformers marks the start of a packed sample by a jump in the counts.
    first = torch.where(through > before + 1, through - 1, 0)
    if samples is not None:
        first = torch.where(samples.starts.to(counts.device), before, first)
    first, end = _carried_forward(first), torch.where(through > before, through, 0)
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
    places = places.add_(counts[0, 0] - 1).view(rows.shape)
    return places if places.shape[2] == budget else functional.pad(places, (0, budget - places.shape[2]), value=-1)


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
