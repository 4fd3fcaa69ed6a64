"""A chunk of queries scores only the keys that it can see, and per-head scores exist for a few queries at a time."""

import torch
from torch import Tensor

from hp_eager.precision import compute_dtype
from hp_ops._core.tiling import rows_per_span, spans
from hp_ops._ops.lightning_indexer.scoring import Scoring, block_scores, candidate_positions, taking_op_arguments


def select(
    scoring: Scoring,
    candidate_blocks: Tensor | None,
    sparse_count: int,
    topk_blocks: int,
    block_size: int,
    indices: Tensor | None,
    blocks: Tensor | None,
) -> None:
    """Fill whichever of `indices` and `blocks` is given."""
    results = [result.fill_(-1) for result in (indices, blocks) if result is not None]
    if results[0].numel() == 0:
        return
    key = scoring.key.to(compute_dtype(*scoring[:3]))
    for queries in spans(scoring.query.shape[1], scoring.query_chunk_size):
        seen = key[:, : (scoring.query_offset + queries.stop) // scoring.compress_ratio]
        if seen.shape[1] == 0:
            continue
        if candidate_blocks is None:
            positions = torch.arange(seen.shape[1], device=key.device)
        else:
            positions = candidate_positions(candidate_blocks[:, queries], block_size, key.shape[1])
        scores = _scores(scoring.query[:, queries], seen, scoring.merge_weight[:, queries], positions)
        scores = scoring.finish(scores, queries, positions)
        if indices is not None:
            _write_best(indices[:, queries], scores, positions, sparse_count)
        if blocks is not None:
            best = block_scores(scores, scoring.visible(queries), block_size)
            _write_best(blocks[:, queries], best, positions[: best.shape[-1]], topk_blocks)


def _scores(query: Tensor, key: Tensor, merge_weight: Tensor, positions: Tensor) -> Tensor:
    """`[B,T,P]`. `positions` is `[P]` for all the keys, or `[B,T,P]` for each query's own."""
    (batch, count, heads, width), choices = query.shape, positions.shape[-1]
    scores, shared = key.new_empty(batch, count, choices), positions.dim() == 1
    samples = torch.arange(batch, device=key.device)[:, None, None]
    for span in spans(count, rows_per_span(query, batch * choices * (heads if shared else max(heads, width)))):
        rows = query[:, span].to(key.dtype)
        if shared:
            dots = (rows.flatten(1, 2) @ key.mT).unflatten(1, (-1, heads))
        else:
            dots = rows @ key[samples, positions[:, span].clamp_max(key.shape[1] - 1)].mT
        scores[:, span] = (merge_weight[:, span, None].to(key.dtype) @ dots.relu_())[:, :, 0]
    return scores


def _write_best(out: Tensor, scores: Tensor, positions: Tensor, count: int) -> None:
    """Write the positions of the `count` highest scores above -inf, in their order, at the start of each row.

    `topk` breaks ties as it likes, so it gives only the cut-off. Keys at that score fill the room left, earliest first.
    """
    chosen = scores > -torch.inf
    if count < scores.shape[-1]:
        cutoff = scores.topk(count, sorted=False).values.amin(-1, keepdim=True)
        above, tied = scores > cutoff, scores == cutoff
        room = count - above.sum(-1, keepdim=True, dtype=torch.int32)
        chosen &= above | (tied & (tied.cumsum(-1, dtype=torch.int32) <= room))
    # Slot 0 takes all that were not chosen, and is dropped.
    packed = out.new_full((*out.shape[:2], out.shape[2] + 1), -1)
    slots = chosen.cumsum(-1, dtype=torch.int32).mul_(chosen).long()  # Ascend sums int64 on its slow AI CPU
    out.copy_(packed.scatter_(-1, slots, positions.int().expand(scores.shape))[..., 1:])


lightning_indexer = taking_op_arguments(select)
