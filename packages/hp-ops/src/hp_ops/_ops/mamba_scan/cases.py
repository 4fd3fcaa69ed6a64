from typing import Any

import torch

from hp_ops._conformance.cases import Case, Draw, Suite
from hp_ops._conformance.layer import Layer


def scan_case(
    batch: int, length: int, heads: tuple[int, int] = (2, 1), sizes: tuple[int, int] = (8, 16), *,
    decay: float = 0.05, states: bool = True, skip: bool = True,
) -> Case:  # fmt: skip
    """`heads` is H and G, and `sizes` is P and N. g averages `-decay`: strong decay hides errors across chunks."""

    def build(draw: Draw) -> dict[str, Any]:
        by_head, by_group = (batch, length, heads[0]), (batch, length, heads[1], sizes[1])
        return {
            "x": draw(*by_head, sizes[0]),
            "dt": draw(*by_head).sigmoid_(),
            "g": draw(*by_head, dtype=torch.float32).sigmoid_().mul_(-2 * decay),
            "b": draw(*by_group, scale=sizes[1] ** -0.5),
            "c": draw(*by_group),
            "skip": draw(heads[0]) if skip else None,
            "initial_state": draw(batch, heads[0], *sizes) if states else None,
            "output_final_state": states,
        }

    return build


SUITES = [
    Suite(
        "mamba_chunk_scan",
        cases={
            "typical": scan_case(1, 70, (4, 2), (6, 10)),
            "batch, no states, no skip": scan_case(2, 9, (3, 3), states=False, skip=False),
            "one feature": scan_case(2, 5, (1, 1), (1, 1)),
        },
        empty={"no tokens": scan_case(2, 0), "no rows": scan_case(0, 5)},
        invalid={
            "x: integers": lambda draw: {"x": draw.integers(0, 9, 1, 70, 4, 6)},
            "x: rank": lambda draw: {"x": draw(70, 4, 6)},
            "dt: heads first": lambda draw: {"dt": draw(1, 4, 70)},
            "g: one for each head": lambda draw: {"g": draw(4)},
            "b: groups": lambda draw: {"b": draw(1, 70, 3, 10), "c": draw(1, 70, 3, 10)},
            "c: size": lambda draw: {"c": draw(1, 70, 2, 6)},
            "skip: one for each feature": lambda draw: {"skip": draw(4, 6)},
            "initial_state: transposed": lambda draw: {"initial_state": draw(1, 4, 10, 6)},
            "output_final_state: a tensor": lambda draw: {"output_final_state": draw(1, 4, 6, 10)},
        },
        realistic=Layer(lambda tokens: scan_case(1, tokens, (16, 2), (64, 128), states=False)),
        accumulates=True,
    )
]
