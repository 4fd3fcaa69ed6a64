"""From an indexer's query and keys to the places of the tokens that attention reads.

A key stands for one token, or for a group of consecutive ones. Padding has no key, so the keys go by Transformers'
running count of real tokens, `[B,1+L]`. A token's rank is the count before it, and its place is its index in the row.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import hp_ops
from hp_modules._layers.indexed_attention import unweighted
from hp_modules._layers.packing.samples import Samples


@dataclass(frozen=True)
class Rule:
    """A query takes the best `budget // group` groups, and with `has_tail` also the tokens after its last whole one."""

    budget: int
    group: int = 1
    has_tail: bool = False

    @property
    def groups(self) -> int:
        return self.budget // self.group

    @property
    def covered(self) -> int:
        """The length up to which every query of a sample takes all the tokens up to itself."""
        if self.group > 1 and not self.has_tail:
            return 0
        return (self.groups + 1) * self.group - 1


class Scorer(NamedTuple):
    """The arguments of `compressed_causal_topk`. The queries are the last tokens."""

    query: Tensor  # [B,S,H,D]
    key: Tensor  # [B,C,D]
    weight: Tensor | None  # [B,S,H], or None if the heads count alike
    backend: str

    def best(
        self, rule: Rule, offset: int, first: Tensor | None = None, end: Tensor | None = None,
        samples: Samples | None = None,
    ) -> Tensor:  # fmt: skip
        """int32 `[B,S,K]`: each query's best keys from `first` to before `end`, by default of all that it can see."""
        (rows, length), keys = self.query.shape[:2], self.key.shape[1]
        needs_scores = keys > rule.groups > 0
        if needs_scores and self.weight is not None:
            return hp_ops.compressed_causal_topk(
                self.query, self.key, self.weight, compress_ratio=rule.group, sparse_count=rule.groups,
                query_offset=offset, minimum_key_indices=first, visible_key_counts=end, backend=self.backend,
            )  # fmt: skip
        if first is None or end is None:
            end = ((_range(length, self.key) + (offset + 1)) // rule.group).expand(rows, -1)
            first = torch.zeros_like(end)
        groups = first[..., None] + _range(min(keys, rule.groups), first)
        groups.masked_fill_(groups >= end[..., None], -1)
        if needs_scores:
            boundaries = None if samples is None else samples.boundaries
            unweighted.choose(groups, self.query, self.key, first, end, rule.group, offset, boundaries)
        return groups


def select_causally(scorer: Scorer, rule: Rule, offset: int) -> Tensor:
    """The selection in a plain batch, where ranks are places. `offset` is the place of the first query."""
    places = _members(scorer.best(rule, offset), rule)
    if not rule.has_tail:
        return places
    through = _range(places.shape[1], places)[None] + (offset + 1)
    return torch.cat((padded_to(places, rule.budget), _tail(through, through, rule).expand(len(places), -1, -1)), 2)


def select(
    scorer: Scorer, rule: Rule, counts: Tensor, pooled: Tensor | None, samples: Samples | None,
    padding_attends: bool = False,
) -> Tensor:  # fmt: skip
    """`samples` may begin before the first query, and ends with the last.

    `pooled` holds the counts by which the keys were made, if those are not `counts`.
    """
    length, is_whole = scorer.query.shape[1], pooled is None
    counts = counts.int()  # Ascend scatters, fills and pads int64 on its slow AI CPU.
    pooled = counts if pooled is None else pooled.int()
    before, through = counts[:, -length - 1 : -1], counts[:, -length:]
    start = _sample_start(counts, samples, length)
    seen = through - start if padding_attends else torch.where(through > before, through - start, 0)
    first = (start if is_whole else _sample_start(pooled, samples, length)) // rule.group
    offset = counts.shape[1] - 1 - length  # This upper bound needs no value from the device.
    groups = scorer.best(rule, offset, first, first + seen // rule.group, samples)
    places = _places(_members(groups, rule), pooled)
    if not rule.has_tail:
        return places
    return torch.cat((padded_to(places, rule.budget), _places(_tail(through, seen, rule), counts)), 2)


def counts_to_pool(counts: Tensor, samples: Samples | None, group: int) -> Tensor:
    """Counts by which no group spans two samples: they take what a sample has beyond its whole groups for padding.

    A row's last sample keeps those tokens, because a cache holds them for the next step.
    """
    if samples is None or group == 1:
        return counts
    running, numbers = counts.int(), samples.numbers().to(counts.device)
    real, slots = running.diff(), numbers.long()
    totals = torch.zeros_like(real).scatter_add_(1, slots, real).gather(1, slots)
    seen = running[:, 1:] - _sample_start(running, samples, real.shape[1])
    is_kept = (seen <= totals // group * group) | (numbers == numbers[:, -1:])
    return functional.pad((real * is_kept).cumsum(1, dtype=torch.int32), (1, 0)).to(counts.dtype)


def without_padding(key: Tensor, counts: Tensor) -> Tensor:
    """Moves the real tokens of `[B,L,D]` to the front."""
    length = key.shape[1]
    places = (_entries_up_to(counts, length)[:, 1:-1] - 1).clamp_max(length - 1)
    return key.gather(1, places.long()[..., None].expand_as(key))


def padded_to(places: Tensor, width: int) -> Tensor:
    missing = width - places.shape[2]
    return functional.pad(places, (0, missing), value=-1) if missing > 0 else places


def _range(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, dtype=torch.int32, device=like.device)


def _sample_start(counts: Tensor, samples: Samples | None, length: int) -> Tensor:
    """`[B,S]`: for each of the last `length` tokens, the rank at which its sample begins."""
    span = length if samples is None else samples.starts.shape[1]
    before, through = counts[:, -span - 1 : -1], counts[:, -span:]
    # Transformers marks the start of a packed sample by a jump in the counts.
    marks = torch.where(through > before + 1, through - 1, 0)
    if samples is not None:
        marks = torch.where(samples.starts.to(counts.device), before, marks)
    return _carried_forward(marks)[:, -length:]


def _members(groups: Tensor, rule: Rule) -> Tensor:
    """The ranks of the groups' tokens. Those of group -1 are -1."""
    if rule.group == 1:
        return groups
    return (groups[..., None] * rule.group + _range(rule.group, groups)).flatten(2).clamp_min_(-1)


def _tail(through: Tensor, seen: Tensor, rule: Rule) -> Tensor:
    """`[B,S,group-1]`: the ranks after the last whole group of a query that sees `seen` tokens, up to `through`."""
    ranks = (through - seen + seen // rule.group * rule.group)[..., None] + _range(rule.group - 1, through)
    return ranks.masked_fill_(ranks >= through[..., None], -1)


def _places(ranks: Tensor, counts: Tensor) -> Tensor:
    """The layer's keys do hold padding. The counts begin with one negative entry for each unused place of a cache."""
    places = _entries_up_to(counts, counts.shape[1] - 1).gather(1, ranks.flatten(1).long() + 1)
    return places.add_(counts[0, 0] - 1).view(ranks.shape)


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
