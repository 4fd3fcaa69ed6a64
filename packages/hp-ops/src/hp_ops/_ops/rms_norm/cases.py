from typing import Any

import torch

from hp_ops._conformance.cases import Case, Suite
from hp_ops._conformance.layer import Layer


def _case(*shape: int, **options: Any) -> Case:
    return lambda draw: {"x": draw(*shape), "weight": draw(shape[-1], scale=0.3, shift=1.0), **options}


def _gated(*shape: int, **options: Any) -> Case:
    return lambda draw: {**_case(*shape, **options)(draw), "gate": draw(*shape, scale=2.0)}


SUITES = [
    Suite(
        "rms_norm",
        cases={
            "typical": _case(2, 5, 72),
            "offset": _case(3, 40, offset=1.0, eps=1e-5),
            "no weight": _case(3, 40, weight=None),
            "one element": _case(1, eps=0.5),
            "many rows": _case(301, 1000),
            "wider than the buffer": _case(3, 20011, offset=1.0),
            "wider, no weight": _case(2, 9000, weight=None),
            "groups": _case(2, 37, 72, group_size=24, offset=1.0),
            "groups, no weight": _case(3, 40, group_size=8, weight=None),
            "groups wider than the buffer": _case(2, 2 * 9001, group_size=9001),
            "large values": lambda draw: {"x": draw(3, 40, scale=300), "weight": draw(40)},
        },
        empty={"no rows": _case(2, 0, 8), "no features": _case(3, 0), "no groups": _case(3, 0, group_size=4)},
        invalid={
            "x: integers": lambda draw: {"x": draw.integers(0, 9, 2, 72)},
            "x: scalar": lambda draw: {"x": draw()},
            "weight: width": lambda draw: {"weight": draw(71)},
            "weight: rank": lambda draw: {"weight": draw(1, 72)},
            "group_size: does not divide": lambda draw: {"group_size": 16},
            "group_size: zero": lambda draw: {"group_size": 0},
            "eps: negative": lambda draw: {"eps": -1.0},
            "offset: not finite": lambda draw: {"offset": float("nan")},
        },
        realistic=Layer(lambda tokens: _case(1, tokens, 4096)),
        model_sizes={
            **{f"H {width}": _case(8192, width) for width in (128, 576, 2048, 4096, 7168, 16384)},
            "Qwen4's streams": _case(8192, 4 * 2048, group_size=2048, offset=1.0),
            "a million rows": _case(2**20, 128, weight=None),
            "fp32 weight": lambda draw: {"x": draw(8192, 4096), "weight": draw(4096, dtype=torch.float32)},
        },
        huge={"narrow": _case(2**23 + 16, 256), "wide": _case(2**17 + 1, 16384)},
    ),
    Suite(
        "gated_rms_norm",
        cases={
            "typical": _gated(2, 5, 72),
            "no weight": _gated(3, 40, weight=None, eps=1e-3),
            "many rows": _gated(301, 128),
            "wider than the buffer": _gated(3, 9001),
            "sigmoid": _gated(2, 5, 72, activation="sigmoid"),
            "groups": _gated(3, 40, group_size=10),
            "Mamba-2's": _gated(2, 37, 72, group_size=36, norm_before_gate=False),
            "gate first, wider": _gated(2, 2 * 4099, group_size=4099, norm_before_gate=False, activation="sigmoid"),
            "sigmoid, wider than the buffer": _gated(2, 9001, activation="sigmoid"),
        },
        empty={"no rows": _gated(2, 0, 8)},
        invalid={
            "gate: would broadcast": lambda draw: {"gate": draw(72)},
            "activation: unknown": lambda draw: {"activation": "gelu"},
            "norm_before_gate: not a flag": lambda draw: {"norm_before_gate": 0},
            "gate: missing": lambda draw: {"gate": None},
            "weight: width": lambda draw: {"weight": draw(71)},
        },
        realistic=Layer(lambda tokens: _gated(1, tokens, 32, 128)),
        model_sizes={
            **{f"H {width}": _gated(2**17, width) for width in (128, 256, 16384)},
            "sigmoid": _gated(2**17, 128, activation="sigmoid"),
            "Nemotron-H's": _gated(8192, 8192, group_size=1024, norm_before_gate=False),
            "Mamba-2's in one group": _gated(8192, 8192, norm_before_gate=False),
        },
        huge={"narrow": _gated(2**23 + 16, 256)},
    ),
]
