from typing import Any

import torch
from torch import Tensor

import hp_eager
from hp_eager.precision import without_autocast
from hp_ops._core.kernel_op import KernelOp
from hp_ops._core.operator import Operator
from hp_ops._ops.lightning_indexer import torch_backend, triton_backend
from hp_ops._ops.lightning_indexer.scoring import ReduceSum, Scoring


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
    backend: str = "auto",
) -> Tensor:
    """The positions of each query's `sparse_count` best keys: int32 `[B,S,min(sparse_count, C)]`, ascending, then -1.

    query is `[B,S,H,D]`, key `[B,C,D]` and merge_weight `[B,S,H]`. Key j scores the sum over heads of
    `merge_weight * relu(query . key[j])`, which `reduce_sum` may add up over tensor-parallel ranks. Query t sees the
    first `(query_offset + t + 1) // compress_ratio` keys; the `[B,S]` tensors narrow that to
    `minimum_key_indices <= j < visible_key_counts`. Of equal scores the earlier key wins, and a score that is not
    finite never does; `ascendc` promises neither. Scores are held for `query_chunk_size` queries at a time; `triton`
    takes as many such chunks together as fit 64 MiB.
    """
    return _TOPK(
        backend, query=query, key=key, merge_weight=merge_weight, compress_ratio=compress_ratio,
        sparse_count=sparse_count, query_offset=query_offset, query_chunk_size=query_chunk_size, reduce_sum=reduce_sum,
        minimum_key_indices=minimum_key_indices, visible_key_counts=visible_key_counts,
    )  # fmt: skip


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
    backend: str = "auto",
) -> Tensor:
    """Each query's best blocks of keys: int32 `[B,S,min(topk_blocks, ceil(C / block_size))]`, ascending, then -1.

    A block scores as its best visible key does, and that of the last visible key always takes one of the places.
    The other arguments are those of `compressed_causal_topk`.
    """
    return _CANDIDATES(
        backend, query=query, key=key, merge_weight=merge_weight, compress_ratio=compress_ratio,
        topk_blocks=topk_blocks, block_size=block_size, query_offset=query_offset, query_chunk_size=query_chunk_size,
        reduce_sum=reduce_sum, minimum_key_indices=minimum_key_indices, visible_key_counts=visible_key_counts,
    )  # fmt: skip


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
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """The results of `compressed_causal_topk` and `compressed_causal_candidates`, from one scoring pass."""
    return _TOPK_AND_CANDIDATES(
        backend, query=query, key=key, merge_weight=merge_weight, compress_ratio=compress_ratio,
        sparse_count=sparse_count, topk_blocks=topk_blocks, block_size=block_size, query_offset=query_offset,
        query_chunk_size=query_chunk_size, reduce_sum=reduce_sum, minimum_key_indices=minimum_key_indices,
        visible_key_counts=visible_key_counts,
    )  # fmt: skip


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
    backend: str = "auto",
) -> Tensor:
    """`compressed_causal_topk` among the keys of the `[B,S,M]` candidate_blocks, of which negative ones are skipped.

    Returns positions among all keys: int32 `[B,S,min(sparse_count, M * block_size)]`, ascending, then -1.
    """
    return _CANDIDATE_TOPK(
        backend, query=query, key=key, merge_weight=merge_weight, candidate_blocks=candidate_blocks,
        compress_ratio=compress_ratio, sparse_count=sparse_count, block_size=block_size, query_offset=query_offset,
        query_chunk_size=query_chunk_size, reduce_sum=reduce_sum, minimum_key_indices=minimum_key_indices,
        visible_key_counts=visible_key_counts,
    )  # fmt: skip


def _allocate(
    query: Tensor, key: Tensor, candidate_blocks: Tensor | None, sparse_count: int, topk_blocks: int, block_size: int
) -> tuple[Tensor | None, Tensor | None]:
    def result(count: int, choices: int) -> Tensor | None:
        return query.new_empty(*query.shape[:2], torch.sym_min(count, choices), dtype=torch.int32) if count else None

    keys = key.shape[1] if candidate_blocks is None else candidate_blocks.shape[2] * block_size
    return result(sparse_count, keys), result(topk_blocks, (keys + block_size - 1) // block_size)


@KernelOp
def lightning_indexer(
    query: Tensor,
    key: Tensor,
    merge_weight: Tensor,
    compress_ratio: int,
    query_offset: int,
    query_chunk_size: int,
    minimum_key_indices: Tensor | None,
    visible_key_counts: Tensor | None,
    candidate_blocks: Tensor | None,
    sparse_count: int,
    topk_blocks: int,
    block_size: int,
    backend: str,
) -> tuple[Tensor | None, Tensor | None]:
    """Indices and blocks; a count of zero leaves that result out."""
    return _allocate(query, key, candidate_blocks, sparse_count, topk_blocks, block_size)


def _fused(
    backend: str,
    query: Tensor,
    key: Tensor,
    merge_weight: Tensor,
    candidate_blocks: Tensor | None = None,
    sparse_count: int = 0,
    topk_blocks: int = 0,
    block_size: int = 1,
    **options: Any,
) -> Any:
    scoring = Scoring(query.detach(), key.detach(), merge_weight.detach(), **options)
    wanted = (candidate_blocks, sparse_count, topk_blocks, block_size)
    if scoring.reduce_sum is None:
        indices, blocks = lightning_indexer(
            scoring.query, scoring.key, scoring.merge_weight, scoring.compress_ratio, scoring.query_offset,
            scoring.query_chunk_size, scoring.minimum_key_indices, scoring.visible_key_counts, *wanted, backend,
        )  # fmt: skip
    else:  # a custom op cannot take a Python function
        indices, blocks = _allocate(query, key, *wanted)
        with without_autocast(query):
            (triton_backend if backend == "triton" else torch_backend).select(scoring, *wanted, indices, blocks)
    if sparse_count and topk_blocks:
        return indices, blocks
    return indices if sparse_count else blocks


_TOPK: Operator[Tensor] = Operator(hp_eager.compressed_causal_topk, _fused)
_CANDIDATES: Operator[Tensor] = Operator(hp_eager.compressed_causal_candidates, _fused)
_TOPK_AND_CANDIDATES: Operator[tuple[Tensor, Tensor]] = Operator(hp_eager.compressed_causal_topk_and_candidates, _fused)
_CANDIDATE_TOPK: Operator[Tensor] = Operator(hp_eager.compressed_candidate_topk, _fused)
