from typing import Any

import torch

from hp_ops._conformance.cases import Case, Draw, Suite
from hp_ops._conformance.layer import Layer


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
        },
        empty={
            "no queries": _case(2, 3, 0, 8, 5, 4),
            "no batch": _case(0, 3, 2, 8, 5, 4),
            "nothing listed": _case(2, 3, 2, 8, 5, 0),
            "no keys": _case(2, 3, 2, 8, 0, 4),
        },
        invalid={
            "query: rank": lambda draw: {"query": draw(2, 3, 24)},
            "key_value: two heads": lambda draw: {"key_value": draw(2, 2, 9, 24)},
            "key_value: width": lambda draw: {"key_value": draw(2, 1, 9, 23)},
            "sparse_indices: floating": lambda draw: {"sparse_indices": draw(2, 2, 7)},
            "sparse_indices: length": lambda draw: {"sparse_indices": draw.integers(0, 9, 2, 3, 7)},
            "sinks: heads": lambda draw: {"sinks": draw(4)},
            "scale: not finite": lambda draw: {"scale": float("inf")},
        },
        realistic=Layer(lambda tokens: _case(1, 32, tokens, 512, tokens + tokens // 4, 128)),
        model_sizes={
            "DeepSeek-V4": _case(1, 64, 4096, 512, 5120, 640),
            "8 heads of 64": _case(2, 8, 2048, 64, 2064, 144),
        },
        huge={"queries": _case(1, 64, 2**16 + 1, 512, 16, 1)},
        accumulates=True,
    )
]
