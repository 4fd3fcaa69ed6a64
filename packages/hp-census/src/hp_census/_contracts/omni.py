"""Omni's training operators, `torch.ops.custom.*`."""

from hp_census._contracts import npu_sparse
from hp_census._contracts.catalog import Catalog, alike, like, tensors
from hp_census._contracts.derivative import Derivative
from hp_census._contracts.mhc import add_omni_mhc
from hp_census._contracts.npu_sparse import ATTENDED, BAND, ROPE

OMNI = Catalog("hp_contract", "Omni")
add_omni_mhc(OMNI)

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

OMNI.add(
    f"npu_sparse_flash_attention_enhance({ATTENDED}, float scale_value, Tensor? block_table=None,"
    f" Tensor? actual_seq_lengths_query=None, Tensor? actual_seq_lengths_kv=None, {ROPE}, int sparse_block_size=1,"
    f' str layout_query="BSND", str layout_kv="BSND", {BAND}, int attention_mode=0, bool return_softmax_lse=False)'
    f" -> {tensors(3)}",
    npu_sparse.attention_derivative(OMNI, "npu_sparse_flash_attention_grad_enhance"),
    attention=True,
)(npu_sparse.attention)
OMNI.add(
    f"npu_sparse_flash_attention_grad_enhance({ATTENDED}, Tensor d_out, Tensor out, Tensor softmax_max,"
    f" Tensor softmax_sum, float scale_value, int sparse_block_size, {ROPE}, Tensor? actual_seq_qlen=None,"
    f' Tensor? actual_seq_kvlen=None, str layout="BSND", {BAND}, int attention_mode=0, bool deterministic=False)'
    f" -> {tensors(5)}"
)(lambda query, key, value, query_rope, key_rope, **_: alike(query, key, value, query_rope, key_rope))
OMNI.add(
    "npu_lightning_indexer_enhance(Tensor query, Tensor key, Tensor weights, Tensor? actual_seq_lengths_query=None,"
    ' Tensor? actual_seq_lengths_key=None, Tensor? block_table=None, str layout_query="BSND",'
    f' str layout_key="PA_BSND", int sparse_count=2048, {BAND}, bool return_value=False, int sparse_block_size=1,'
    f" int sparse_block_mode=0) -> {tensors(2)}"
)(npu_sparse.indexer)
OMNI.add(
    "npu_sparse_lightning_indexer_grad_kl_loss_enhance(Tensor query, Tensor key, Tensor query_index, Tensor key_index,"
    f" Tensor weights, Tensor sparse_indices, Tensor softmax_max, Tensor softmax_sum, float scale_value, {ROPE},"
    ' Tensor? actual_seq_qlen=None, Tensor? actual_seq_klen=None, str layout="BSND", int sparse_mode=3,'
    f" int pre_tokens={2**31 - 1}, int next_tokens={2**31 - 1}, bool deterministic=False, int sparse_block_size=1)"
    f" -> {tensors(4)}"
)(npu_sparse.kl_loss)
