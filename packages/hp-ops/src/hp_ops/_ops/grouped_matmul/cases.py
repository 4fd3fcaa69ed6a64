from typing import Any

import torch

from hp_ops._conformance.cases import Case, Draw, Suite
from hp_ops._conformance.layer import Layer


def _case(
    sizes: list[int], inner: int, outer: int, *, spare: int = 0, transposed: bool = False,
    dtype: torch.dtype = torch.int64,
) -> Case:  # fmt: skip
    def build(draw: Draw) -> dict[str, Any]:
        return {
            "x": draw(sum(sizes) + spare, inner),
            "weight": draw(len(sizes), outer, inner).mT if transposed else draw(len(sizes), inner, outer),
            "group_sizes": draw.exactly(sizes, dtype),
        }

    return build


def _layer(tokens: int) -> Case:
    """Spread unevenly over eight experts. The reference multiplies every row by each."""
    return _case([tokens * share // 32 for share in (1, 7, 3, 5)] * 2, 2048, 768, transposed=True)


SUITES = [
    Suite(
        "grouped_matmul",
        cases={
            "typical": _case([5, 0, 9, 1], 24, 40),
            "as Transformers stores it": _case([3, 8, 2], 32, 16, transposed=True, dtype=torch.int32),
            "one element": _case([1], 1, 1),
            "empty groups": _case([162, 0, 2577, 446, 0, 83], 16, 8),
            "every group empty": _case([0, 0, 0], 16, 8, spare=4),
            "rows past the last group": _case([2, 3], 16, 8, spare=6),
        },
        empty={
            "no rows": _case([0, 0], 8, 4),
            "no inputs": _case([1, 2], 0, 4),
            "no outputs": _case([1, 2], 8, 0),
            "no groups": _case([], 8, 4, spare=3),
        },
        invalid={
            "x: rank": lambda draw: {"x": draw(1, 15, 24)},
            "weight: transposed": lambda draw: {"weight": draw(4, 40, 24)},
            "group_sizes: length": lambda draw: {"group_sizes": draw.exactly([5, 10])},
            "group_sizes: floating": lambda draw: {"group_sizes": draw(4)},
            "group_sizes: a list": lambda draw: {"group_sizes": [5, 0, 9, 1]},
        },
        realistic=Layer(_layer),
        autocasts=True,
    )
]
