"""Kernels score a span of queries, and sum over the heads on chip. torch's `topk` ranks the scores.

Ascend has no sort in Triton and scatters single elements slowly, while its `topk` of floats is fast. So one `topk`
finds the cut-off, a kernel replaces the chosen scores by their positions, and a second `topk` puts those in order.
"""

from typing import Any

import torch
from torch import Tensor

from hp_ops._core.chips import Chip
from hp_ops._core.launch import SINGLE_BUFFERED, Launcher
from hp_ops._core.layout import MAX_ROW_STRIDE, unit_stride
from hp_ops._core.simulation import chip_of
from hp_ops._core.tiling import MIN_BLOCK, Tile, ceil_div, grid, spans
from hp_ops._ops.lightning_indexer import listed_keys
from hp_ops._ops.lightning_indexer.listed_keys import Listing, padded, tile_side, whole_row
from hp_ops._ops.lightning_indexer.scoring import (
    ReduceSum,
    Scoring,
    block_scores,
    candidate_positions,
    taking_op_arguments,
)

_launch = Launcher(f"{__package__}.triton_kernels")
# Scores held at once: 64 MiB.
_SCRATCH = 1 << 24
# A tile of queries shares its keys, so a key that is gathered for one query costs several times as much. Candidates
# are gathered only where they are at most one in so many of the visible keys.
_GATHER_COST = 8


def _refuse(
    chip: Chip, query: Tensor, key: Tensor, reduce_sum: ReduceSum | None, candidate_blocks: Tensor | None = None,
    block_size: int = 1, **_: Any,
) -> str | None:  # fmt: skip
    listed = 0 if candidate_blocks is None else candidate_blocks.shape[2] * block_size
    reason = listed_keys.size_refusal(key, listed)
    return reason if reason or reduce_sum is None else listed_keys.tracing_refusal(query, "reduce_sum")


refuse_compressed_causal_topk = refuse_compressed_causal_candidates = _refuse
refuse_compressed_causal_topk_and_candidates = refuse_compressed_candidate_topk = _refuse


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
    results = [result for result in (indices, blocks) if result is not None]
    if results[0].numel() == 0:
        return
    batch, sequence = scoring.query.shape[:2]
    key = scoring.key.to(torch.promote_types(scoring.query.dtype, scoring.key.dtype)).contiguous()
    scoring, places = scoring._replace(key=key), _seen(scoring, sequence)
    if candidate_blocks is not None:  # their positions and gather indices take room as well
        listed = candidate_blocks.shape[2] * block_size
        places = min(places, _GATHER_COST * listed) + 4 * listed
    chunks = max(_SCRATCH // (batch * padded(max(places, 1)) * scoring.query_chunk_size), 1)
    for queries in spans(sequence, chunks * scoring.query_chunk_size):
        if _seen(scoring, queries.stop) == 0:
            for result in results:
                result[:, queries].fill_(-1)
            continue
        if candidate_blocks is None:
            positions, scores = None, _causal_scores(scoring, queries)
        else:
            positions = candidate_positions(candidate_blocks[:, queries], block_size, key.shape[1]).contiguous()
            scores = _candidate_scores(scoring, queries, positions)
        _sum_over_ranks(scoring, queries, scores, causal=positions is None)
        visible = scoring.visible(queries)
        starts = scoring.minimum_key_indices
        _mask(scores, positions, None if starts is None else starts[:, queries], visible)
        if blocks is not None:
            _write_best(blocks[:, queries], block_scores(scores, visible, block_size), None)
        if indices is not None:
            _write_best(indices[:, queries], scores, positions)
        del scores, positions


def _seen(scoring: Scoring, queries: int) -> int:
    """How many keys the first so many queries can see."""
    return min((scoring.query_offset + queries) // scoring.compress_ratio, scoring.key.shape[1])


def _new_scores(scoring: Scoring, queries: slice, places: int) -> Tensor:
    """Kernels skip the tiles that will be masked. Other ranks are sent zeros for those."""
    allocate = scoring.query.new_empty if scoring.reduce_sum is None else scoring.query.new_zeros
    return allocate(len(scoring.query), queries.stop - queries.start, places, dtype=torch.float32)


def _causal_scores(scoring: Scoring, queries: slice) -> Tensor:
    """`[B,T,P]` for the keys that the last of these queries sees, and some places more."""
    places = ceil_div(_seen(scoring, queries.stop), MIN_BLOCK) * MIN_BLOCK  # aligned rows, for any number of keys
    key, scores = scoring.key, _new_scores(scoring, queries, places)
    query = unit_stride(scoring.query[:, queries].to(key.dtype))
    query = query if query.stride(1) <= MAX_ROW_STRIDE else query.contiguous()
    (batch, tokens, heads, width), chip = query.shape, chip_of(query)
    rows, keys = tile_side(key, 64, ascend_kib=16, gpu_kib=16), tile_side(key, 256, ascend_kib=64, gpu_kib=32)
    tasks = batch * ceil_div(tokens, rows) * ceil_div(places, keys)
    first = scoring.tokens_before(queries)
    _launch(
        "causal_scores", grid(chip, tasks, uses_dot=chip.generation != "gpu"),
        query, key, scoring.merge_weight[:, queries].mT.contiguous(), scores, *query.stride()[:3],
        batch, tokens, key.shape[1], first, scoring.compress_ratio, heads, width, places,
        ROWS=rows, KEYS=keys, COLUMNS=whole_row(width), warps=8,
        ascend=SINGLE_BUFFERED if key.dtype == torch.float32 else {},
    )  # fmt: skip
    return scores


def _candidate_scores(scoring: Scoring, queries: slice, positions: Tensor) -> Tensor:
    """`[B,T,P]` for `[B,T,P]` positions."""
    seen, listed = _seen(scoring, queries.stop), positions.shape[2]
    if seen < _GATHER_COST * listed:
        return _causal_scores(scoring, queries).gather(2, positions.clamp_max(seen - 1).long())
    query, scores = scoring.query[:, queries], _new_scores(scoring, queries, padded(listed))
    listing = Listing.of(positions.flatten(0, 1), 0, query.shape[1], seen)
    table = listed_keys.table_of(scoring.key[:, :seen], query)
    listing.write_scores(query, table, scoring.merge_weight[:, queries].flatten(0, 1), scores.flatten(0, 1))
    return scores[..., :listed].contiguous()


def _sum_over_ranks(scoring: Scoring, queries: slice, scores: Tensor, causal: bool) -> None:
    """One exchange a chunk, shaped as the torch back end's, so that ranks need not agree on a back end."""
    if scoring.reduce_sum is None:
        return
    for chunk in spans(scores.shape[1], scoring.query_chunk_size):
        seen = _seen(scoring, queries.start + chunk.stop)
        if seen:
            part = scores[:, chunk, :seen] if causal else scores[:, chunk]
            part.copy_(scoring.reduce_sum(part.contiguous()))


def _ranking_tile(places: int) -> Tile:
    """Short rows, such as those of block scores, would leave most lanes of the wide tile idle."""
    return Tile(32, 32) if places <= 64 else Tile(8, 256)


def _mask(scores: Tensor, positions: Tensor | None, starts: Tensor | None, ends: Tensor) -> None:
    rows, places = scores.shape[:2].numel(), scores.shape[2]
    tile = _ranking_tile(places)
    bounds = [None if bound is None else bound.float().contiguous() for bound in (starts, ends)]
    _launch(
        "mask_scores", grid(chip_of(scores), ceil_div(rows, tile.rows) * ceil_div(places, tile.columns)),
        scores, positions, *bounds, rows, places, ROWS=tile.rows, KEYS=tile.columns,
    )  # fmt: skip


def _write_best(out: Tensor, scores: Tensor, positions: Tensor | None) -> None:
    """Fill `[B,T,K]` with the positions of the best scores above -inf, ascending, then -1. Overwrites the scores."""
    rows, places = scores.shape[:2].numel(), scores.shape[2]
    count, tile = min(out.shape[2], places), _ranking_tile(places)
    best = scores.topk(count, sorted=False).values if count < places else None
    _launch(
        "mark_chosen", grid(chip_of(scores), ceil_div(rows, tile.rows)), scores, positions, best, rows, places, count,
        ROWS=tile.rows, KEYS=tile.columns, LOG2_KEYS=tile.columns.bit_length() - 1,
    )  # fmt: skip
    del best
    out[..., :count].copy_(scores.topk(count, largest=False).values.nan_to_num_(posinf=-1))
    if count < out.shape[2]:
        out[..., count:].fill_(-1)


lightning_indexer = taking_op_arguments(select)
