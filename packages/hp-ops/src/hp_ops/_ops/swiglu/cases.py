from typing import Any

import torch

from hp_ops._conformance.cases import Case, Suite
from hp_ops._conformance.layer import Layer
from hp_ops._ops.swiglu.projected import glu_linear
from hp_ops._ops.swiglu.weighted_product import product_of_backward


def _separate(*shape: int, scale: float = 1.0, **options: Any) -> Case:
    return lambda draw: {"gate": draw(*shape, scale=scale), "up": draw(*shape, scale=scale), **options}


def _packed(*shape: int, **options: Any) -> Case:
    return lambda draw: {"x": draw(*shape), **options}


def _weighted(*shape: int, router: torch.dtype | None = None, **options: Any) -> Case:
    return lambda draw: {"x": draw(*shape), "weights": draw(*shape[:-1], dtype=router), **options}


def _projected(**options: Any) -> Case:
    return lambda draw: {**_separate(8192, 12288, **options)(draw), "weight": draw(4096, 12288)}


def _packed_projected(**options: Any) -> Case:
    return lambda draw: {"gate": draw(8192, 16384), "up": None, "weight": draw(3072, 8192), **options}


_GPT_OSS: dict[str, Any] = {"alpha": 1.702, "up_offset": 1.0, "interleaved": True}
_GELUS = ("gelu", "gelu_tanh")


SUITES = [
    Suite(
        "silu_mul",
        cases={
            "typical": _separate(2, 5, 72),
            "limit": _separate(7, 33, limit=0.75),
            **{name: _separate(7, 33, scale=2, activation=name) for name in _GELUS},
            **{f"{name}, saturated": _separate(4, 50, scale=60, limit=90, activation=name) for name in _GELUS},
            "scalar": _separate(),
            "saturated": _separate(4, 50, scale=60),
            "many tiles": _separate(13, 3001),
        },
        empty={"no rows": _separate(0, 8), "no features": _separate(3, 0)},
        invalid={
            "gate: integers": lambda draw: {"gate": draw.integers(0, 9, 2, 5, 72)},
            "up: would broadcast": lambda draw: {"up": draw(72)},
            "activation": lambda draw: {"activation": "relu"},
            "limit: zero": lambda draw: {"limit": 0.0},
        },
        realistic=Layer(lambda tokens: _separate(1, tokens, 6144)),
        model_sizes={"I 12288": _separate(8192, 12288), "limit": _separate(8192, 2048, limit=10.0)},
        private_sizes={
            "projected": (glu_linear, _projected()),
            **{f"{name}, projected": (glu_linear, _projected(activation=name)) for name in _GELUS},
            "limit, projected": (glu_linear, _projected(limit=10.0)),
        },
        huge={"80K tokens": _separate(80_000, 36_864)},
    ),
    Suite(
        "swiglu",
        cases={
            "typical": _packed(2, 5, 72),
            "limit": _packed(7, 66, limit=0.75),
            "gelu": _packed(7, 66, activation="gelu"),
            "gpt-oss": _packed(2, 7, 66, limit=1.5, **_GPT_OSS),
            "interleaved, long rows": _packed(3, 9002, interleaved=True, activation="gelu_tanh"),
            "interleaved, padded rows": lambda draw: {"x": draw(70, 80)[:, :66], "interleaved": True},
            "one pair": _packed(2),
            "first axis": _packed(6, 5, 7, dim=0),
            "middle axis": _packed(3, 4, 7, dim=-2),
            "many rows": _packed(301, 100),
            "wider than the buffer": _packed(2, 40_002),
        },
        empty={"no rows": _packed(0, 8), "no features": _packed(3, 0)},
        invalid={
            "x: odd width": lambda draw: {"x": draw(2, 7)},
            "dim: out of range": lambda draw: {"dim": 3},
            "alpha: with GELU": lambda draw: {"alpha": 2.0, "activation": "gelu"},
            "up_offset": lambda draw: {"up_offset": None},
            "interleaved: another axis": lambda draw: {"interleaved": True, "dim": 0},
            "limit: negative": lambda draw: {"limit": -1.0},
        },
        realistic=Layer(lambda tokens: _packed(1, tokens, 2 * 6144)),
        model_sizes={
            **{f"I {width}": _packed(8192, 2 * width) for width in (128, 768, 16384)},
            "limit": _packed(8192, 4096, limit=10.0),
            "gpt-oss": _packed(8192, 5760, limit=7.0, **_GPT_OSS),
            **{name: _packed(8192, 1408, activation=name) for name in _GELUS},
        },
        private_sizes={"projected": (glu_linear, _packed_projected())},
        huge={"80K tokens": _packed(80_000, 2 * 36_864)},
    ),
    Suite(
        "weighted_swiglu",
        cases={
            "typical": _weighted(2, 5, 72),
            "gpt-oss": _weighted(70, 66, limit=1.5, **_GPT_OSS),
            "fp32 weights, long rows": _weighted(3, 2 * 1100, router=torch.float32, activation="gelu_tanh"),
            "one row": _weighted(6),
        },
        empty={"no rows": _weighted(0, 8), "no features": _weighted(3, 0)},
        invalid={
            "weights: would broadcast": lambda draw: {"weights": draw(5)},
            "x: odd width": lambda draw: {"x": draw(2, 5, 7)},
        },
        realistic=Layer(lambda tokens: _weighted(8 * tokens, 2 * 768)),
        model_sizes={"I 768": _weighted(65_536, 2 * 768)},
        private_sizes={
            "Qwen3-30B-A3B": (product_of_backward, _weighted(65_536, 2 * 768)),
            "DeepSeek-V4": (product_of_backward, _weighted(49_152, 2 * 2048, router=torch.float32, limit=10.0)),
            "gpt-oss": (product_of_backward, _weighted(32_768, 5760, limit=7.0, **_GPT_OSS)),
        },
        huge={"80K tokens": _weighted(8 * 80_000, 2 * 4096)},
    ),
]
