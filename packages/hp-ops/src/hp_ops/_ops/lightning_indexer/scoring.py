"""Which keys a query may choose, and how blocks of keys are scored."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

ReduceSum = Callable[[Tensor], Tensor]


class Scoring(NamedTuple):
    """The arguments that all four selections share."""

    query: Tensor
    key: Tensor
    merge_weight: Tensor
    compress_ratio: int
    query_offset: int
    query_chunk_size: int
    reduce_sum: ReduceSum | None
    minimum_key_indices: Tensor | None
    visible_key_counts: Tensor | None

    def visible(self, queries: slice) -> Tensor:
        """`[B,T,1]`: where the keys that these queries see end."""
        tokens = torch.arange(queries.start, queries.stop, device=self.query.device) + self.query_offset
        ends = ((tokens + 1) // self.compress_ratio).clamp_max(self.key.shape[1]).expand(self.query.shape[0], -1)
        if self.visible_key_counts is not None:
            ends = torch.minimum(ends, self.visible_key_counts[:, queries])
        return ends[..., None]

    def finish(self, scores: Tensor, queries: slice, positions: Tensor) -> Tensor:
        """Sum the scores of the keys at `positions` over the ranks, and give -inf to those that cannot be chosen."""
        if self.reduce_sum is not None:
            scores = self.reduce_sum(scores)
        valid = scores.isfinite() & (positions < self.visible(queries))
        if self.minimum_key_indices is not None:
            valid &= positions >= self.minimum_key_indices[:, queries, None]
        return scores.masked_fill(~valid, -torch.inf)


def block_scores(scores: Tensor, visible: Tensor, block_size: int) -> Tensor:
    """The best score in each block, and +inf for the block of the last visible key."""
    padded = torch.nn.functional.pad(scores, (0, -scores.shape[-1] % block_size), value=-torch.inf)
    best = padded.unfold(-1, block_size, block_size).amax(-1)
    return best.masked_fill_(torch.arange(best.shape[-1], device=best.device) == (visible - 1) // block_size, torch.inf)
