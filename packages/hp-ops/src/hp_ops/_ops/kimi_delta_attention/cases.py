import functools
from dataclasses import replace
from typing import Any

import torch

from hp_ops._conformance.cases import Draw
from hp_ops._ops.gated_delta_rule import cases

rule_case = functools.partial(cases.rule_case, by_feature=True)
repeating_case = functools.partial(cases.repeating_case, by_feature=True)


def _many_rows(draw: Draw) -> dict[str, Any]:
    """g is drawn apart, because `rule_case` would write all of it."""
    arguments = cases.SUITES[0].huge["many rows"](draw)
    return arguments | {"g": draw(*arguments["k"].shape, dtype=torch.float32)}


SUITES = [
    replace(
        cases.rule_suite("chunk_kimi_delta_attention", by_feature=True),
        # A chunk takes the interpreter twice as long as the gated delta rule's, so these cases have fewer.
        cases={
            "typical": rule_case(1, 70, (1, 1), (24, 20)),
            "grouped heads": rule_case(1, 9, (2, 4), (8, 12)),
            "no states, no norm": rule_case(1, 9, states=False, normalize=False, scale=0.7),
            "packed": rule_case(1, 75, bounds=[0, 3, 3, 75]),
            "batch, one feature": rule_case(2, 5, sizes=(1, 1), normalize=False),
            "widest": rule_case(1, 40, sizes=(256, 72)),
        },
        huge={"many rows": _many_rows},
    )
]
