from typing import Any

import torch

from hp_ops._conformance.cases import Case, Draw, Suite
from hp_ops._conformance.layer import Layer


def case(
    *tokens: int,
    n: int,
    width: int,
    gamma: bool = False,
    scale: float = 1.0,
    parameters: torch.dtype | None = None,
    **options: Any,
) -> Case:
    def arguments(draw: Draw) -> dict[str, Any]:
        return {
            "x": draw(*tokens, n, width, scale=scale),
            "phi": draw(n * (n + 2), n * width, scale=(n * width) ** -0.5, dtype=parameters),
            "alpha": draw(3, scale=0.3, shift=1.0, dtype=parameters),
            "bias": draw(n * (n + 2), dtype=parameters),
            "gamma": draw(n, width, scale=0.3, shift=1.0, dtype=parameters) if gamma else None,
            **options,
        }

    return arguments


SUITES = [
    Suite(
        "mhc_pre",
        cases={
            "typical": case(2, 2, n=4, width=24, gamma=True),
            "one element": case(n=1, width=1, norm_eps=0.5),
            "large epsilons": case(3, n=3, width=20, norm_eps=0.3, hc_eps=0.2),
            "eight streams, fp32 parameters": case(2, n=8, width=40, gamma=True, parameters=torch.float32),
            "large values": case(3, n=2, width=40, scale=300.0),
            "many tokens": case(67, n=2, width=8),
            "with Sinkhorn's iterations": case(2, n=4, width=128, gamma=True, sinkhorn_iters=20),
            "wider than the buffer": case(1, n=2, width=2100),
        },
        empty={"no tokens": case(2, 0, n=4, width=8, gamma=True)},
        invalid={
            "x: integers": lambda draw: {"x": draw.integers(0, 9, 2, 4, 24)},
            "x: no stream axis": lambda draw: {"x": draw(96)},
            "x: no features": lambda draw: {"x": draw(2, 4, 0), "phi": draw(24, 0), "gamma": None},
            "phi: transposed": lambda draw: {"phi": draw(96, 24)},
            "alpha: two entries": lambda draw: {"alpha": draw(2)},
            "bias: length": lambda draw: {"bias": draw(8)},
            "gamma: flat": lambda draw: {"gamma": draw(96)},
            "norm_eps: negative": lambda draw: {"norm_eps": -1.0},
            "sinkhorn_iters: negative": lambda draw: {"sinkhorn_iters": -1},
            "hc_eps: not finite": lambda draw: {"hc_eps": float("inf")},
        },
        realistic=Layer(lambda tokens: case(1, tokens, n=4, width=2048, parameters=torch.float32, sinkhorn_iters=20)),
        model_sizes={
            f"n {n}, D {width}": case(2, 4096, n=n, width=width, parameters=torch.float32)
            for n, width in ((4, 2048), (4, 7168), (6, 4096), (8, 7168))
        },
        huge={"many tokens": case(2**19 + 1, n=2, width=2048)},
    )
]
