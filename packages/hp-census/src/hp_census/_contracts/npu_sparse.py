"""Sparse attention and its indexer, as DeepSeek-V3.2 has them. torch_npu's kernels and Omni's share their shapes."""

from typing import Any

import torch
from torch import Tensor

from hp_census._contracts.catalog import Catalog, alike, fp32, tensors
from hp_census._contracts.derivative import Derivative
from hp_census._contracts.releases import Release

ATTENDED = "Tensor query, Tensor key, Tensor value, Tensor sparse_indices"
ROPE = "Tensor? query_rope=None, Tensor? key_rope=None"
BAND = f"int sparse_mode=3, int pre_tokens={2**63 - 1}, int next_tokens={2**63 - 1}"

_TRAINED = ("query", "key", "value", "query_rope", "key_rope")
_READ = ("sparse_indices", "actual_seq_lengths_query", "actual_seq_lengths_kv", "result0", "result1", "result2")
_LAYOUT_AND_BAND = 'str? layout="BSND", ' + BAND.replace("int ", "int? ")


def add_sparse(npu: Catalog, release: Release) -> None:
    if release < (8, 5):
        return
    attended = ATTENDED.replace("Tensor value", "Tensor? value") if release >= (9, 2) else ATTENDED
    sinks = ", Tensor? sinks=None" if release >= (9, 2) else ""
    npu.add(
        f"npu_sparse_flash_attention({attended}, float scale_value, *, Tensor? block_table=None,"
        f" Tensor? actual_seq_lengths_query=None, Tensor? actual_seq_lengths_kv=None, {ROPE}, int sparse_block_size=1,"
        f' str layout_query="BSND", str layout_kv="BSND", {BAND}, int attention_mode=0,'
        f" bool return_softmax_lse=False{sinks}) -> {tensors(3)}",
        attention_derivative(npu, "npu_sparse_flash_attention_grad"),
        attention=True,
    )(attention)
    npu.add(
        f"npu_sparse_flash_attention_grad({attended}, Tensor d_out, Tensor out, Tensor softmax_max, Tensor softmax_sum,"
        f" float scale_value, int sparse_block_size, {ROPE}, Tensor? actual_seq_qlen=None,"
        f" Tensor? actual_seq_kvlen=None, {_LAYOUT_AND_BAND}, int? attention_mode=0) -> {tensors(5)}"
    )(_attention_gradients)

    def indexer_backward(call: Any) -> Any:
        return npu.npu_lightning_indexer_grad(call.query, call.key, call.grad1, call.result0, call.weights)

    lengths = "Tensor? actual_seq_lengths_query=None, Tensor? actual_seq_lengths_key=None"
    scored = ("query", "key", "weights")
    saves = (*scored, "actual_seq_lengths_query", "actual_seq_lengths_key", "result0")
    npu.add(
        f"npu_lightning_indexer(Tensor query, Tensor key, Tensor weights, *, {lengths}, Tensor? block_table=None,"
        f' str layout_query="BSND", str layout_key="BSND", int sparse_count=2048, {BAND}, bool return_value=False)'
        f" -> {tensors(2)}",
        Derivative(saves, scored, indexer_backward, differentiable=None),
    )(indexer)
    npu.add(
        "npu_lightning_indexer_grad(Tensor query, Tensor key, Tensor dy, Tensor sparse_indices, Tensor weights,"
        f" {lengths}, {_LAYOUT_AND_BAND}) -> {tensors(3)}"
    )(lambda query, key, weights, **_: alike(query, key, weights))
    npu.add(
        "npu_sparse_lightning_indexer_grad_kl_loss(Tensor query, Tensor key, Tensor query_index, Tensor key_index,"
        f" Tensor weights, Tensor sparse_indices, Tensor softmax_max, Tensor softmax_sum, float scale_value, *, {ROPE},"
        f" SymInt[]? actual_seq_qlen=None, SymInt[]? actual_seq_klen=None, {_LAYOUT_AND_BAND}{sinks}) -> {tensors(4)}"
    )(kl_loss)


def attention(query: Tensor, value: Tensor | None, return_softmax_lse: bool, **_: Any) -> tuple[Tensor, ...]:
    """Returns the output and two softmax statistics, which are `[1,T,N]` for TND and `[B,1,S,N]` for BSND."""
    shape = (*query.shape[:-3], 1, *query.shape[-3:-1]) if return_softmax_lse else (0,)
    width = (query if value is None else value).shape[-1]
    return query.new_zeros(*query.shape[:-1], width), fp32(query, *shape), fp32(query, *shape)


def _attention_gradients(**given: Any) -> tuple[Tensor, ...]:
    """An operand that is not given gets an empty gradient."""
    return tuple(given["query"].new_zeros(0 if given[name] is None else given[name].shape) for name in _TRAINED)


def attention_derivative(catalog: Catalog, kernel: str) -> Derivative:
    def backward(call: Any) -> Any:
        return getattr(catalog, kernel)(
            call.query, call.key, call.value, call.sparse_indices, call.grad0, call.result0, call.result1, call.result2,
            call.scale_value, call.sparse_block_size, call.query_rope, call.key_rope, call.actual_seq_lengths_query,
            call.actual_seq_lengths_kv, call.layout_query, call.sparse_mode,
        )  # fmt: skip

    return Derivative((*_TRAINED, *_READ), _TRAINED, backward)


def indexer(query: Tensor, sparse_count: int, return_value: bool, sparse_block_size: int = 1, **_: Any) -> Any:
    """Returns each query's positions and, if they are asked for, their scores."""
    shape = (*query.shape[:-2], 1, -(-sparse_count // sparse_block_size))
    return query.new_zeros(shape, dtype=torch.int32), query.new_zeros(shape if return_value else (0,))


def kl_loss(query_index: Tensor, key_index: Tensor, weights: Tensor, **_: Any) -> tuple[Tensor | None, ...]:
    """Returns the indexer's three gradients and the loss."""
    return *alike(query_index, key_index, weights), fp32(weights, 1)
