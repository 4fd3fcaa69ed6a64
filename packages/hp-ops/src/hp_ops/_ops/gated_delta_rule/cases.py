import functools
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from hp_ops._conformance.cases import Case, Draw, Suite
from hp_ops._conformance.layer import Layer


def rule_case(
    batch: int, length: int, heads: tuple[int, int] = (1, 1), sizes: tuple[int, int] = (16, 16), *,
    decay: float = 0.05, states: bool = True, normalize: bool = True, bounds: list[int] | None = None,
    by_feature: bool = False, **options: Any,
) -> Case:  # fmt: skip
    """`heads` and `sizes` are for keys, then values. g averages `-decay`: strong decay hides errors across chunks.

    With `by_feature`, g has a gate for each key feature, as in Kimi delta attention.
    """

    def build(draw: Draw) -> dict[str, Any]:
        keys, values = (batch, length, heads[0], sizes[0]), (batch, length, heads[1], sizes[1])
        sequences = batch if bounds is None else len(bounds) - 1
        gates = (*values[:3], sizes[0]) if by_feature else values[:3]
        return {
            "q": draw(*keys),
            "k": draw(*keys, scale=1.0 if normalize else sizes[0] ** -0.5),
            "v": draw(*values),
            "g": draw(*gates, dtype=torch.float32).sigmoid_().mul_(-2 * decay),
            "beta": draw(*values[:3]).sigmoid_(),
            "initial_state": draw(sequences, heads[1], *sizes) if states else None,
            "output_final_state": states,
            "use_qk_l2norm_in_kernel": normalize,
            "cu_seqlens": None if bounds is None else draw.exactly(bounds, torch.int32),
            **options,
        }

    return build


def repeating_case(
    length: int, *, keys: int = 1, noise: float = 0.0, rate: float = 0.99, decay: float = 0.001,
    queries: Literal["random", "repeat", "keys"] = "random", same_values: bool = False,
    sizes: tuple[int, int] = (32, 32), **options: Any,
) -> Case:  # fmt: skip
    """A few keys take turns, each time with `noise` added, and beta is `rate`. `options` are `rule_case`'s."""

    def build(draw: Draw) -> dict[str, Any]:
        arguments = rule_case(1, length, sizes=sizes, decay=decay, **options)(draw)

        def repeated(tensor: Tensor) -> Tensor:
            return tensor[:, torch.arange(length) % keys] + noise * tensor

        q, k, v = arguments["q"], repeated(arguments["k"]), arguments["v"]
        if not arguments["use_qk_l2norm_in_kernel"]:
            k = functional.normalize(k, dim=-1)
        return arguments | {
            "q": {"random": q, "repeat": repeated(q), "keys": k + noise * q}[queries],
            "k": k,
            "v": repeated(v) if same_values else v,
            "beta": torch.full_like(arguments["beta"], rate),
        }

    return build


def rule_suite(operator: str, *, by_feature: bool) -> Suite:
    case = functools.partial(rule_case, by_feature=by_feature)
    return Suite(
        operator,
        cases={
            "typical": case(1, 70, (1, 1), (24, 20)),
            "batch, grouped heads": case(2, 9, (2, 4), (8, 12)),
            "no states, no norm": case(1, 66, states=False, normalize=False, scale=0.7),
            "packed": case(1, 75, (1, 2), bounds=[0, 3, 3, 75]),
            "one feature": case(2, 5, (1, 2), (1, 1), normalize=False),
            "widest": case(1, 65, sizes=(256, 72)),
        },
        empty={"no tokens": case(2, 0), "no rows": case(0, 5), "no sequences": case(1, 0, bounds=[0])},
        invalid={
            "q: integers": lambda draw: {"q": draw.integers(0, 9, 1, 70, 1, 24)},
            "q: rank": lambda draw: {"q": draw(70, 1, 24)},
            "q: no features": lambda draw: {"q": draw(1, 70, 1, 0), "k": draw(1, 70, 1, 0)},
            "k: size": lambda draw: {"k": draw(1, 70, 1, 20)},
            "v: length": lambda draw: {"v": draw(1, 69, 1, 20)},
            "v: heads": lambda draw: {"q": draw(1, 70, 2, 24), "k": draw(1, 70, 2, 24)},
            "g: the other rule's": lambda draw: {"g": draw(1, 70, 1) if by_feature else draw(1, 70, 1, 24)},
            "beta: heads first": lambda draw: {"beta": draw(1, 1, 70)},
            "scale: not finite": lambda draw: {"scale": float("inf")},
            "initial_state: transposed": lambda draw: {"initial_state": draw(1, 1, 20, 24)},
            "initial_state: too few": lambda draw: {"cu_seqlens": draw.exactly([0, 3, 70])},
            "output_final_state: a tensor": lambda draw: {"output_final_state": draw(1, 1, 24, 20)},
            "cu_seqlens: floats": lambda draw: {"cu_seqlens": draw(2)},
            "cu_seqlens: a batch": case(2, 5, bounds=[0, 5]),
        },
        realistic=Layer(lambda tokens: case(1, tokens, (8, 8), (128, 128), states=False), tokens=2048),
        model_sizes={
            "K 64": case(1, 4096, (16, 16), (64, 64)),
            "K 128": case(1, 4096, (16, 32), (128, 128), states=False),
            "K 128, packed": case(1, 4096, (16, 32), (128, 128), states=False, bounds=[0, 1000, 4096]),
            "K 256": case(1, 4096, (16, 32), (256, 256)),
        },
        huge={"many rows": case(2**14 + 1, 64, (16, 16), (128, 128), states=False)},
        accumulates=True,
    )


SUITES = [rule_suite("chunk_gated_delta_rule", by_feature=False)]
