from typing import Any

import torch

from hp_ops._conformance.cases import Case, Draw, Suite
from hp_ops._conformance.layer import Layer


def _case(
    queries: int, keys: int, *, batch: int = 2, heads: tuple[int, int] = (4, 2), features: tuple[int, int] = (16, 16),
    sinks: bool = False, mask: tuple[int, ...] | None = None, ends: list[int] | None = None, **options: Any,
) -> Case:  # fmt: skip
    def build(draw: Draw) -> dict[str, Any]:
        return {
            "query": draw(batch, queries, heads[0], features[0]).transpose(1, 2),
            "key": draw(batch, keys, heads[1], features[0]).transpose(1, 2),
            "value": draw(batch, heads[1], keys, features[1]),
            "sinks": draw(heads[0]) if sinks else None,
            "mask": None if mask is None else draw.integers(0, 3, *mask) > 0,
            "cu_seqlens": None if ends is None else draw.exactly([0, *ends], torch.int32),
            **options,
        }

    return build


def _layer(tokens: int) -> Case:
    case = _case(tokens, tokens, batch=1, heads=(16, 8), features=(128, 128), causal=True)
    return lambda draw: {**case(draw), "value": draw(1, tokens, 8, 128).transpose(1, 2)}


SUITES = [
    Suite(
        "attention",
        cases={
            "typical": _case(9, 11, sinks=True, mask=(2, 1, 1, 11), causal=True, window=5),
            "plain causal": _case(37, 37, causal=True),
            "plain": _case(5, 9, heads=(3, 3), scale=0.4),
            "one element": _case(1, 1, batch=1, heads=(1, 1), features=(1, 1), causal=True),
            "after a cache": _case(3, 10, causal=True),
            "more queries than keys": _case(4, 2, causal=True),
            "decoding": _case(1, 12, mask=(2, 1, 1, 12), causal=True, window=7),
            "narrower values": _case(7, 7, features=(24, 8), causal=True),
            "window on both sides": _case(150, 140, batch=1, window=9),
            "a mask for each head": _case(140, 150, sinks=True, mask=(2, 4, 140, 150)),
            "packed": _case(300, 300, batch=1, ends=[1, 1, 128, 290, 300], causal=True),
            "negative scale": _case(6, 6, causal=True, scale=-0.5),
        },
        empty={"no batch": _case(3, 3, batch=0), "no queries": _case(0, 3), "no keys": _case(3, 0, sinks=True)},
        invalid={
            "query: rank": lambda draw: {"query": draw(2, 9, 16)},
            "query: no features": lambda draw: {"query": draw(2, 4, 9, 0), "key": draw(2, 2, 11, 0)},
            "key: features": lambda draw: {"key": draw(2, 2, 11, 8)},
            "key: heads": lambda draw: {"key": draw(2, 3, 11, 16), "value": draw(2, 3, 11, 16)},
            "value: length": lambda draw: {"value": draw(2, 2, 10, 16)},
            "causal: text": lambda draw: {"causal": "no"},
            "scale: not finite": lambda draw: {"scale": float("inf")},
            "window: zero": lambda draw: {"window": 0},
            "sinks: heads": lambda draw: {"sinks": draw(2)},
            "mask: additive": lambda draw: {"mask": draw(9, 11)},
            "mask: shape": lambda draw: {"mask": draw(2, 11) > 0},
            "cu_seqlens: batch": lambda draw: {"cu_seqlens": draw.exactly([0, 9])},
            "cu_seqlens: lengths": _case(3, 5, batch=1, ends=[5]),
        },
        realistic=Layer(_layer),
        accumulates=True,
        autocasts=True,
    )
]
