import torch

from hp_ops._conformance.cases import Case, Draw, Suite
from hp_ops._conformance.layer import Layer


def _permute(tokens: int, width: int, *routes: int, experts: int = 5, dtype: torch.dtype = torch.int64) -> Case:
    return lambda draw: {
        "tokens": draw(tokens, width),
        "indices": draw.integers(0, experts, tokens, *routes, dtype=dtype),
    }


def _shuffle(draw: Draw, count: int, dtype: torch.dtype) -> torch.Tensor:
    return draw.integers(0, 5, count).argsort(stable=True).to(dtype)


def _unpermute(
    tokens: int, width: int, routes: int | None, probs: torch.dtype | None = None, dtype: torch.dtype = torch.int32
) -> Case:
    count = tokens if routes is None else tokens * routes
    return lambda draw: {
        "permuted_tokens": draw(count, width),
        "sorted_indices": _shuffle(draw, count, dtype),
        "probs": None if routes is None else draw(tokens, routes, dtype=probs),
    }


SUITES = [
    Suite(
        "moe_token_permute",
        cases={
            "typical": _permute(6, 72, 3),
            "one route": _permute(7, 40, dtype=torch.int32),
            "one element": _permute(1, 1, 1),
            "one expert": _permute(5, 24, 2, experts=1),
            "wider than the buffer": _permute(3, 20011, 2),
        },
        empty={"no tokens": _permute(0, 8, 2), "no features": _permute(3, 0, 2), "no routes": _permute(3, 8, 0)},
        invalid={
            "tokens: rank": lambda draw: {"tokens": draw(1, 6, 72)},
            "indices: floating": lambda draw: {"indices": draw(6, 3)},
            "indices: tokens": lambda draw: {"indices": draw.integers(0, 5, 5, 3)},
        },
        realistic=Layer(lambda tokens: _permute(tokens, 2048, 8, experts=128)),
        model_sizes={
            f"H {width}": _permute(4096, width, routes) for width, routes in ((2048, 8), (4096, 6), (7168, 8))
        },
        huge={"H 7168": _permute(2**18 + 2**16, 7168, 2)},
    ),
    Suite(
        "moe_token_unpermute",
        cases={
            "typical": _unpermute(6, 72, 3),
            "no probs": _unpermute(7, 40, None, dtype=torch.int64),
            "fp32 probs": _unpermute(5, 24, 2, torch.float32),
            "one element": _unpermute(1, 1, 1),
            "wider than the buffer": _unpermute(3, 20011, 2),
        },
        empty={"no tokens": _unpermute(0, 8, 2), "no features": _unpermute(3, 0, 2), "no routes": _unpermute(3, 8, 0)},
        invalid={
            "permuted_tokens: rank": lambda draw: {"permuted_tokens": draw(6, 3, 72)},
            "sorted_indices: length": lambda draw: {"sorted_indices": _shuffle(draw, 17, torch.int32)},
            "sorted_indices: floating": lambda draw: {"sorted_indices": draw(18)},
            "probs: count": lambda draw: {"probs": draw(6, 2)},
            "probs: rank": lambda draw: {"probs": draw(18)},
        },
        realistic=Layer(lambda tokens: _unpermute(tokens, 2048, 8)),
        model_sizes={
            "H 2048": _unpermute(4096, 2048, 8),
            "H 4096": _unpermute(4096, 4096, 6, torch.float32),
            "H 7168": _unpermute(4096, 7168, 8, torch.float32),
            "no probs": _unpermute(4096, 4096, None),
        },
        huge={"H 7168": _unpermute(2**18 + 2**16, 7168, 2)},
    ),
]
