"""The indexer runs its own forward, with Transformers' pooling and caching. Scoring and selection are ours."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

import hp_ops
from hp_modules._core.forwards import by_name, call_stock
from hp_modules._core.fusion import fusion_of, settings_of
from hp_modules._core.guards import can_skip_call
from hp_modules._parallel.split import SPLIT

_OPERATOR = "compressed_causal_topk"
# With this keyword a layer says that the batch has no padding, packed samples or cached tokens.
IS_PLAIN = "hp_is_plain"


@dataclass(frozen=True)
class IndexerSettings:
    scorer_type: type | None  # None if the scorer must be called


def scores_itself(indexer: Any) -> bool:
    """Whether a fused indexer selects with our operator, and does not call its scorer."""
    return can_skip_call(indexer.scorer, settings_of(indexer, IndexerSettings).scorer_type)


def forward(own: Callable[..., Any], on_stretch: Callable[..., Any], indexer: Any, *args: Any, **kwargs: Any) -> Any:
    if not scores_itself(indexer):
        return call_stock(indexer, *args, **kwargs)
    call = {**by_name(("hidden_states", "q_residual", "position_ids"), args), **kwargs}
    run = on_stretch if SPLIT in kwargs else own
    with torch.no_grad():  # Only indices come out, and they have no gradient.
        return run(_WithoutScoring(indexer, call.get("position_ids")), *args, **kwargs)


def overrides(backends: Mapping[str, str]) -> dict[str, object]:
    return {"select_compression_indices": functools.partial(_select, backends[_OPERATOR])}


class _WithoutScoring:
    """An indexer as its own forward should see it: the scorer only hands on its operands."""

    def __init__(self, indexer: Any, positions: Any) -> None:
        self._indexer, self._positions = indexer, positions

    def __getattr__(self, name: str) -> Any:
        return getattr(self._indexer, name)

    def scorer(self, query: Tensor, key: Tensor, hidden: Tensor) -> "_Scores":
        scorer = self._indexer.scorer
        weight = scorer.weights_proj(hidden).float() * (scorer.softmax_scale * scorer.weights_scaling)
        return _Scores((query, key, weight), self._indexer, self._positions)


class _Best(NamedTuple):
    indices: Tensor


class _Scores:
    """Scores that are never held. In 5.25 and before the indexer selects with no helper, by the two methods here."""

    def __init__(self, operands: tuple[Tensor, Tensor, Tensor], indexer: Any, positions: Tensor) -> None:
        self.operands, self.device = operands, operands[0].device
        self._indexer, self._positions = indexer, positions

    def masked_fill(self, is_future: Tensor, value: float) -> "_Scores":
        return self  # `topk` finds the same entries from the positions.

    def topk(self, count: int, dim: int) -> _Best:
        query, key, _ = self.operands
        if count == 0:
            return _Best(query.new_empty(*query.shape[:2], 0, dtype=torch.long))
        rate, entries = self._indexer.compress_rate, key.shape[1]
        visible = ((self._positions.int() + 1) // rate).clamp(0, entries).expand(query.shape[:2])
        indices = hp_ops.compressed_causal_topk(
            *self.operands,
            compress_ratio=rate,
            sparse_count=count,
            query_offset=entries * rate,  # The positions may be any, so they alone limit what a query sees.
            visible_key_counts=visible,
            backend=fusion_of(self._indexer).backends[_OPERATOR],
        )
        return _Best(indices.long())


def _select(backend: str, scores: _Scores, counts: Tensor, budget: int, group_size: int, **keywords: Any) -> Tensor:
    """int64 `[B,S,K]`: each query's best entries. `counts` is Transformers' running count of real tokens."""
    sequence, visible = scores.operands[0].shape[1], None
    if not keywords.get(IS_PLAIN):
        # Ascend divides int64 on its slow AI CPU.
        before, through = counts[:, -sequence - 1 : -1], counts[:, -sequence:].int()
        visible = torch.where(through > before, through // group_size, 0)
    indices: Tensor = hp_ops.compressed_causal_topk(
        *scores.operands,
        compress_ratio=group_size,
        sparse_count=budget,
        query_offset=counts.shape[1] - 1 - sequence,  # This upper bound needs no value from the device.
        visible_key_counts=visible,
        backend=backend,
    )
    return indices.long()
