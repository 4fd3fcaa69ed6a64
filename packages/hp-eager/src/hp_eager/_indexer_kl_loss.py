from typing import Protocol

import torch
from torch import Tensor

from hp_eager._checks import (
    INDEX_DTYPES,
    check_dtype,
    check_floating,
    check_integer,
    check_number,
    check_same_device,
    check_shape,
)
from hp_eager._lightning_indexer import check_projections
from hp_eager._sparse_attention import listed_rows, weights_beside_sink
from hp_eager._values import check_indices
from hp_eager.precision import compute_dtype, without_autocast


class TensorParallelContext(Protocol):
    def reduce_sum(self, tensor: Tensor, /) -> Tensor: ...


def indexer_kl_loss(
    index_query: Tensor,
    index_key: Tensor,
    merge_weight: Tensor,
    attention_query: Tensor,
    compressed_key: Tensor,
    topk_indices: Tensor,
    sinks: Tensor,
    *,
    attention_scale: float,
    loss_coeff: float,
    query_chunk_size: int = 256,
    tp_context: TensorParallelContext | None = None,
    compress_ratio: int = 0,
) -> Tensor:
    """Teach the indexer the attention's ranking: `loss_coeff` times the mean over queries of KL(teacher || student).

    The student is the softmax of the indexer's scores over the keys that topk_indices, `[B,S,K]`, lists; negative
    indices are padding. The teacher is the attention to those keys beside the sinks, summed over heads and
    normalised. index_query is `[B,S,H,D]`, index_key `[B,C,D]` and merge_weight `[B,S,H]`; only they get gradients.
    attention_query is `[B,N,S,Da]`, compressed_key `[B,C,Da]` and sinks `[N]`. Where heads are sharded,
    `tp_context.reduce_sum` adds a tensor up over the ranks. Returns an fp32 scalar.
    A `compress_ratio` changes no result. It promises that topk_indices is what `compressed_causal_topk` returns for
    that ratio, with no offset and no bounds.
    """
    check_indexer_kl_loss(
        index_query, index_key, merge_weight, attention_query, compressed_key, topk_indices, sinks,
        attention_scale, loss_coeff, query_chunk_size, tp_context, compress_ratio,
    )  # fmt: skip
    check_indices("topk_indices", topk_indices, index_key.shape[1])
    dtype = compute_dtype(index_query, index_key, merge_weight, attention_query, compressed_key, sinks)
    index_query, index_key, merge_weight = (tensor.to(dtype) for tensor in (index_query, index_key, merge_weight))
    query, key, sinks = (tensor.detach().to(dtype) for tensor in (attention_query, compressed_key, sinks))
    (batch, sequence, _), total = topk_indices.shape, index_query.new_zeros(())
    for start in range(0, max(sequence, 1), query_chunk_size):
        queries = slice(start, start + query_chunk_size)
        indices = topk_indices[:, queries]
        with without_autocast(query):
            mass = weights_beside_sink(query[:, :, queries], listed_rows(key, indices), indices, sinks, attention_scale)
            dots = index_query[:, queries] @ listed_rows(index_key, indices).mT
        mass, scores = mass.sum(2), (merge_weight[:, queries, :, None] * dots.relu()).sum(2)
        if tp_context is not None:
            mass = tp_context.reduce_sum(mass)
            scores = tp_context.reduce_sum(scores.detach().clone()) + (scores - scores.detach())
        row_mass = mass.sum(-1, keepdim=True)
        teacher = mass / row_mass.masked_fill(row_mass == 0, 1)  # A row without mass adds nothing.
        log_student = scores.masked_fill(indices < 0, -1e9).log_softmax(-1)
        total = total + (torch.xlogy(teacher, teacher) - teacher * log_student).sum()
    return total * (loss_coeff / max(batch * sequence, 1))


def check_indexer_kl_loss(
    index_query: Tensor,
    index_key: Tensor,
    merge_weight: Tensor,
    attention_query: Tensor,
    compressed_key: Tensor,
    topk_indices: Tensor,
    sinks: Tensor,
    attention_scale: float,
    loss_coeff: float,
    query_chunk_size: int,
    tp_context: TensorParallelContext | None,
    compress_ratio: int = 0,
) -> None:
    check_projections("index_query", index_query, "index_key", index_key, merge_weight)
    batch, sequence = index_query.shape[:2]
    teacher = {"attention_query": attention_query, "compressed_key": compressed_key, "sinks": sinks}
    check_floating(**teacher)
    check_dtype("topk_indices", topk_indices, INDEX_DTYPES)
    check_shape("attention_query", attention_query, [batch, "N", sequence, "Da"])
    check_shape("compressed_key", compressed_key, [batch, index_key.shape[1], attention_query.shape[3]])
    check_shape("topk_indices", topk_indices, [batch, sequence, "K"])
    check_shape("sinks", sinks, [attention_query.shape[1]])
    check_same_device(index_query=index_query, topk_indices=topk_indices, **teacher)
    check_number("attention_scale", attention_scale)
    check_number("loss_coeff", loss_coeff)
    check_integer("query_chunk_size", query_chunk_size, at_least=1)
    check_integer("compress_ratio", compress_ratio, at_least=0)
    if tp_context is not None and not callable(getattr(tp_context, "reduce_sum", None)):
        raise TypeError(f"tp_context must have a reduce_sum function, and {type(tp_context).__name__} has none")
