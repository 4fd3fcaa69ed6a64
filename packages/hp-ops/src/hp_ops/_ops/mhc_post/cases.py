from typing import Any

import torch

from hp_ops._conformance.cases import Case, Draw, Suite
from hp_ops._conformance.layer import Layer


def case(*tokens: int, n: int, width: int, coefficients: torch.dtype | None = None) -> Case:
    """The entries of h_res are independent, so it is nowhere near its transpose."""

    def arguments(draw: Draw) -> dict[str, Any]:
        return {
            "x": draw(*tokens, width),
            "residual": draw(*tokens, n * width),
            "h_post": draw(*tokens, n, dtype=coefficients),
            "h_res": draw(*tokens, n, n, dtype=coefficients),
            "num_stream": n,
        }

    return arguments


def unmixed(*tokens: int, n: int, width: int) -> Case:
    return lambda draw: {**case(*tokens, n=n, width=width)(draw), "h_res": None}


SUITES = [
    Suite(
        "mhc_post",
        cases={
            "typical": case(2, 3, n=4, width=40),
            "one element": case(n=1, width=1),
            "three streams, fp32 coefficients": case(5, n=3, width=100, coefficients=torch.float32),
            "eight streams": case(1, 2, n=8, width=600),
            "no matrix": unmixed(2, 5, n=3, width=600),
            "wider than the buffer": case(1, 1, n=2, width=20011),
        },
        empty={"no tokens": case(2, 0, n=4, width=8), "no features": case(1, 3, n=4, width=0)},
        invalid={
            "x: integers": lambda draw: {"x": draw.integers(0, 9, 2, 3, 40)},
            "x: scalar": lambda draw: {"x": draw()},
            "residual: streams on an axis of their own": lambda draw: {"residual": draw(2, 3, 4, 40)},
            "h_post: tokens": lambda draw: {"h_post": draw(1, 3, 4)},
            "h_res: flat": lambda draw: {"h_res": draw(2, 3, 16)},
            "num_stream: zero": lambda draw: {"num_stream": 0},
            "num_stream: not an integer": lambda draw: {"num_stream": 4.0},
        },
        realistic=Layer(lambda tokens: case(1, tokens, n=4, width=2048, coefficients=torch.float32)),
        model_sizes={
            **{
                f"n {n}, D {width}": case(2, 4096, n=n, width=width, coefficients=torch.float32)
                for n, width in ((4, 2048), (4, 7168), (8, 7168), (16, 7168))
            },
            "Qwen4": unmixed(2, 4096, n=4, width=2048),
        },
        huge={"many tokens": case(2**21 + 1, n=4, width=256)},
    )
]
