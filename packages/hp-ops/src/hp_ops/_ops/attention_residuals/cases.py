from typing import Any

import torch

from hp_ops._conformance.cases import Case, Draw, Suite
from hp_ops._conformance.layer import Layer


def _case(tokens: int, blocks: int, width: int, *, spread: float = 1.5, size: float = 1.0, **options: Any) -> Case:
    """`spread` is the standard deviation of the scores, and `size` that of the history."""
    return lambda draw: {
        "prefix": draw(tokens, width),
        "history": draw(tokens, blocks, width, scale=size),
        "projection": draw(width, scale=spread / max(width, 1) ** 0.5),
        "norm_weight": draw(width, scale=0.3, shift=1.0),
        "norm_eps": 1e-6,
        **options,
    }


def _linear_weight(draw: Draw) -> dict[str, Any]:
    return {**_case(3, 2, 24)(draw), "projection": draw(1, 24, scale=0.3)}


def _stacked_blocks(draw: Draw) -> dict[str, Any]:
    """Part of a buffer that has room for every block, each of them contiguous."""
    return {**_case(3, 2, 24)(draw), "history": draw(4, 3, 24)[:2].transpose(0, 1)}


def _fp32_prefix(width: int) -> Case:
    case = _case(4096, 8, width, normalize_values=True)
    return lambda draw: {**case(draw), "prefix": draw(4096, width, dtype=torch.float32)}


SUITES = [
    Suite(
        "block_attention_residuals",
        cases={
            "typical": _case(5, 2, 72),
            "a Linear's weight": _linear_weight,
            "stacked blocks": _stacked_blocks,
            "normalised values": _case(3, 3, 40, size=3.0, normalize_values=True),
            "normalised prefix alone": _case(3, 0, 40, normalize_values=True),
            "one element": _case(1, 1, 1, norm_eps=0.5),
            "uniform scores": _case(3, 2, 24, spread=0.0),
            "large values": _case(3, 2, 24, size=300.0),
            "sixteen blocks": _case(2, 16, 24),
            "many tokens": _case(19, 1, 1000),
            "wider than the buffer": _case(2, 2, 8201),
            "wider, normalised": _case(1, 1, 8201, normalize_values=True),
        },
        empty={"no tokens": _case(0, 2, 8), "no history": _case(3, 0, 8), "no features": _case(3, 2, 0)},
        invalid={
            "prefix: integers": lambda draw: {"prefix": draw.integers(0, 9, 5, 72)},
            "prefix: rank": lambda draw: {"prefix": draw(1, 5, 72)},
            "history: blocks first": lambda draw: {"history": draw(2, 5, 72)},
            "history: width": lambda draw: {"history": draw(5, 2, 71)},
            "projection: several": lambda draw: {"projection": draw(2, 72)},
            "norm_weight: rank": lambda draw: {"norm_weight": draw(1, 72)},
            "norm_eps: negative": lambda draw: {"norm_eps": -1.0},
            "normalize_values: text": lambda draw: {"normalize_values": "no"},
        },
        realistic=Layer(lambda tokens: _case(tokens, 8, 2048)),
        model_sizes={
            "H 576, N 1": _case(4096, 1, 576),
            "H 2048, N 8": _case(4096, 8, 2048),
            "H 4096, N 8": _case(4096, 8, 4096),
            "H 7168, N 16": _case(4096, 16, 7168),
            **{f"H {width}, normalised, fp32 prefix": _fp32_prefix(width) for width in (4096, 4608)},
        },
        huge={"narrow": _case(2**17 + 1, 8, 2048)},
    )
]
