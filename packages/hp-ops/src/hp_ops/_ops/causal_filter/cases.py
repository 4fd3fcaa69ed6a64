from typing import Any

import torch

from hp_ops._conformance.cases import Case, Draw, Suite
from hp_ops._conformance.layer import Layer


def _conv(batch: int, length: int, width: int, taps: int, *, bias: bool = True, **options: Any) -> Case:
    return lambda draw: {
        "x": draw(batch, length, width),
        "weight": draw(taps, width, scale=0.5),
        "bias": draw(width) if bias else None,
        "activation": "silu",
        **options,
    }


def _packed(boundaries: list[int], width: int, taps: int, dtype: torch.dtype = torch.int32, **options: Any) -> Case:
    case = _conv(1, boundaries[-1], width, taps, **options)
    return lambda draw: {**case(draw), "cu_seqlens": draw.exactly(boundaries, dtype)}


def _from_conv1d(draw: Draw) -> dict[str, Any]:
    """Views of what `nn.Conv1d` takes and holds."""
    return {"x": draw(2, 24, 5).transpose(1, 2), "weight": draw(24, 1, 4).squeeze(1).T, "activation": "silu"}


def _aggregate(length: int, batch: int, width: int, taps: int = 3, *, masked: bool = True) -> Case:
    return lambda draw: {
        "input_tensor": draw(length, batch, width),
        "weight": draw(taps, width, scale=0.5),
        "mask": draw.integers(0, 4, batch, length, dtype=torch.bool) if masked else None,
    }


def _conv_layer(tokens: int) -> Case:
    return lambda draw: {"x": draw(1, tokens, 4096), "weight": draw(4096, 4, scale=0.5).T, "activation": "silu"}


SUITES = [
    Suite(
        "causal_conv1d",
        cases={
            "typical": _packed([0, 1, 1, 6], 40, 4),
            "a batch": _conv(3, 4, 24, 4),
            "views of a Conv1d's tensors": _from_conv1d,
            "no bias or activation": _conv(2, 3, 24, 2, bias=False, activation=None),
            "one element": _conv(1, 1, 1, 1),
            "shorter than the window": _conv(2, 2, 24, 4),
            "wider than the buffer": _conv(1, 2, 5003, 3),
            "long window": _packed([0, 2, 9], 24, 6, torch.int64),
            "long window, short rows": _conv(2, 3, 24, 9),
        },
        empty={
            "no rows": _conv(0, 3, 8, 4),
            "no tokens": _packed([0, 0], 8, 4),
            "no features": _conv(2, 3, 0, 4),
        },
        invalid={
            "x: integers": lambda draw: {"x": draw.integers(0, 9, 1, 6, 40)},
            "x: rank": lambda draw: {"x": draw(6, 40)},
            "weight: transposed": lambda draw: {"weight": draw(40, 4)},
            "weight: no taps": lambda draw: {"weight": draw(0, 40)},
            "bias: width": lambda draw: {"bias": draw(39)},
            "activation: unknown": lambda draw: {"activation": "relu"},
            "cu_seqlens: a batch of two": lambda draw: {"x": draw(2, 6, 40)},
            "cu_seqlens: floating": lambda draw: {"cu_seqlens": draw(3)},
            "cu_seqlens: rank": lambda draw: {"cu_seqlens": draw.exactly([[0, 6]])},
            "cu_seqlens: empty": lambda draw: {"cu_seqlens": draw.exactly([])},
        },
        realistic=Layer(_conv_layer),
        model_sizes={
            "H 8192, packed": _packed([0, 1000, 8192], 8192, 4, bias=False),
            "H 7168, bias": _conv(2, 4096, 7168, 4),
            "one token": _conv(1, 1, 2048, 4),
            "H 2048, long window": _packed([0, 1000, 4096], 2048, 5),
        },
        huge={"long": _conv(1, 2**19 + 1, 4096, 2, bias=False)},
    ),
    Suite(
        "aggregate_hidden",
        cases={
            "typical": _aggregate(4, 2, 40),
            "no mask": _aggregate(4, 2, 24, masked=False),
            "one token": _aggregate(1, 3, 24),
            "one tap": _aggregate(3, 2, 24, 1),
            "long window": _aggregate(6, 2, 24, 5),
        },
        empty={"no tokens": _aggregate(0, 2, 8), "no rows": _aggregate(3, 0, 8)},
        invalid={
            "input_tensor: rank": lambda draw: {"input_tensor": draw(4, 40)},
            "weight: width": lambda draw: {"weight": draw(3, 39)},
            "mask: sequence first": lambda draw: {"mask": draw.integers(0, 2, 4, 2, dtype=torch.bool)},
            "mask: integers": lambda draw: {"mask": draw.integers(0, 2, 2, 4)},
        },
        realistic=Layer(lambda tokens: _aggregate(tokens // 2, 2, 2048)),
        model_sizes={f"H {width}": _aggregate(4096, 2, width) for width in (384, 7168)},
        huge={"batch": _aggregate(2**16 + 1, 8, 4096)},
    ),
]
