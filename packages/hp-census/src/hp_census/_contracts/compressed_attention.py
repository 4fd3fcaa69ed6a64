"""`cann_ops_transformer`'s kernels for DeepSeek-V4 and V4.1: attention, the indexer, and the indexer's gradient.

None has a derivative. The contracts enforce the limits that hold on every chip and in every revision of the library.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hp_census._contracts.catalog import Catalog, alike, fp32, like, require, require_half, tensors


def _optional(kind: str, names: str) -> str:
    return ", ".join(f"{kind}? {name}=None" for name in names.split())


_LISTS = _optional("Tensor", "ori_kv cmp_kv ori_sparse_indices cmp_sparse_indices")
_LENGTHS = _optional(
    "Tensor",
    "cu_seqlens_q cu_seqlens_ori_kv cu_seqlens_cmp_kv seqused_q seqused_ori_kv seqused_cmp_kv cmp_residual_kv"
    " ori_topk_length cmp_topk_length",
)
_LAYOUTS = 'str layout_q="BSND", str layout_kv="BSND"'
_INDEX_LENGTHS = _optional("Tensor", "cu_seqlens_q cu_seqlens_k seqused_q seqused_k cmp_residual_k")


def add_compressed_attention(catalog: Catalog) -> None:
    catalog.add(
        f"sparse_flash_mla(Tensor q, {_LISTS}, {_optional('Tensor', 'ori_block_table cmp_block_table')}, {_LENGTHS},"
        " Tensor? sinks=None, Tensor? metadata=None, float softmax_scale=1.0, int cmp_ratio=1, int ori_mask_mode=4,"
        f" int cmp_mask_mode=3, int ori_win_left=127, int ori_win_right=0, {_LAYOUTS}, int topk_value_mode=1,"
        f" bool return_softmax_lse=False) -> {tensors(2)}",
        attention=True,
    )(_attention)
    catalog.add(
        f"sparse_flash_mla_grad(Tensor q, Tensor dout, Tensor attn_out, Tensor softmax_lse, {_LISTS}, {_LENGTHS},"
        " Tensor? sinks=None, Tensor? metadata=None, float? softmax_scale=None, int? cmp_ratio=None,"
        f" int ori_mask_mode=0, int cmp_mask_mode=0, int ori_win_left=-1, int ori_win_right=-1, {_LAYOUTS})"
        f" -> {tensors(6)}"
    )(_attention_gradients)
    catalog.add(
        f"lightning_indexer(Tensor q, Tensor k, Tensor w, int topk, *, {_INDEX_LENGTHS},"
        f" {_optional('Tensor', 'block_table output_idx_offset metadata')}, int max_seqlen_q=-1,"
        f' str layout_q="BSND", str layout_k="BSND", int mask_mode=0, int cmp_ratio=1, int return_value=0)'
        f" -> {tensors(2)}"
    )(_indexer)
    catalog.add(
        "sparse_lightning_indexer_kl_loss_grad(Tensor q, Tensor k, Tensor w, Tensor sparse_indices,"
        f" Tensor attn_softmax_l1_norm, *, {_INDEX_LENGTHS}, Tensor? metadata=None,"
        f' str layout_q="TND", str layout_k="TND", int mask_mode=3, int cmp_ratio=1) -> {tensors(4)}'
    )(_indexer_gradients)


def _metadata(size: int, *_: Any, **given: Any) -> Tensor:
    device = next((value.device for value in given.values() if isinstance(value, Tensor)), None)
    return torch.zeros(size, dtype=torch.int32, device=device)


# These divide the work among the cores. They take no tensor, so fake tensors could not run them as operators.
METADATA: dict[str, Callable[..., Tensor | None]] = {
    "sparse_flash_mla_metadata": functools.partial(_metadata, 1024),
    "sparse_flash_mla_grad_metadata": lambda *args, **kwargs: None,
    "lightning_indexer_metadata": functools.partial(_metadata, 1024),
    "sparse_lightning_indexer_kl_loss_grad_metadata": functools.partial(_metadata, 64),
}


def _check_operands(kernel: str, width: int, layout: str, cu_seqlens_q: Tensor | None, **operands: Tensor) -> None:
    """The first operand holds the queries, and the others hold keys that all heads share."""
    require(layout in ("BSND", "TND"), kernel, f"layout_q BSND or TND, not {layout!r}")
    require(layout != "TND" or cu_seqlens_q is not None, kernel, "cu_seqlens_q for TND")
    require_half(kernel, **operands)
    query, *keys = operands.values()
    fits = query.dim() == len(layout) and query.shape[-1] == width and all(key.shape[-2:] == (1, width) for key in keys)
    shapes = " and ".join(str(list(tensor.shape)) for tensor in operands.values())
    require(fits, kernel, f"{layout} queries of width {width} and one head of such keys, not {shapes}")


def _check_attention(kernel: str, given: dict[str, Any]) -> None:
    require(given["ori_kv"] is not None, kernel, "ori_kv")
    operands = {name: given[name] for name in ("q", "ori_kv", "cmp_kv") if given[name] is not None}
    _check_operands(kernel, 512, given["layout_q"], given["cu_seqlens_q"], **operands)
    require(given["q"].shape[-2] <= 128, kernel, f"at most 128 heads, not {given['q'].shape[-2]}")
    for name, dtype in (("sinks", torch.float32), ("cmp_sparse_indices", torch.int32)):
        require(given[name] is None or given[name].dtype == dtype, kernel, f"{name} in {dtype}")


def _attention(q: Tensor, **given: Any) -> tuple[Tensor, Tensor]:
    """Returns the output and the log-sum-exp, which is `[1,T,N]` for TND and `[B,1,S,N]` for BSND."""
    _check_attention("sparse_flash_mla", {"q": q, **given})
    require(given["metadata"] is not None, "sparse_flash_mla", "metadata, from sparse_flash_mla_metadata")
    return like(q), fp32(q, *q.shape[:-3], 1, *q.shape[-3:-1]) if given["return_softmax_lse"] else fp32(q)


def _attention_gradients(q: Tensor, **given: Any) -> tuple[Tensor, ...]:
    """Returns the gradients of q, both keys and the sinks, and for each list the heads' mean weight of its entries."""
    _check_attention("sparse_flash_mla_grad", {"q": q, **given})

    def shape_of(name: str) -> tuple[int, ...]:
        return (0,) if given[name] is None else tuple(given[name].shape)

    wide = (fp32(q, *shape_of(name)) for name in ("sinks", "ori_sparse_indices", "cmp_sparse_indices"))
    return like(q), q.new_zeros(shape_of("ori_kv")), q.new_zeros(shape_of("cmp_kv")), *wide


def _check_indexer(kernel: str, q: Tensor, k: Tensor, w: Tensor, given: dict[str, Any]) -> None:
    _check_operands(kernel, 128, given["layout_q"], given["cu_seqlens_q"], q=q, k=k)
    require(q.shape[-2] <= 64, kernel, f"at most 64 heads, not {q.shape[-2]}")
    require(w.dtype == torch.float32 and w.shape == q.shape[:-1], kernel, f"w in fp32, of shape {list(q.shape[:-1])}")
    require(1 <= given["cmp_ratio"] <= 128, kernel, f"a cmp_ratio from 1 to 128, not {given['cmp_ratio']}")


def _indexer(q: Tensor, k: Tensor, w: Tensor, topk: int, **given: Any) -> tuple[Tensor, Tensor]:
    """Returns each query's positions and, if they are asked for, their scores."""
    _check_indexer("lightning_indexer", q, k, w, given)
    require(1 <= topk <= 8192, "lightning_indexer", f"a topk from 1 to 8192, not {topk}")
    shape = (*q.shape[:-2], 1, topk)
    return q.new_zeros(shape, dtype=torch.int32), fp32(q, *shape) if given["return_value"] else fp32(q, 0)


def _indexer_gradients(q: Tensor, k: Tensor, w: Tensor, attn_softmax_l1_norm: Tensor, **given: Any) -> Any:
    """Returns the gradients of q, k and w, and the softmax of the indexer's scores."""
    _check_indexer("sparse_lightning_indexer_kl_loss_grad", q, k, w, given)
    return alike(q, k, w, attn_softmax_l1_norm)
