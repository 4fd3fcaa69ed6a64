"""The work of the vendors' sparse and hyper-connection kernels, from a call's arguments.

Packed sequences are counted as one, which is an upper bound. A multiply-add is two FLOPs.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Work(NamedTuple):
    dtype: torch.dtype  # Of the products' operands.
    flops: int
    gathered_bytes: int = 0  # What the kernel moves row by row, beyond reading each operand once.


@functools.cache
def _causal_pairs(queries: int, keys: int, ratio: int, most: int) -> int:
    """The keys that all queries see together, if each sees `most` at most and the last query stands at the end."""
    first = max(keys * ratio - queries, 0) + 1
    return sum(min(position // ratio, most, keys) for position in range(first, first + queries))


def _pairs(query: Tensor, key: Tensor, is_causal: bool, ratio: int = 1, most: int | None = None) -> int:
    """The pairs of a query and a key that a kernel visits. Both are `[B,S,N,D]` or `[T,N,D]`."""
    batch, queries, keys = math.prod(query.shape[:-3]), query.shape[-3], key.shape[-3]
    most = keys if most is None else most
    return batch * (_causal_pairs(queries, keys, ratio, most) if is_causal else queries * min(most, keys))


def _attention(query: Tensor, pairs: int, gathered: int, width: int, is_backward: bool) -> Work:
    """The scores use `width` features, and the values the query's.

    The backward computes the scores again, and adds an fp32 gradient to each row that it has gathered.
    """
    heads, value_width = query.shape[-2:]
    if is_backward:
        return Work(query.dtype, 2 * heads * pairs * (3 * width + 2 * value_width), gathered * width * (2 + 4))
    return Work(query.dtype, 2 * heads * pairs * (width + value_width), gathered * width * 2)


def _sparse_flash_mla(call: Any, is_backward: bool) -> Work:
    window = call.ori_win_left + 1 if call.ori_mask_mode == 4 and call.ori_win_left >= 0 else None
    pairs, listed = _pairs(call.q, call.ori_kv, call.ori_mask_mode != 0, most=window), 0
    if call.cmp_kv is not None:
        most = None if call.cmp_sparse_indices is None else call.cmp_sparse_indices.shape[-1]
        compressed = _pairs(call.q, call.cmp_kv, call.cmp_mask_mode != 0, call.cmp_ratio or 1, most)
        pairs, listed = pairs + compressed, 0 if most is None else compressed
    return _attention(call.q, pairs, listed, call.q.shape[-1], is_backward)


def _sparse_flash_attention(call: Any, is_backward: bool) -> Work:
    most = call.sparse_indices.shape[-1] * call.sparse_block_size
    pairs = _pairs(call.query, call.key, call.sparse_mode != 0, most=most)
    width = call.query.shape[-1] + (0 if call.query_rope is None else call.query_rope.shape[-1])
    return _attention(call.query, pairs, pairs, width, is_backward)


def _scores(query: Tensor, pairs: int) -> Work:
    return Work(query.dtype, 2 * pairs * query.shape[-2] * query.shape[-1])


def _listed_gradients(query: Tensor, pairs: int) -> Work:
    """An indexer's gradients take three products: its scores again, and one each for the queries and the keys."""
    return Work(query.dtype, 3 * _scores(query, pairs).flops, pairs * query.shape[-1] * (2 + 4))


def _npu_kl_loss(call: Any) -> Work:
    """This kernel also computes the attention's scores, which are the loss's target."""
    pairs = _pairs(call.query, call.key, call.sparse_mode != 0, most=call.sparse_indices.shape[-1])
    width = call.query.shape[-1] + (0 if call.query_rope is None else call.query_rope.shape[-1])
    dtype, flops, gathered = _listed_gradients(call.query_index, pairs)
    return Work(dtype, flops + 2 * pairs * call.query.shape[-2] * width, gathered + 2 * pairs * width)


def _projection(call: Any, products: int) -> Work:
    return Work(call.phi.dtype, products * 2 * call.x.numel() * call.phi.shape[0])


# Each formula gets the kernel's arguments as attributes.
WORK: dict[str, Callable[[Any], Work]] = {
    "sparse_flash_mla": lambda call: _sparse_flash_mla(call, False),
    "sparse_flash_mla_grad": lambda call: _sparse_flash_mla(call, True),
    "npu_sparse_flash_attention": lambda call: _sparse_flash_attention(call, False),
    "npu_sparse_flash_attention_grad": lambda call: _sparse_flash_attention(call, True),
    "lightning_indexer": lambda call: _scores(call.q, _pairs(call.q, call.k, call.mask_mode != 0, call.cmp_ratio)),
    "npu_lightning_indexer": lambda call: _scores(call.query, _pairs(call.query, call.key, call.sparse_mode != 0)),
    "npu_lightning_indexer_grad": lambda call: _listed_gradients(
        call.query, _pairs(call.query, call.key, call.sparse_mode != 0, most=call.sparse_indices.shape[-1])
    ),
    "sparse_lightning_indexer_kl_loss_grad": lambda call: _listed_gradients(
        call.q, _pairs(call.q, call.k, call.mask_mode != 0, call.cmp_ratio, call.sparse_indices.shape[-1])
    ),
    "npu_sparse_lightning_indexer_grad_kl_loss": _npu_kl_loss,
    "mhc_pre_sinkhorn": lambda call: _projection(call, 1),
    "mhc_pre_sinkhorn_backward": lambda call: _projection(call, 2),
}
