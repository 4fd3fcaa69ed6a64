"""The self-check's cases: fewer queries and keys, with the same heads and width."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from hp_ops._ops.lightning_indexer.triton_backend import _GATHER_COST
from hp_ops._self_check.operand import Operand, few, integers, rounded

if TYPE_CHECKING:
    from hp_ops._conformance.cases import Draw

_KEYS, _BLOCK_SIZE = 128, 4
# Scores of whole numbers are exact in fp32, so every device must make the same choice.
_WHOLE = integers(-2, 3)


def _untied_query(draw: "Draw", shape: Sequence[int]) -> Tensor:
    query = _WHOLE(draw, shape)
    query[..., :2] = query[..., :1, :] = 0
    query[..., :1, :1], query[..., :1, 1:2] = 64, 1
    return query


def _untied_key(draw: "Draw", shape: Sequence[int]) -> Tensor:
    key = _WHOLE(draw, shape)
    rank = torch.arange(shape[1], 0, -1, device=key.device)[:, None]
    key[..., :1], key[..., 1:2] = rank // 64 % 64, rank % 64  # Each part is exact in bf16.
    return key


def _untied_weight(draw: "Draw", shape: Sequence[int]) -> Tensor:
    weight = _WHOLE(draw, shape).float()
    weight[..., :1] = 64.0**-2
    return weight


# Huawei's kernel breaks ties in another order. So the first head adds a fraction that falls with the key's position,
# from the first two features. The scores stay exact, and no two of up to 4,095 keys tie.
UNTIED = {"query": _untied_query, "key": _untied_key, "merge_weight": _untied_weight}


def _selection(
    tokens: int, query: Operand, key: Operand, merge_weight: Operand, compress_ratio: int, query_offset: int,
    minimum_key_indices: Operand | None, visible_key_counts: Operand | None, candidate_blocks: Operand | None = None,
    **counts: Any,
) -> dict[str, Any]:  # fmt: skip
    batch, ratio = few(query.shape[0], 2), few(compress_ratio, 2)
    seen = min((query_offset + query.shape[1]) // compress_ratio, key.shape[1])
    keys = max(rounded(seen, _KEYS), min(key.shape[1], 1))
    listed = 0 if candidate_blocks is None else candidate_blocks.shape[2] * counts["block_size"]
    gathers = 0 < _GATHER_COST * listed <= seen
    if gathers:
        keys = _GATHER_COST * max(rounded(listed, _KEYS), 2 * _BLOCK_SIZE)
    # The last query sees every key. Without an offset the queries must begin at the first.
    span, has_offset = max(keys, 1) * ratio, query_offset > 0 or gathers
    queries = few(query.shape[1], min(tokens // 4, span) if has_offset else span)
    rows = (batch, queries)
    case: dict[str, Any] = {
        "query": query.resized(*rows, *query.shape[2:], values=_WHOLE),
        "key": key.resized(batch, keys, key.shape[2], values=_WHOLE),
        "merge_weight": merge_weight.resized(*rows, query.shape[2], values=_WHOLE),
        "compress_ratio": ratio,
        "query_offset": span - queries if has_offset else 0,
        "minimum_key_indices": minimum_key_indices and minimum_key_indices.resized(*rows, values=integers(0, 3)),
        "visible_key_counts": visible_key_counts
        and visible_key_counts.resized(*rows, values=integers(keys // 2, 2 * keys + 1)),
    }
    if "sparse_count" in counts:  # A count that takes every key selects other kernels.
        case["sparse_count"] = few(counts["sparse_count"], 7 if counts["sparse_count"] < (listed or seen) else _KEYS)
    if "block_size" in counts:
        case["block_size"] = few(counts["block_size"], _BLOCK_SIZE)
    if "topk_blocks" in counts:
        case["topk_blocks"] = few(counts["topk_blocks"], 4)
    if candidate_blocks is not None:
        blocks = integers(-1, keys // case["block_size"] + 1)
        count = few(candidate_blocks.shape[2], max(rounded(listed, _KEYS) // case["block_size"], 2))
        case["candidate_blocks"] = candidate_blocks.resized(*rows, count, values=blocks)
    return case


def compressed_causal_topk(tokens: int, **call: Any) -> dict[str, Any]:
    case = _selection(tokens, **call)
    if call["query"].shape[2] > 1 and call["query"].shape[3] > 2:  # Other heads and features must be left to score.
        case |= {name: case[name].filled(values) for name, values in UNTIED.items()}
    return case


compressed_causal_candidates = compressed_causal_topk_and_candidates = compressed_candidate_topk = _selection
