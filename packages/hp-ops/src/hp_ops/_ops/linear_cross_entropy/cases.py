import torch

from hp_ops._conformance.cases import Suite
from hp_ops._conformance.layer import Layer
from hp_ops._ops.linear_log_probs.cases import labelled_case as _case

SUITES = [
    Suite(
        "linear_cross_entropy",
        cases={
            "typical": _case((2, 7), 24, 101, biased=True),
            "sum": _case((9,), 24, 101, reduction="sum"),
            "none": _case((2, 7), 24, 101, reduction="none"),
            "a real class is ignored": _case((9,), 8, 3, ignore_index=0),
            "with accuracy": _case((2, 7), 24, 3, return_accuracy=True),
            "one token, one class": _case((), 1, 1),
            "many classes": _case((5,), 16, 9001),
            "many tokens": _case((1030,), 8, 17, reduction="none"),
            "confident": _case((11,), 16, 300, spread=8.0),
            "several chunks": _case((400,), 8, 17, biased=True),
            "scaled": _case((14,), 24, 101, logit_scale=0.25),
            "capped": _case((14,), 24, 101, spread=4.0, biased=True, logit_scale=1.5, softcap=3.0),
            "a cap out of reach": _case((14,), 24, 101, softcap=1e4),
            "capped, none": _case((200,), 8, 17, biased=True, logit_scale=2, softcap=2, reduction="none"),
            "few tokens": _case((5,), 24, 101, biased=True, logit_scale=0.5),
            "few tokens, none": _case((5,), 24, 101, biased=True, reduction="none"),
            "all of many ignored": lambda draw: {**_case((9,), 8, 30)(draw), "labels": draw.exactly([-100] * 9)},
            "int32 labels": lambda draw: {
                **_case((9,), 8, 30)(draw),
                "labels": draw.integers(0, 30, 9, dtype=torch.int32),
            },
            "all ignored": lambda draw: {**_case((3,), 8, 30)(draw), "labels": draw.exactly([-100] * 3)},
        },
        empty={
            "sum": _case((0,), 8, 30, reduction="sum"),
            "mean": _case((2, 0), 8, 30),
            "with accuracy": _case((0,), 8, 30, return_accuracy=True),
        },
        invalid={
            "weight: width": lambda draw: {"weight": draw(101, 23)},
            "weight: no classes": lambda draw: {"weight": draw(0, 24)},
            "labels: shape": lambda draw: {"labels": draw.integers(0, 9, 14)},
            "labels: floats": lambda draw: {"labels": draw(2, 7)},
            "bias: length": lambda draw: {"bias": draw(100)},
            "logit_scale": lambda draw: {"logit_scale": 0.0},
            "softcap": lambda draw: {"softcap": -1.0},
            "ignore_index": lambda draw: {"ignore_index": None},
            "reduction": lambda draw: {"reduction": "batchmean"},
            "return_accuracy": lambda draw: {"return_accuracy": "no"},
        },
        realistic=Layer(lambda tokens: _case((tokens,), 576, 49_152)),
        model_sizes={
            "V 152K": _case((16384,), 4096, 151_936),
            "capped": _case((8192,), 3584, 256_000, softcap=30.0),
        },
        autocasts=True,
        rounds_logits=True,
    )
]
