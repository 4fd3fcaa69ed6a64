"""The indexer's forward. It makes its own query and keys, and the scores and the selection are ours."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from hp_modules._core.factory import Context
from hp_modules._core.forwards import by_name, call_stock, runs_fused_forward
from hp_modules._core.function_copy import names_in
from hp_modules._core.fusion import fusion_of, is_in_effect, replacement, settings_of
from hp_modules._core.guards import are_plain, has_hooks
from hp_modules._layers.attention.mask_description import MaskDescription
from hp_modules._layers.indexed_attention import selection
from hp_modules._layers.indexed_attention.operands import Operands, operands_of
from hp_modules._layers.indexed_attention.selection import Rule, Scorer
from hp_modules._layers.indexed_attention.versions import require_tested_indexer
from hp_modules._layers.packing.samples import SAMPLES, Samples, has_boundaries
from hp_modules._parallel.counts import SplitCounts
from hp_modules._parallel.splittable import cannot_split
from hp_modules._recognition.attention import MASK, positional_names
from hp_modules._recognition.source import undecorated
from hp_ops.parallel import all_gather

SELECTIONS = "hp_selections"


class Selections(NamedTuple):
    """A fused decoder passes this as `SELECTIONS` if no token is cached and all selections are ours, so causal."""

    is_unpadded: bool
    covered: int  # the length up to which no indexer leaves out a token of a sample
    are_single: bool  # the indexers pick single tokens, so that padding comes only at the end of a list


@dataclass(frozen=True)
class IndexerSettings:
    operands: Operands
    arguments: tuple[str, ...]  # the names of the forward's positional arguments
    reads: frozenset[str]  # the attributes and globals that it names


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
    stock = type(indexer).forward
    settings = IndexerSettings(operands_of(stock), positional_names(indexer), names_in(undecorated(stock).__code__))
    takes_counts = not settings.reads.isdisjoint(("select_indexer_tokens", "select_compression_indices"))
    forward: Callable[..., Any] = _forward if takes_counts else _forward_with_mask
    return replacement(indexer, context, forward, settings=settings)


def rule_of(indexer: Any) -> Rule:
    reads = settings_of(indexer, IndexerSettings).reads
    if "token_budget" in reads:
        return Rule(indexer.token_budget, indexer.compress_ratio, True)
    if "index_kpool" in reads:
        return Rule(indexer.index_topk, indexer.index_kpool, bool(indexer.index_kpool_always_select_tail))
    return Rule(indexer.index_topk)


def has_our_selection(indexer: nn.Module) -> bool:
    """Whether a call of the indexer returns just what our forward chose."""
    return runs_fused_forward(indexer) and is_in_effect(indexer) and not has_hooks(indexer)


def is_plain_batch(keywords: Mapping[str, Any]) -> bool:
    """Whether each row of a layer's call is one whole sample, with no padding or cached token."""
    told = keywords.get(SELECTIONS)
    return told is not None and told.is_unpadded and keywords.get(SAMPLES) is None and not has_boundaries(keywords)


def refuse_samples(samples: Samples | None) -> None:
    """For a call of the stock indexer, which would let packed samples choose each other's tokens."""
    message = "the packed samples of this batch cannot be kept apart: an indexer runs its stock forward"
    if samples is not None and samples.boundaries is not None:
        raise ValueError(message)
    if samples is not None:
        torch._assert_async(~samples.starts.any(), message)


def _forward(indexer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """int32 `[B,S,K]`: the places of each query's tokens among the layer's keys, and -1 in the unused entries.

    `attention_mask` is Transformers' running count of real tokens. It is `[B,1+L]`, or has one axis for a packed row.
    """
    call, rule = {**by_name(settings_of(indexer, IndexerSettings).arguments, args), **kwargs}, rule_of(indexer)
    if call.get("cache") is None:
        call["cache"] = call.pop("past_key_values", None)  # Older callers use this name.
    counts = call[MASK]
    if isinstance(counts, SplitCounts):
        return selection.padded_to(_select_on_stretch(indexer, call, counts), rule.budget)
    samples = call.get(SAMPLES) if counts.dim() == 2 else None
    if not _are_plain(call):
        refuse_samples(samples)
        return call_stock(indexer, *args, **kwargs)
    pooled = selection.counts_to_pool(counts, samples, rule.group)
    scorer = _scorer(indexer, {**call, MASK: pooled})
    if is_plain_batch(call):
        places = selection.select_causally(scorer, rule, 0)
    else:
        places = selection.select(scorer, rule, torch.atleast_2d(counts), None if pooled is counts else pooled, samples)
    return selection.padded_to(places, rule.budget)


def _select_on_stretch(indexer: Any, call: Mapping[str, Any], told: SplitCounts) -> Tensor:
    """This rank's queries choose among the tokens of all ranks up to itself, whose keys are gathered."""
    if not _are_plain(call):
        raise cannot_split(indexer, "its inputs are not ordinary tensors")
    split, samples, rule = told.split, told.split.samples, rule_of(indexer)
    rows, length = call["hidden_states"].shape[:2]
    # The padding stays among the keys until they are gathered.
    scorer = _scorer(indexer, {**call, MASK: torch.arange(length + 1, device=split.device).expand(rows, -1)})
    key = all_gather(scorer.key, 1, split.group)[:, : split.stop]
    if told.is_plain():
        return selection.select_causally(scorer._replace(key=key), rule, split.stop - length)
    scorer = scorer._replace(key=selection.without_padding(key, told.counts))
    samples = None if samples is None else Samples(samples.starts[:, : split.stop])
    return selection.select(scorer, rule, told.counts, None, samples)


def _forward_with_mask(indexer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The forward for 5.25 and before. Only a fused layer passes `CausalKeys`, and its cache holds no tokens yet.

    Stock fills a short list with keys that the mask hides. This fills it with -1.
    """
    call = {**by_name(settings_of(indexer, IndexerSettings).arguments, args), **kwargs}
    keys = call.get(MASK)
    if not isinstance(keys, CausalKeys):
        return call_stock(indexer, *args, **kwargs)
    hidden, real, rule = call["hidden_states"], keys.description.tokens, rule_of(indexer)
    if not _are_plain(call):
        visible = keys.description.dense(hidden[:, None])[:, 0]
        indices = call_stock(indexer, **{**call, MASK: visible})
        return indices.masked_fill(~visible.gather(2, indices.long()), -1)
    rows, length = hidden.shape[:2]
    scorer = _scorer(indexer, call)
    if keys.is_plain:
        return selection.select_causally(scorer, rule, 0)
    if real is None:
        counts = torch.arange(length + 1, dtype=torch.int32, device=scorer.key.device).expand(rows, -1)
    else:
        counts = functional.pad(real[:, 0, 0].to(scorer.key.device).cumsum(1, dtype=torch.int32), (1, 0))
        scorer = scorer._replace(key=selection.without_padding(scorer.key, counts))
    return selection.select(scorer, rule, counts, None, keys.samples, padding_attends=True)


def _are_plain(call: Mapping[str, Any]) -> bool:
    return are_plain(*[value for value in call.values() if isinstance(value, Tensor)])


def _scorer(indexer: Any, call: Mapping[str, Any]) -> Scorer:
    settings, backend = settings_of(indexer, IndexerSettings), fusion_of(indexer).backends["compressed_causal_topk"]
    # The selection has no gradient, but a hook on a part of the indexer may give it a loss of its own.
    needs_graph = settings.operands.records_graph and any(has_hooks(part) for part in indexer.modules())
    with torch.set_grad_enabled(needs_graph and torch.is_grad_enabled()):
        query, key = (each.detach() for each in settings.operands.compute(indexer, **call))
        if "weights_proj" not in settings.reads:
            return Scorer(query, key, None, backend)
        weight = indexer.weights_proj(call["hidden_states"].to(indexer.weights_proj.weight.dtype)).detach().float()
    scale = indexer.softmax_scale
    if scale < 0 and not settings.operands.scales_after_relu:  # Only the scale's size can move past the ReLU.
        query, scale = -query, -scale
    return Scorer(query, key, weight * (scale * indexer.n_heads**-0.5), backend)
