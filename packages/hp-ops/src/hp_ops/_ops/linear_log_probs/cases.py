from typing import Any

import torch
from torch import Tensor

from hp_ops._conformance.cases import Case, Draw, Suite
from hp_ops._conformance.layer import Layer
from hp_ops._ops.linear_log_probs.op import linear_log_probs


def labelled_case(
    tokens: tuple[int, ...], width: int, classes: int, *, spread: float = 1.0, biased: bool = False, **options: Any
) -> Case:
    def build(draw: Draw) -> dict[str, Any]:
        labels = draw.integers(0, classes, *tokens)
        labels.view(-1)[1::4] = options.get("ignore_index", -100)
        weight = draw(classes, width, scale=spread * width**-0.5)
        arguments = {"hidden": draw(*tokens, width), "weight": weight, "labels": labels, **options}
        return {**arguments, "bias": draw(classes)} if biased else arguments

    return build


def _frozen_head(weight: Tensor, **arguments: Any) -> Any:
    """As under LoRA, where the forward's kernel also writes the gradient."""
    return linear_log_probs(weight=weight.detach(), **arguments)


_SUMS: dict[str, Any] = {"return_entropy": True, "metrics": ("mean_logits", "log_sum_sq_probs")}
_FROZEN_OPTIONS: dict[str, dict[str, Any]] = {
    "with entropy": {"return_entropy": True},
    "every sum": {"temperature": 0.7, **_SUMS},
    "capped, every sum": {"temperature": 0.7, "softcap": 30.0, **_SUMS},
}

SUITES = [
    Suite(
        "linear_log_probs",
        cases={
            "typical": labelled_case((2, 7), 24, 101, biased=True, temperature=0.7, **_SUMS),
            "plain": labelled_case((14,), 24, 101),
            "the likeliest": labelled_case((9,), 8, 3, ignore_index=0, metrics=("is_top1", "argmax")),
            "one token, one class": labelled_case((), 1, 1),
            "many classes": labelled_case((3,), 4, 4100, biased=True, **_SUMS),
            "several chunks": labelled_case((100,), 8, 270, biased=True, return_entropy=True),
            "confident": labelled_case((11,), 16, 300, spread=4.0, return_entropy=True),
            "capped": labelled_case(
                (14,), 8, 101, spread=4.0, biased=True, logit_scale=1.5, softcap=3.0, temperature=2.0, **_SUMS
            ),
            "few tokens": labelled_case((5,), 24, 101, biased=True, logit_scale=0.5, return_entropy=True),
            "all ignored": lambda draw: {
                **labelled_case((9,), 8, 30, **_SUMS)(draw),
                "labels": draw.exactly([-100] * 9, torch.int32),
            },
        },
        empty={"no tokens": labelled_case((2, 0), 8, 30, return_entropy=True, metrics=("mean_logits", "is_top1"))},
        invalid={
            "weight: width": lambda draw: {"weight": draw(101, 23)},
            "labels: shape": lambda draw: {"labels": draw.integers(0, 9, 14)},
            "temperature": lambda draw: {"temperature": 0.0},
            "return_entropy": lambda draw: {"return_entropy": "no"},
            "metrics: unknown": lambda draw: {"metrics": ("perplexity",)},
            "metrics: a string": lambda draw: {"metrics": "is_top1"},
        },
        realistic=Layer(lambda tokens: labelled_case((tokens,), 576, 49_152, return_entropy=True)),
        model_sizes={
            "V 152K": labelled_case((16384,), 4096, 151_936),
            "with entropy": labelled_case((8192,), 4096, 151_936, temperature=0.7, return_entropy=True),
            "capped, every sum": labelled_case((8192,), 3584, 256_000, softcap=30.0, **_SUMS),
        },
        private_sizes={
            f"frozen, {name}": (_frozen_head, labelled_case((8192,), 4096, 151_936, **options))
            for name, options in _FROZEN_OPTIONS.items()
        },
        autocasts=True,
        rounds_logits=True,
    )
]
