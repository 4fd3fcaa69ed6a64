from typing import Any

import torch

from hp_ops._conformance.cases import Case, Suite
from hp_ops._conformance.layer import Layer


def _case(*tokens: int, n: int, scale: float = 1.0, dtype: torch.dtype | None = None, **options: Any) -> Case:
    return lambda draw: {"logits": draw(*tokens, n, n, scale=scale, dtype=dtype), **options}


SUITES = [
    Suite(
        "sinkhorn",
        cases={
            "typical": _case(2, 5, n=4, iters=3),
            "twenty iterations": _case(7, n=4),
            "whole fours after the first": _case(3, n=4, iters=9),
            "one iteration": _case(3, n=8, iters=1),
            "one element": _case(n=1, iters=2),
            "large eps": _case(3, n=6, iters=3, eps=0.1),
            "no eps": _case(3, n=3, iters=3, eps=0.0),
            "nearly a permutation": _case(40, n=4, scale=30.0),
            "many tokens": _case(301, n=4, iters=2),
        },
        empty={"no tokens": _case(2, 0, n=4), "no streams": _case(3, n=0)},
        invalid={
            "logits: integers": lambda draw: {"logits": draw.integers(0, 9, 2, 4, 4)},
            "logits: not square": lambda draw: {"logits": draw(2, 4, 3)},
            "logits: flat": lambda draw: {"logits": draw(16)},
            "iters: zero": lambda draw: {"iters": 0},
            "iters: not an integer": lambda draw: {"iters": 2.5},
            "eps: negative": lambda draw: {"eps": -1e-6},
        },
        realistic=Layer(lambda tokens: _case(1, tokens, n=4, dtype=torch.float32)),
        model_sizes={f"n {n}": _case(2, 4096, n=n, dtype=torch.float32) for n in (1, 4, 8)},
        huge={"many tokens": _case(2**25 + 1, n=8, iters=1)},
    )
]
