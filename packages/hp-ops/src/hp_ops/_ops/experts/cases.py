from typing import Any

from hp_ops._conformance.cases import Case, Draw, Suite
from hp_ops._conformance.layer import Layer


def _case(tokens: int, width: int = 24, inner: int = 16, highest: int = 4, limit: float | None = None) -> Case:
    """Two routes a token, and four experts. Indices from 4 up to `highest` belong to other ranks."""
    return lambda draw: {
        "tokens": draw(tokens, width),
        "indices": draw.integers(0, highest, tokens, 2),
        "probs": draw(tokens, 2, scale=0.1, shift=0.5),
        "gate_up_weight": draw(4, 2 * inner, width, scale=width**-0.5),
        "down_weight": draw(4, width, inner, scale=inner**-0.5),
        "limit": limit,
    }


def _gpt_oss(tokens: int, highest: int) -> Case:
    """Biases, weights stored transposed, and every option of the activation."""

    def build(draw: Draw) -> dict[str, Any]:
        plain = _case(tokens, highest=highest, limit=1.5)(draw)
        weights = {name: plain[name].mT.contiguous().mT for name in ("gate_up_weight", "down_weight")}
        biases = {"gate_up_bias": draw(4, 32), "down_bias": draw(4, 24)}
        return {**plain, **weights, **biases, "alpha": 1.702, "up_offset": 1.0, "interleaved": True}

    return build


SUITES = [
    Suite(
        "moe_experts",
        cases={
            "typical": _case(9),
            "one token": _case(1),
            "other ranks, limit": _case(9, highest=6, limit=1.5),
            "gelu": lambda draw: {**_case(9)(draw), "activation": "gelu_tanh"},
            "gpt-oss": _gpt_oss(9, highest=6),
        },
        empty={"no tokens": _case(0), "no tokens, biases": _gpt_oss(0, highest=4)},
        invalid={
            "probs": lambda draw: {"probs": draw(9, 3)},
            "down_weight": lambda draw: {"down_weight": draw(4, 16)},
            "down_bias": lambda draw: {"down_bias": draw(24)},
            "activation": lambda draw: {"activation": "relu"},
        },
        realistic=Layer(lambda tokens: _case(tokens, 2048, 768)),
        accumulates=True,
        autocasts=True,
    )
]
