"""The self-check's cases: shorter and fewer sequences, with the same width and taps."""

from typing import Any

from hp_ops._self_check.operand import Operand, boundaries, few, integers, normal


def causal_conv1d(tokens: int, x: Operand, weight: Operand, cu_seqlens: Operand | None, **_: Any) -> dict[str, Any]:
    length = few(x.shape[1], tokens // 4)
    return {
        "x": x.resized(few(x.shape[0], 2), length, x.shape[2]),
        "weight": weight.filled(normal(0.5)),
        "cu_seqlens": boundaries(cu_seqlens, length),
    }


def aggregate_hidden(tokens: int, input_tensor: Operand, weight: Operand, mask: Operand | None) -> dict[str, Any]:
    length, batch = few(input_tensor.shape[0], tokens // 4), few(input_tensor.shape[1], 2)
    return {
        "input_tensor": input_tensor.resized(length, batch, input_tensor.shape[2]),
        "weight": weight.filled(normal(0.5)),
        "mask": mask and mask.resized(batch, length, values=integers(0, 4)),
    }
