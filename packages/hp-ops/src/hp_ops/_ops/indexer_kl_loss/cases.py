from types import SimpleNamespace
from typing import Any

import torch

from hp_ops._conformance.cases import Case, Draw, Suite
from hp_ops._conformance.layer import Layer
from hp_ops._ops.sparse_attention.small_case import full_lists_among


def _case(batch: int, sequence: int, keys: int, listed: int, sink: float = 0.0, **options: Any) -> Case:
    def build(draw: Draw) -> dict[str, Any]:
        return {
            "index_query": draw(batch, sequence, 3, 8),
            "index_key": draw(batch, keys, 8),
            "merge_weight": draw(batch, sequence, 3, scale=0.3),
            "attention_query": draw(batch, 4, sequence, 12),
            "compressed_key": draw(batch, keys, 12),
            "topk_indices": draw.integers(-1 - keys // 2, keys, batch, sequence, listed, dtype=torch.int32),
            "sinks": draw(4, shift=sink),
            "attention_scale": 0.3,
            "loss_coeff": 0.7,
            "query_chunk_size": 8,
            **options,
        }

    return build


def _layer(tokens: int) -> Case:
    keys = tokens // 4
    return lambda draw: {
        # Whole numbers, so that every precision agrees on which side of the ReLU a product falls.
        "index_query": draw.integers(-2, 3, 1, tokens, 16, 128, dtype=draw.dtype),
        "index_key": draw.integers(-2, 3, 1, keys, 128, dtype=draw.dtype),
        "merge_weight": draw(1, tokens, 16, scale=0.02),
        "attention_query": draw(1, tokens, 16, 512).transpose(1, 2),
        "compressed_key": draw(1, keys, 512),
        "topk_indices": full_lists_among(keys, 4, 0)(draw, (1, tokens, min(keys, 512))).int(),
        "sinks": draw(16),
        "attention_scale": 512**-0.5,
        "loss_coeff": 1.0,
        "compress_ratio": 4,
    }


def with_full_lists(batch: int, sequence: int, ratio: int, listed: int, index_heads: int = 8) -> Case:
    """The indexer has a real model's width, and the lists keep the promise of `compress_ratio`."""
    keys = -(-sequence // ratio)
    base = _case(batch, sequence, keys, listed, compress_ratio=ratio)
    return lambda draw: {
        **base(draw),
        "index_query": draw.integers(-2, 3, batch, sequence, index_heads, 128, dtype=draw.dtype),
        "index_key": draw.integers(-2, 3, batch, keys, 128, dtype=draw.dtype),
        "merge_weight": draw(batch, sequence, index_heads, scale=0.03),
        "topk_indices": full_lists_among(keys, ratio, 0)(draw, (batch, sequence, listed)).int(),
    }


def _model(
    tokens: int, keys: int, listed: int, index_heads: int, heads: int, width: int, key_dtype: torch.dtype | None = None,
    index_width: int = 128,
) -> Case:  # fmt: skip
    return lambda draw: {
        "index_query": draw(1, tokens, index_heads, index_width),
        "index_key": draw(1, keys, index_width, dtype=key_dtype),
        "merge_weight": draw(1, tokens, index_heads, scale=0.02),
        "attention_query": draw(1, heads, tokens, width),
        "compressed_key": draw(1, keys, width, dtype=key_dtype),
        "topk_indices": draw.integers(0, keys, 1, tokens, listed, dtype=torch.int32),
        "sinks": draw(heads),
        "attention_scale": width**-0.5,
        "loss_coeff": 1.0,
    }


SUITES = [
    Suite(
        "indexer_kl_loss",
        cases={
            "typical": _case(2, 7, 9, 5),
            "empty rows": _case(2, 20, 3, 2),
            "one query": _case(1, 1, 9, 6),
            "sinks take nearly all": _case(2, 7, 9, 5, sink=40.0),
            "several tiles each way": _model(1, 150, 130, 65, 65, 70),
            "full lists": with_full_lists(1, 7, 2, 4),
            "no weight": _case(2, 7, 9, 5, loss_coeff=0.0),
            "two equal ranks": _case(2, 7, 9, 5, tp_context=SimpleNamespace(reduce_sum=lambda part: part.mul_(2))),
        },
        empty={"no queries": _case(2, 0, 4, 3), "nothing listed": _case(2, 3, 4, 0), "no keys": _case(2, 3, 0, 2)},
        invalid={
            "index_query: no heads": lambda draw: {"index_query": draw(2, 7, 0, 8)},
            "index_key: width": lambda draw: {"index_key": draw(2, 9, 7)},
            "merge_weight: heads": lambda draw: {"merge_weight": draw(2, 7, 2)},
            "attention_query: token-major": lambda draw: {"attention_query": draw(2, 7, 4, 12)},
            "compressed_key: count": lambda draw: {"compressed_key": draw(2, 8, 12)},
            "topk_indices: floating": lambda draw: {"topk_indices": draw(2, 7, 5)},
            "sinks: heads": lambda draw: {"sinks": draw(3)},
            "loss_coeff: not finite": lambda draw: {"loss_coeff": float("nan")},
            "query_chunk_size: zero": lambda draw: {"query_chunk_size": 0},
            "compress_ratio: negative": lambda draw: {"compress_ratio": -1},
            "tp_context: no reduce_sum": lambda draw: {"tp_context": 2},
        },
        realistic=Layer(_layer),
        model_sizes={
            "DeepSeek-V4": _model(4096, 1024, 512, 64, 64, 512),
            "a rank's 8 heads": _model(512, 128, 128, 8, 8, 512),
            # Triton compiles a size of 1 as a constant.
            "sizes of 1, fp32 keys": _model(2048, 512, 1, 1, 1, 512, torch.float32),
        },
        # With 16 heads and a narrow indexer all kernels take the same spans, so each one's last task reads only what
        # a last task wrote.
        huge={"heads far apart": _model(2**17 + 2**14, 4, 1, 1, 16, 1024, index_width=16)},
        constants=("attention_query", "compressed_key", "sinks"),
    )
]
