from hp_ops._conformance.cases import Case, Suite
from hp_ops._conformance.layer import Layer


def _case(*shape: int, scale: float = 2.0) -> Case:
    return lambda draw: {"x": draw(*shape), "gate": draw(*shape, scale=scale)}


SUITES = [
    Suite(
        "gated_mean",
        cases={
            "typical": _case(2, 3, 4, 40),
            "one element": _case(1, 1),
            "three streams, many tokens": _case(70, 3, 100),
            "saturated gates": _case(3, 4, 40, scale=30.0),
            "wider than the buffer": _case(1, 2, 9001),
        },
        empty={"no tokens": _case(2, 0, 4, 8), "no features": _case(3, 4, 0)},
        invalid={
            "x: integers": lambda draw: {"x": draw.integers(0, 9, 2, 3, 4, 40)},
            "x: one axis": _case(40),
            "x: no streams": _case(3, 0, 40),
            "gate: would broadcast": lambda draw: {"gate": draw(2, 3, 4, 1)},
        },
        realistic=Layer(lambda tokens: _case(1, tokens, 4, 2048)),
        model_sizes={f"n {n}, D {width}": _case(2, 4096, n, width) for n, width in ((4, 2048), (8, 7168))},
        huge={"many tokens": _case(2**21 + 1, 4, 256)},
    )
]
