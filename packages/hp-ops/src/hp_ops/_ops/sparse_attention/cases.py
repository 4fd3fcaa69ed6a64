from typing import Any

import torch

from hp_ops._conformance.cases import Case, Draw, Suite
from hp_ops._conformance.layer import Layer
from hp_ops._ops.sparse_attention.small_case import full_lists_among


def _case(batch: int, heads: int, sequence: int, width: int, length: int, listed: int, sink: float = 0.0) -> Case:
    """Indices repeat, and about a quarter of them are padding."""

    def build(draw: Draw) -> dict[str, Any]:
        return {
            "query": draw(batch, sequence, heads, width).transpose(1, 2),
            "key_value": draw(batch, 1, length, width),
            "sparse_indices": draw.integers(-1 - length // 3, length, batch, sequence, listed, dtype=torch.int32),
            "sinks": draw(heads, shift=sink),
            "scale": max(width, 1) ** -0.5,
        }

    return build


def _windowed(
    batch: int, heads: int, sequence: int, width: int, window: int, ratio: int = 0, listed: int | None = None, *,
    cached: int = 0, mask_rows: int = 0,
) -> Case:  # fmt: skip
    """DeepSeek-V4's layers. A list may name entries that the ratio hides, and the last entry may be incomplete."""
    entries = -(-(cached + sequence) // ratio) if ratio else 0
    base = _case(batch, heads, sequence, width, entries, listed or 0)

    def build(draw: Draw) -> dict[str, Any]:
        arguments = base(draw) | {"window_size": window, "compress_ratio": ratio, "query_offset": cached}
        arguments["window_key_value"] = draw(batch, 1, min(cached, window - 1) + sequence, width)
        if listed is None:
            arguments["sparse_indices"] = None
        if mask_rows:
            arguments["window_mask"] = draw.integers(0, 3, mask_rows, sequence, window, dtype=torch.bool)
        return arguments

    return build


def _latent(batch: int, heads: int, sequence: int, width: int, value_width: int, listed: int) -> Case:
    """DeepSeek-V3.2's and GLM's absorbed attention."""
    base = _case(batch, heads, sequence, width, sequence, listed)
    return lambda draw: {**base(draw), "sinks": None, "compress_ratio": 1, "value_width": value_width}


def _with_full_lists(base: Case) -> Case:
    def build(draw: Draw) -> dict[str, Any]:
        arguments = base(draw)
        lists = full_lists_among(arguments["key_value"].shape[2], arguments["compress_ratio"], 0)
        return {**arguments, "sparse_indices": lists(draw, arguments["sparse_indices"].shape).int(), "full_lists": True}

    return build


def _listing(rows: list[list[int]], sink: float = 0.0) -> Case:
    base = _case(1, 2, len(rows), 8, 5, len(rows[0]), sink)
    return lambda draw: {**base(draw), "sparse_indices": draw.exactly([rows])}


def _far_from_zero(sign: int) -> Case:
    """Logits and sinks within a few units of 112, or of -112."""
    base = _listing([[0, 1, 2, 3, 4], [4, -1, 2, 1, 0]], sink=112.0 * sign)
    return lambda draw: {
        **base(draw),
        "query": draw(1, 2, 2, 8, scale=0.1, shift=7.0 * sign),
        "key_value": draw(1, 1, 5, 8, scale=0.1, shift=2.0),
        "scale": 1.0,
    }


SUITES = [
    Suite(
        "sparse_attention_with_sink",
        cases={
            "typical": _case(2, 3, 2, 24, 9, 7),
            "one element": lambda draw: {**_case(1, 1, 1, 1, 1, 1)(draw), "sparse_indices": draw.exactly([[[0]]])},
            "padding anywhere, an empty row": _listing([[-1, 2, -7, 4], [-1, -1, -1, -1], [3, 3, 3, -1]]),
            "no sink": _listing([[0, 1, -1], [-1, -1, -1]], sink=-torch.inf),
            "logits that overflow exp": _far_from_zero(1),
            "logits that underflow exp": _far_from_zero(-1),
            "several tiles each way": _case(1, 65, 1, 130, 200, 130),
            "128 heads of 512": _case(1, 128, 1, 512, 9, 5),
            "lists longer than the softmax holds": _case(1, 2, 1, 8, 50, 1100),
            "a window alone": _windowed(2, 32, 5, 8, 3),
            "a masked window and every entry": _windowed(2, 2, 7, 8, 9, 2, mask_rows=1),
            "a masked window and lists, after cached tokens": _windowed(2, 2, 3, 8, 4, 2, 3, cached=7, mask_rows=2),
            "a window and full lists": _with_full_lists(_windowed(1, 2, 9, 8, 3, 2, 3)),
            "one query with a window": _windowed(2, 2, 1, 8, 4, 2, cached=9),
            "DeepSeek-V4's window, after cached tokens": _windowed(1, 1, 2, 512, 128, cached=130),
            "DeepSeek-V4's lists": _with_full_lists(_windowed(1, 2, 9, 512, 128, 4, 3)),
            "GLM's lists": _with_full_lists(_latent(1, 2, 3, 576, 512, 3)),
            "values narrower than keys": _latent(1, 2, 3, 576, 512, 2),
        },
        empty={
            "no queries": _case(2, 3, 0, 8, 5, 4),
            "no batch": _case(0, 3, 2, 8, 5, 4),
            "nothing listed": _case(2, 3, 2, 8, 5, 0),
            "no keys": _case(2, 3, 2, 8, 0, 4),
            "no queries in a window": _windowed(2, 3, 0, 8, 4, 2, cached=5),
        },
        invalid={
            "query: rank": lambda draw: {"query": draw(2, 3, 24)},
            "key_value: two heads": lambda draw: {"key_value": draw(2, 2, 9, 24)},
            "key_value: width": lambda draw: {"key_value": draw(2, 1, 9, 23)},
            "sparse_indices: floating": lambda draw: {"sparse_indices": draw(2, 2, 7)},
            "sparse_indices: length": lambda draw: {"sparse_indices": draw.integers(0, 9, 2, 3, 7)},
            "sinks: heads": lambda draw: {"sinks": draw(4)},
            "scale: not finite": lambda draw: {"scale": float("inf")},
            "window_key_value: too few rows": lambda draw: {"window_key_value": draw(2, 1, 1, 24), "window_size": 2},
            "window_size: missing": lambda draw: {"window_key_value": draw(2, 1, 2, 24)},
            "window_size: no rows": lambda draw: {"window_size": 2},
            "window_mask: size": lambda draw: {
                "window_key_value": draw(2, 1, 2, 24),
                "window_size": 2,
                "window_mask": draw.integers(0, 2, 2, 2, 3, dtype=torch.bool),
            },
            "compress_ratio: negative": lambda draw: {"compress_ratio": -1},
            "query_offset: negative": lambda draw: {"query_offset": -1},
            "full_lists: no ratio": lambda draw: {"full_lists": True},
            "value_width: over the head size": lambda draw: {"value_width": 25},
        },
        realistic=Layer(lambda tokens: _with_full_lists(_windowed(1, 32, tokens, 512, 128, 4, min(tokens // 4, 512)))),
        model_sizes={
            "DeepSeek-V4": _windowed(1, 64, 4096, 512, 128, 4, 512),
            "DeepSeek-V4, ratio 128": _windowed(1, 64, 4096, 512, 128, 128),
            "GLM-MoE-DSA": _latent(1, 64, 8192, 576, 512, 2048),
            "DeepSeek-V3.2": _latent(1, 128, 4096, 576, 512, 2048),
            "8 heads of 64": _case(2, 8, 2048, 64, 2064, 144),
        },
        accumulates=True,
    )
]
