"""The choice of an indexer that adds up a few heads without weights, as Qwen4's does.

The ReLU makes many of its scores exactly zero, and which of those `torch.topk` takes depends on the device and on the
whole row. So it gets the rows that stock would give it, and those of a packed sample as if the sample were alone.
"""

import math
from itertools import pairwise

import torch
from torch import Tensor

# The scores of an eighth of the queries take less room than the mask that the layer builds next.
_MOST_CHUNKS, _FEWEST_QUERIES = 8, 2048


def choose(
    groups: Tensor, query: Tensor, key: Tensor, first: Tensor, end: Tensor, group: int, offset: int,
    boundaries: tuple[int, ...] | None,
) -> None:  # fmt: skip
    """Writes to `groups`, `[B,S,K]`, the best keys of each query that may see more than K.

    query is `[B,S,H,D]` and key `[B,C,D]`. A query sees the keys from `first` to before `end`, both `[B,S]`, and a key
    stands for `group` tokens. At most `offset` tokens precede the first query. `boundaries` are those of `Samples`.
    """
    (_, length, count), keys = groups.shape, key.shape[1]
    covered, numbers = (count + 1) * group - 1, torch.arange(keys, dtype=torch.int32, device=key.device)
    if boundaries is None:
        if length > (skipped := max(covered - offset, 0)):
            groups[:, skipped:] = _best(query[:, skipped:], key, numbers, first[:, skipped:], end[:, skipped:], count)
        return
    for start, stop in pairwise(boundaries):
        if stop - start > covered:
            row, place = divmod(start, length)
            at = slice(row, row + 1), slice(place + covered, place + stop - start)
            own = first[row, place] + numbers[: math.ceil((stop - start) / group)]
            own_key = key[at[0]].index_select(1, own.clamp_max(keys - 1))
            groups[at] = _best(query[at], own_key, own, first[at], end[at], count)


def _best(query: Tensor, key: Tensor, numbers: Tensor, first: Tensor, end: Tensor, count: int) -> Tensor:
    """int32 `[B,S,count]`, from the keys' consecutive `numbers`, `[C]`, and then -1."""
    (_, length, heads, width), columns, chosen = query.shape, key.float().mT, []
    step = max(length // _MOST_CHUNKS + 1, _FEWEST_QUERIES)
    for queries, low, high in zip(*(each.split(step, 1) for each in (query, first, end)), strict=True):
        by_head = (queries.flatten(1, 2).float() @ columns).relu_().unflatten(1, (-1, heads))
        scores = by_head.sum(2).div_(math.sqrt(width))  # Its rounding makes some further scores equal.
        is_hidden = (numbers < low[..., None]) | (numbers >= high[..., None])
        best = scores.masked_fill_(is_hidden, -math.inf).topk(count)
        chosen.append((best.indices.int() + numbers[0]).masked_fill_(best.values == -math.inf, -1))
    return torch.cat(chosen, 1)
