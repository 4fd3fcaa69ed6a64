"""Omni's training operators, `torch.ops.custom.*`."""

from typing import Any

import torch
from torch import Tensor

from hp_census._contracts.catalog import Catalog, alike, fp32, like, tensors
from hp_census._contracts.derivative import Derivative
from hp_census._contracts.mhc import add_omni_mhc

OMNI = Catalog("hp_contract", "Omni")
add_omni_mhc(OMNI)

_WINDOW = f"int sparse_mode=3, int pre_tokens={2**63 - 1}, int next_tokens={2**63 - 1}"
_ROPE = "Tensor? query_rope=None, Tensor? key_rope=None"
_ATTENDED = "Tensor query, Tensor key, Tensor value, Tensor sparse_indices"

OMNI.add(
    "npu_aggregate_hidden(Tensor input, Tensor weight, *, Tensor? mask=None) -> Tensor",
    Derivative(
        saves=("input", "weight", "mask"),
        of=("input", "weight"),
        backward=lambda call: OMNI.npu_aggregate_hidden_grad(call.grad0, call.input, call.weight, mask=call.mask),
    ),
)(lambda input, **_: like(input))
OMNI.add(
    f"npu_aggregate_hidden_grad(Tensor grad_output, Tensor input, Tensor weight, *, Tensor? mask=None) -> {tensors(2)}"
)(lambda input, weight, **_: alike(input, weight))


def _attention_backward(call: Any) -> Any:
    return OMNI.npu_sparse_flash_attention_grad_enhance(
        call.query, call.key, call.value, call.sparse_indices, call.grad0, call.result0, call.result1, call.result2,
        call.scale_value, call.sparse_block_size, call.query_rope, call.key_rope, call.actual_seq_lengths_query,
        call.actual_seq_lengths_kv, call.layout_query,
    )  # fmt: skip


_TRAINED = ("query", "key", "value", "query_rope", "key_rope")
_READ = ("sparse_indices", "actual_seq_lengths_query", "actual_seq_lengths_kv", "result0", "result1", "result2")


@OMNI.add(
    f"npu_sparse_flash_attention_enhance({_ATTENDED}, float scale_value, Tensor? block_table=None,"
    f" Tensor? actual_seq_lengths_query=None, Tensor? actual_seq_lengths_kv=None, {_ROPE}, int sparse_block_size=1,"
    f' str layout_query="BSND", str layout_kv="BSND", {_WINDOW}, int attention_mode=0, bool return_softmax_lse=False)'
    f" -> {tensors(3)}",
    Derivative((*_TRAINED, *_READ), _TRAINED, _attention_backward),
    attention=True,
)
def _attention(query: Tensor, value: Tensor, return_softmax_lse: bool, **_: Any) -> tuple[Tensor, ...]:
    """Returns the output and two softmax statistics, which are `[1,T,N]` for TND and `[B,1,S,N]` for BSND."""
    shape = (*query.shape[:-3], 1, *query.shape[-3:-1]) if return_softmax_lse else (0,)
    return query.new_zeros(*query.shape[:-1], value.shape[-1]), fp32(query, *shape), fp32(query, *shape)


OMNI.add(
    f"npu_sparse_flash_attention_grad_enhance({_ATTENDED}, Tensor d_out, Tensor out, Tensor softmax_max,"
    f" Tensor softmax_sum, float scale_value, int sparse_block_size, {_ROPE}, Tensor? actual_seq_qlen=None,"
    f' Tensor? actual_seq_kvlen=None, str layout="BSND", {_WINDOW}, int attention_mode=0, bool deterministic=False)'
    f" -> {tensors(5)}"
)(lambda **given: alike(*(given[name] for name in _TRAINED)))


@OMNI.add(
    "npu_lightning_indexer_enhance(Tensor query, Tensor key, Tensor weights, Tensor? actual_seq_lengths_query=None,"
    ' Tensor? actual_seq_lengths_key=None, Tensor? block_table=None, str layout_query="BSND",'
    f' str layout_key="PA_BSND", int sparse_count=2048, {_WINDOW}, bool return_value=False, int sparse_block_size=1,'
    f" int sparse_block_mode=0) -> {tensors(2)}"
)
def _indexer(query: Tensor, sparse_count: int, sparse_block_size: int, return_value: bool, **_: Any) -> Any:
    shape = (*query.shape[:-2], 1, -(-sparse_count // sparse_block_size))
    return query.new_zeros(shape, dtype=torch.int32), query.new_zeros(shape if return_value else (0,))


OMNI.add(
    "npu_sparse_lightning_indexer_grad_kl_loss_enhance(Tensor query, Tensor key, Tensor query_index, Tensor key_index,"
    f" Tensor weights, Tensor sparse_indices, Tensor softmax_max, Tensor softmax_sum, float scale_value, {_ROPE},"
    ' Tensor? actual_seq_qlen=None, Tensor? actual_seq_klen=None, str layout="BSND", int sparse_mode=3,'
    f" int pre_tokens={2**31 - 1}, int next_tokens={2**31 - 1}, bool deterministic=False, int sparse_block_size=1)"
    f" -> {tensors(4)}"
)(lambda query_index, key_index, weights, **_: (*alike(query_index, key_index, weights), fp32(weights, 1)))
