"""The Lightning Indexer's choice of compressed keys."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from hp_eager._checks import (
    INDEX_DTYPES,
    check_dtype,
    check_floating,
    check_has_heads,
    check_integer,
    check_same_device,
    check_shape,
)
from hp_eager.precision import compute_dtype, without_autocast

ReduceSum = Callable[[Tensor], Tensor]


def compressed_causal_topk(
    query: Tensor,
    key: Tensor,
    merge_weight: Tensor,
    *,
    compress_ratio: int,
    sparse_count: int,
    query_offset: int = 0,
    query_chunk_size: int = 256,
    reduce_sum: ReduceSum | None = None,
    minimum_key_indices: Tensor | None = None,
    visible_key_counts: Tensor | None = None,
) -> Tensor:
    """The positions of each query's `sparse_count` best keys: int32 `[B,S,min(sparse_count, C)]`, ascending, then -1.

    query is `[B,S,H,D]`, key `[B,C,D]` and merge_weight `[B,S,H]`. Key j scores the sum over heads of
    `merge_weight * relu(query . key[j])`, which `reduce_sum` may add up over tensor-parallel ranks. Query t sees the
    first `(query_offset + t + 1) // compress_ratio` keys; the `[B,S]` tensors narrow that to
    `minimum_key_indices <= j < visible_key_counts`. Of equal scores the earlier key wins, and a score that is not
    finite never does. Scores are held for `query_chunk_size` queries at a time.
    """
    scoring = (
        query, key, merge_weight, compress_ratio, query_offset, query_chunk_size, reduce_sum, minimum_key_indices,
        visible_key_counts,
    )  # fmt: skip
    check_selection(*scoring, sparse_count=sparse_count)
    return torch.cat([_best(scores, sparse_count) for _, scores, _ in _scores(*scoring)], 1)


def compressed_causal_candidates(
    query: Tensor,
    key: Tensor,
    merge_weight: Tensor,
    *,
    compress_ratio: int,
    topk_blocks: int,
    block_size: int,
    query_offset: int = 0,
    query_chunk_size: int = 256,
    reduce_sum: ReduceSum | None = None,
    minimum_key_indices: Tensor | None = None,
    visible_key_counts: Tensor | None = None,
) -> Tensor:
    """Each query's best blocks of keys: int32 `[B,S,min(topk_blocks, ceil(C / block_size))]`, ascending, then -1.

    A block scores as its best visible key does, and that of the last visible key always takes one of the places.
    The other arguments are those of `compressed_causal_topk`.
    """
    scoring = (
        query, key, merge_weight, compress_ratio, query_offset, query_chunk_size, reduce_sum, minimum_key_indices,
        visible_key_counts,
    )  # fmt: skip
    check_selection(*scoring, topk_blocks=topk_blocks, block_size=block_size)
    blocks = [_best(_block_scores(scores, ends, block_size), topk_blocks) for _, scores, ends in _scores(*scoring)]
    return torch.cat(blocks, 1)


def compressed_causal_topk_and_candidates(
    query: Tensor,
    key: Tensor,
    merge_weight: Tensor,
    *,
    compress_ratio: int,
    sparse_count: int,
    topk_blocks: int,
    block_size: int,
    query_offset: int = 0,
    query_chunk_size: int = 256,
    reduce_sum: ReduceSum | None = None,
    minimum_key_indices: Tensor | None = None,
    visible_key_counts: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The results of `compressed_causal_topk` and `compressed_causal_candidates`, from one scoring pass."""
    scoring = (
        query, key, merge_weight, compress_ratio, query_offset, query_chunk_size, reduce_sum, minimum_key_indices,
        visible_key_counts,
    )  # fmt: skip
    check_selection(*scoring, sparse_count=sparse_count, topk_blocks=topk_blocks, block_size=block_size)
    indices, blocks = [], []
    for _, scores, ends in _scores(*scoring):
        indices.append(_best(scores, sparse_count))
        blocks.append(_best(_block_scores(scores, ends, block_size), topk_blocks))
    return torch.cat(indices, 1), torch.cat(blocks, 1)


def compressed_candidate_topk(
    query: Tensor,
    key: Tensor,
    merge_weight: Tensor,
    candidate_blocks: Tensor,
    *,
    compress_ratio: int,
    sparse_count: int,
    block_size: int,
    query_offset: int = 0,
    query_chunk_size: int = 256,
    reduce_sum: ReduceSum | None = None,
    minimum_key_indices: Tensor | None = None,
    visible_key_counts: Tensor | None = None,
) -> Tensor:
    """`compressed_causal_topk` among the keys of the `[B,S,M]` candidate_blocks, of which negative ones are skipped.

    Returns positions among all keys: int32 `[B,S,min(sparse_count, M * block_size)]`, ascending, then -1.
    """
    scoring = (
        query, key, merge_weight, compress_ratio, query_offset, query_chunk_size, reduce_sum, minimum_key_indices,
        visible_key_counts,
    )  # fmt: skip
    check_selection(*scoring, sparse_count=sparse_count, block_size=block_size)
    _check_candidate_blocks(query, candidate_blocks)
    width, indices = min(sparse_count, candidate_blocks.shape[2] * block_size), []
    block_of_key = torch.arange(key.shape[1], dtype=torch.int32, device=key.device) // block_size
    for queries, scores, _ in _scores(*scoring):
        listed = (candidate_blocks[:, queries, :, None] == block_of_key).any(2)
        best = _best(scores.masked_fill(~listed, -torch.inf), width)
        indices.append(pad(best, (0, width - best.shape[2]), value=-1))
    return torch.cat(indices, 1)


def _scores(
    query: Tensor, key: Tensor, merge_weight: Tensor, compress_ratio: int, query_offset: int, query_chunk_size: int,
    reduce_sum: ReduceSum | None, minimum_key_indices: Tensor | None, visible_key_counts: Tensor | None,
) -> Iterator[tuple[slice, Tensor, Tensor]]:  # fmt: skip
    """Each chunk of queries, its `[B,T,C]` scores, and `[B,T,1]` ends of its visible keys.

    A key that cannot be chosen scores -inf. No queries make one empty chunk.
    """
    dtype, (batch, length), keys = compute_dtype(query, key, merge_weight), query.shape[:2], key.shape[1]
    query, key, merge_weight = (tensor.detach().to(dtype) for tensor in (query, key, merge_weight))
    # Ascend divides int64 on its slow AI CPU. An offset past the last key changes nothing, so it is cut to fit int32.
    positions, tokens = (torch.arange(count, dtype=torch.int32, device=key.device) for count in (keys, length))
    ends = ((min(query_offset, keys * compress_ratio) + tokens + 1) // compress_ratio).clamp_max(keys).expand(batch, -1)
    ends = ends if visible_key_counts is None else torch.minimum(ends, visible_key_counts)
    starts = torch.zeros_like(ends) if minimum_key_indices is None else minimum_key_indices
    for first in range(0, max(length, 1), query_chunk_size):
        queries = slice(first, first + query_chunk_size)
        with without_autocast(query):
            dots = torch.einsum("bthd,bcd->bthc", query[:, queries], key)
        scores = (merge_weight[:, queries, :, None] * dots.relu()).sum(2)
        scores = scores if reduce_sum is None else reduce_sum(scores)
        valid = scores.isfinite() & (starts[:, queries, None] <= positions) & (positions < ends[:, queries, None])
        yield queries, scores.masked_fill(~valid, -torch.inf), ends[:, queries, None]


def _best(scores: Tensor, count: int) -> Tensor:
    """The positions of the `count` highest scores above -inf, ascending, then -1."""
    values, positions = scores.sort(dim=-1, descending=True, stable=True)
    beyond = scores.shape[-1]
    positions = positions.masked_fill(values == -torch.inf, beyond)[..., :count]
    # Ascend sorts integers on its slow AI CPU, and fp32 holds them exactly up to 2^24.
    positions = (positions.float() if beyond <= 2**24 else positions).sort(-1).values
    return positions.masked_fill(positions == beyond, -1).int()


def _block_scores(scores: Tensor, visible: Tensor, block_size: int) -> Tensor:
    """The best score in each block, and +inf for the block of the last visible key."""
    whole_blocks = pad(scores, (0, -scores.shape[-1] % block_size), value=-torch.inf)
    best: Tensor = whole_blocks.unflatten(-1, (whole_blocks.shape[-1] // block_size, block_size)).amax(-1)
    last = (visible.clamp_min(0).int() - 1) // block_size
    return best.masked_fill(torch.arange(best.shape[-1], device=best.device) == last, torch.inf)


def check_projections(query_name: str, query: Tensor, key_name: str, key: Tensor, merge_weight: Tensor) -> None:
    tensors = {query_name: query, key_name: key, "merge_weight": merge_weight}
    check_floating(**tensors)
    check_shape(query_name, query, ["B", "S", "H", "D"])
    check_has_heads(query_name, query)
    check_shape(key_name, key, [query.shape[0], "C", query.shape[3]])
    check_shape("merge_weight", merge_weight, query.shape[:3])
    check_same_device(**tensors)


def check_selection(
    query: Tensor,
    key: Tensor,
    merge_weight: Tensor,
    compress_ratio: int,
    query_offset: int,
    query_chunk_size: int,
    reduce_sum: ReduceSum | None,
    minimum_key_indices: Tensor | None,
    visible_key_counts: Tensor | None,
    **counts: int,
) -> None:
    check_projections("query", query, "key", key, merge_weight)
    for name, bound in (("minimum_key_indices", minimum_key_indices), ("visible_key_counts", visible_key_counts)):
        if bound is not None:
            check_dtype(name, bound, INDEX_DTYPES)
            check_shape(name, bound, query.shape[:2])
            check_same_device(query=query, **{name: bound})
    check_integer("query_offset", query_offset, at_least=0)
    for name, count in {"compress_ratio": compress_ratio, "query_chunk_size": query_chunk_size, **counts}.items():
        check_integer(name, count, at_least=1)
    if reduce_sum is not None and not callable(reduce_sum):
        raise TypeError(f"reduce_sum must be a function or None, not {type(reduce_sum).__name__}")


check_compressed_causal_topk = check_compressed_causal_candidates = check_selection
check_compressed_causal_topk_and_candidates = check_selection


def check_compressed_candidate_topk(query: Tensor, candidate_blocks: Tensor, **others: Any) -> None:
    check_selection(query, **others)
    _check_candidate_blocks(query, candidate_blocks)


def _check_candidate_blocks(query: Tensor, candidate_blocks: Tensor) -> None:
    check_dtype("candidate_blocks", candidate_blocks, INDEX_DTYPES)
    check_shape("candidate_blocks", candidate_blocks, [*query.shape[:2], "M"])
    check_same_device(query=query, candidate_blocks=candidate_blocks)
