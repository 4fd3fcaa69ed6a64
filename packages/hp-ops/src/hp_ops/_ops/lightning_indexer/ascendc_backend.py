"""`npu_lightning_indexer`, and for compressed keys `cann_ops_transformer.lightning_indexer`."""

from typing import Any

import torch
from torch import Tensor

from hp_ops._core.chips import Chip
from hp_ops._core.vendor import (
    a2_kernel_refusal,
    absence,
    dense,
    load_torch_npu,
    npu,
    ops_transformer,
    ops_transformer_absence,
)
from hp_ops._ops.sparse_attention.ascendc_lists import keys_refusal, residual

load = load_torch_npu

_WIDTH, _MAX_HEADS, _MAX_RATIO = 128, 64, 128
_COUNTS = frozenset((*range(1, 2049), *range(3072, 8193, 1024)))
_MAX_KEYS = 2**24  # The positions are sorted in fp32.


def refuse_compressed_causal_topk(
    chip: Chip, query: Tensor, key: Tensor, compress_ratio: int, sparse_count: int, query_offset: int, **options: Any
) -> str | None:
    op = "npu_lightning_indexer" if compress_ratio == 1 else "lightning_indexer"
    reason = a2_kernel_refusal(chip, op, query, key)
    if reason is not None:
        return reason
    for name in ("reduce_sum", "minimum_key_indices", "visible_key_counts"):
        if options[name] is not None:
            return f"its kernel takes no {name}"
    heads, width = query.shape[2:]
    if width != _WIDTH or heads > _MAX_HEADS:
        return f"its kernel takes up to {_MAX_HEADS} heads of {_WIDTH} features, not {heads} of {width}"
    if compress_ratio > _MAX_RATIO:
        return f"its kernel takes a compress_ratio of at most {_MAX_RATIO}, not {compress_ratio}"
    if not 0 < key.shape[1] < _MAX_KEYS:
        return f"its kernel is given from 1 to {_MAX_KEYS - 1} keys, not {key.shape[1]}"
    count = min(sparse_count, key.shape[1])
    if count not in _COUNTS:
        return f"its kernel chooses up to 2048 keys, or a multiple of 1024 up to 8192, not {count}"
    reason = keys_refusal(key.shape[1], query_offset + query.shape[1], compress_ratio)
    # CANN 8.5.0 takes the weights only in half precision, and rounding them would change the choice.
    return reason or (absence(op, "9.0.0") if compress_ratio == 1 else ops_transformer_absence(op))


def compressed_causal_topk(
    query: Tensor, key: Tensor, merge_weight: Tensor, compress_ratio: int, sparse_count: int, query_offset: int,
    **_: Any,
) -> Tensor:  # fmt: skip
    tokens, count = query_offset + query.shape[1], min(sparse_count, key.shape[1])
    seen = tokens // compress_ratio
    if seen == 0:
        return query.new_full((*query.shape[:2], count), -1, dtype=torch.int32)
    operands = [dense(tensor.detach()) for tensor in (query, key[:, :seen, None], merge_weight.float())]
    if compress_ratio == 1:
        best_first = npu().npu_lightning_indexer(*operands, sparse_count=count, sparse_mode=3)[0]
    else:
        left_over = residual(query, tokens, compress_ratio)
        best_first = ops_transformer().lightning_indexer(
            *operands, count, cmp_residual_k=left_over, mask_mode=3, cmp_ratio=compress_ratio
        )[0]
    # Ascend sorts integers on its slow AI CPU.
    positions = best_first[:, :, 0].float()
    ascending: Tensor = positions.masked_fill_(positions < 0, seen).sort().values
    return ascending.masked_fill_(ascending == seen, -1).int()
