"""Which keys a query may choose, and how blocks of keys are scored."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hp_ops._core.tiling import ceil_div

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

    def tokens_before(self, queries: slice) -> int:
        """Counted only until every key is visible, so that any offset fits int32."""
        count: int = min(self.query_offset + queries.start, self.key.shape[1] * self.compress_ratio)
        return count

    def visible(self, queries: slice) -> Tensor:
        """`[B,T,1]`: where the keys that these queries see end."""
        first = self.tokens_before(queries) + 1
        # Ascend divides int64 on its slow AI CPU.
        tokens = torch.arange(first, first + queries.stop - queries.start, dtype=torch.int32, device=self.query.device)
        ends = (tokens // self.compress_ratio).clamp_max(self.key.shape[1]).expand(self.query.shape[0], -1)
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
    last = (visible.clamp_min(0).int() - 1) // block_size
    return best.masked_fill_(torch.arange(best.shape[-1], device=best.device) == last, torch.inf)


def taking_op_arguments(select: Callable[..., None]) -> Callable[..., None]:
    """Adapt a back end's `select(scoring, ...)` to the custom op, whose arguments are flat and have no `reduce_sum`."""

    def fill(
        query: Tensor, key: Tensor, merge_weight: Tensor, compress_ratio: int, query_offset: int, query_chunk_size: int,
        minimum_key_indices: Tensor | None, visible_key_counts: Tensor | None, *others: Any,
    ) -> None:  # fmt: skip
        scoring = Scoring(
            query, key, merge_weight, compress_ratio, query_offset, query_chunk_size, None, minimum_key_indices,
            visible_key_counts,
        )  # fmt: skip
        select(scoring, *others)

    return fill


def candidate_positions(blocks: Tensor, block_size: int, keys: int) -> Tensor:
    """int32 `[B,T,M*block_size]`: the listed blocks' keys, ascending. Skipped and repeated blocks point past `keys`."""
    block_count = ceil_div(keys, block_size)
    blocks = blocks.clamp(-1, block_count)
    # Ascend sorts integers on its slow AI CPU, and fp32 holds them exactly up to 2^24.
    blocks = (blocks.float() if block_count <= 2**24 else blocks).sort(-1).values.int()
    # A skipped block equals the -1 that is put in front, and a repeated one equals its neighbour.
    before = torch.nn.functional.pad(blocks[..., :-1], (1, 0), value=-1)
    starts = (blocks * block_size).masked_fill_(blocks == before, keys)
    return (starts[..., None] + torch.arange(block_size, dtype=torch.int32, device=blocks.device)).flatten(2)
