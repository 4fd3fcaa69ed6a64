from typing import Any

import torch

from hp_ops._conformance.cases import Case, Draw, Suite
from hp_ops._conformance.layer import Layer


def _case(
    tokens: tuple[int, ...], width: int, classes: int, *, spread: float = 1.0, biased: bool = False,
    masked: bool = True, **options: Any,
) -> Case:  # fmt: skip
    def build(draw: Draw) -> dict[str, Any]:
        arguments = {
            "hidden": draw(*tokens, width),
            "weight": draw(classes, width, scale=spread * width**-0.5),
            "teacher_hidden": draw(*tokens, 2 * width),
            "teacher_weight": draw(classes, 2 * width, scale=spread * width**-0.5),
            **options,
        }
        if masked:
            arguments["mask"] = torch.ones(tokens, dtype=torch.bool, device=draw.device)
            arguments["mask"].view(-1)[1::4] = False
        return {**arguments, "bias": draw(classes), "teacher_bias": draw(classes)} if biased else arguments

    return build


_CAPPED: dict[str, Any] = {"logit_scale": 1.5, "softcap": 3.0, "teacher_logit_scale": 0.5, "teacher_softcap": 2.0}

SUITES = [
    Suite(
        "linear_divergence",
        cases={
            "typical": _case((2, 7), 24, 101, biased=True, beta=0.3, return_entropy=True),
            "forward KL": _case((9,), 24, 101, beta=0, temperature=2.0, masked=False),
            "reverse KL": _case((9,), 24, 101, beta=1.0, spread=3.0),
            "capped": _case((9,), 24, 101, spread=4.0, biased=True, temperature=0.7, return_entropy=True, **_CAPPED),
            "one token": _case((), 1, 2, masked=False),
            "many classes": _case((3,), 16, 2100),
            "several chunks": _case((100,), 8, 270, biased=True),
            "all masked": lambda draw: {**_case((3,), 8, 30)(draw), "mask": draw.exactly([False] * 3, torch.bool)},
        },
        empty={"no tokens": _case((2, 0), 8, 30, return_entropy=True)},
        invalid={
            "weight: width": lambda draw: {"weight": draw(101, 23)},
            "teacher_hidden: tokens": lambda draw: {"teacher_hidden": draw(2, 6, 48)},
            "teacher_weight: width": lambda draw: {"teacher_weight": draw(101, 24)},
            "teacher_weight: classes": lambda draw: {"teacher_weight": draw(100, 48), "teacher_bias": None},
            "teacher_bias: length": lambda draw: {"teacher_bias": draw(100)},
            "teacher_softcap": lambda draw: {"teacher_softcap": 0.0},
            "mask: integers": lambda draw: {"mask": draw.integers(0, 2, 2, 7)},
            "mask: shape": lambda draw: {"mask": draw.exactly([True] * 14, torch.bool)},
            "beta: above": lambda draw: {"beta": 1.5},
            "beta: below": lambda draw: {"beta": -0.1},
            "temperature": lambda draw: {"temperature": 0.0},
        },
        realistic=Layer(lambda tokens: _case((tokens,), 576, 49_152)),
        model_sizes={
            "V 152K": _case((8192,), 2048, 151_936, return_entropy=True),
            "forward KL": _case((8192,), 2048, 151_936, beta=0.0, temperature=2.0),
            "reverse KL": _case((8192,), 2048, 151_936, beta=1.0),
            "capped": _case((8192,), 2304, 256_000, softcap=30.0, teacher_softcap=30.0),
        },
        constants=("teacher_hidden", "teacher_weight", "teacher_bias"),
        autocasts=True,
        rounds_logits=True,
    )
]
