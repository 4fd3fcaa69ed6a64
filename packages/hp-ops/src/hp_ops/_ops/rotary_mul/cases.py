from typing import Any

from hp_ops._conformance.cases import Case, Draw, Suite
from hp_ops._conformance.layer import Layer


def _case(x: tuple[int, ...], table: tuple[int, ...], mode: str = "half") -> Case:
    # Unrelated tables: real ones repeat each angle, which would hide a pair read from the wrong half.
    return lambda draw: {"x": draw(*x), "cos": draw(*table), "sin": draw(*table), "rotary_mode": mode}


def _layer(tokens: int) -> Case:
    return lambda draw: {
        "x": draw(1, tokens, 32, 128).transpose(1, 2),
        "cos": draw(1, 1, tokens, 64).repeat(1, 1, 1, 2),
        "sin": draw(1, 1, tokens, 64).repeat(1, 1, 1, 2),
    }


def _pair(case: Case, key: tuple[int, ...]) -> Case:
    """The case's x as the query, and a key with its heads after its positions in memory, as models have it."""

    def build(draw: Draw) -> dict[str, Any]:
        arguments = case(draw)
        return {"query": arguments.pop("x"), "key": draw(key[0], key[2], key[1], key[3]).transpose(1, 2), **arguments}

    return build


SUITES = [
    Suite(
        "rotary_mul",
        cases={
            "typical": _case((2, 3, 7, 24), (1, 1, 7, 24)),
            "a table for each row": _case((2, 3, 7, 24), (2, 1, 7, 24)),
            "heads after positions": _case((2, 70, 3, 16), (70, 1, 16)),
            "nothing broadcast": _case((2, 3, 4, 6), (2, 3, 4, 6), "interleave"),
            "interleave": _case((2, 3, 7, 24), (7, 24), "interleave"),
            "partial": _case((2, 2, 5, 80), (2, 1, 5, 20)),
            "partial interleave": _case((5, 3, 81), (5, 1, 20), "interleave"),
            "many heads": _case((3, 23, 2, 8), (2, 8)),
            "one position": _case((5, 2, 1, 128), (128,)),
            "one pair": _case((2,), (2,)),
            "five axes": _case((2, 3, 2, 4, 8), (3, 1, 4, 8)),
            "wider than the buffer": _case((2, 10_006), (10_006,)),
            "wider, interleave": _case((2, 10_006), (2, 10_006), "interleave"),
        },
        empty={"no positions": _case((2, 3, 0, 8), (0, 8)), "no batch": _case((0, 3, 4, 8), (1, 1, 4, 8))},
        invalid={
            "cos: odd width": lambda draw: {"cos": draw(7, 23), "sin": draw(7, 23)},
            "cos: too wide": lambda draw: {"cos": draw(7, 26), "sin": draw(7, 26)},
            "cos: other length": lambda draw: {"cos": draw(8, 24), "sin": draw(8, 24)},
            "cos: more axes": lambda draw: {"cos": draw(1, 1, 1, 7, 24), "sin": draw(1, 1, 1, 7, 24)},
            "sin: other shape": lambda draw: {"sin": draw(2, 1, 7, 24)},
            "rotary_mode": lambda draw: {"rotary_mode": "quarter"},
        },
        realistic=Layer(_layer),
        model_sizes={
            "D 128": _case((2, 32, 4096, 128), (2, 1, 4096, 128)),
            "64 of D 256": _case((2, 16, 4096, 256), (4096, 64)),
            "interleave, 64": _case((2, 128, 4096, 64), (4096, 64), "interleave"),
            "D 16384": _case((2, 2, 64, 16384), (64, 16384)),
        },
        huge={"a million positions": _case((1, 17, 2**20, 128), (2**20, 128))},
        frozen_when_huge=("cos", "sin"),
    ),
    Suite(
        "rotary_mul_qk",
        cases={
            "typical": _pair(_case((2, 4, 7, 24), (1, 1, 7, 24)), (2, 2, 7, 24)),
            "more keys, partial interleave": _pair(_case((2, 1, 5, 32), (2, 1, 5, 20), "interleave"), (2, 35, 5, 21)),
            "other ranks": _pair(_case((2, 1, 2, 3, 8), (3, 8)), (1, 1, 3, 8)),
        },
        empty={"no positions": _pair(_case((2, 3, 0, 8), (0, 8)), (2, 1, 0, 8))},
        invalid={
            "key: other length": lambda draw: {"key": draw(2, 2, 8, 24)},
            "query: too narrow": lambda draw: {"query": draw(2, 4, 7, 22)},
        },
        realistic=Layer(lambda tokens: _pair(_layer(tokens), (1, 8, tokens, 128))),
        model_sizes={
            "D 128": _pair(_case((2, 32, 4096, 128), (2, 1, 4096, 128)), (2, 8, 4096, 128)),
            "interleave, one key head": _pair(_case((2, 128, 4096, 64), (4096, 64), "interleave"), (2, 1, 4096, 64)),
        },
        frozen_when_huge=("cos", "sin"),
    ),
]
