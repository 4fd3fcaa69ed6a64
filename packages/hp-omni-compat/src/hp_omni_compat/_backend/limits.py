"""Omni's documented limits, as reasons to refuse a call. They hold over the shim too."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hp_omni_compat._backend.scalar_sink import scale_refusal
from hp_omni_compat._library import custom_ops
from hp_ops.backends import Chip, constant_when_compiled
from hp_ops.simulation import is_dry_run

_STREAMS = (4, 6, 8)
_HEADS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)


def refuse_aggregate_hidden(chip: Chip, input_tensor: Tensor, weight: Tensor, **_: Any) -> str | None:
    length, batch, width = input_tensor.shape
    return (
        _unavailable(chip, "npu_aggregate_hidden", "npu_aggregate_hidden_grad")
        or _not_one_half_dtype(input_tensor=input_tensor, weight=weight)
        or _not_among("a window K", weight.shape[0], (3,))
        or _outside("a batch B", batch, 1, 8)
        or _outside("a length S", length, 1, 32768)
        or _outside("a width H", width, 384, 24576)
    )


def refuse_mhc_pre(chip: Chip, x: Tensor, **_: Any) -> str | None:
    n, width = x.shape[-2:]
    name = "npu_manifold_constrained_hyper_connection_pre"
    return (
        _unavailable(chip, name, f"{name}_grad")
        or _not_one_half_dtype(x=x)
        or _not_among("a stream count n", n, _STREAMS)
        or _outside("a width D", width, 512, 16384)
        or _outside("a token count", x.numel() // (n * width), 1, 65536)
    )


def refuse_sinkhorn(chip: Chip, logits: Tensor, iters: int, **_: Any) -> str | None:
    return (
        _unavailable(chip, "npu_sinkhorn", "npu_sinkhorn_grad")
        or _not_among("a stream count n", logits.shape[-1], _STREAMS)
        or _outside("iters", iters, 1, 100)
    )


def refuse_mhc_post(chip: Chip, x: Tensor, residual: Tensor, num_stream: int, **_: Any) -> str | None:
    return (
        _unavailable(chip, "npu_ai_infra_manifold_constrained_hyper_connection_post", "npu_ai_infra_mhc_post_grad")
        or _not_one_half_dtype(x=x, residual=residual)
        or _not_among("a stream count n", num_stream, _STREAMS)
        or _outside("a width D", x.shape[-1], 384, 24576)
        or _outside("a token count", x.numel() // x.shape[-1], 1, 512 * 1024)
    )


def refuse_sparse_attention_with_sink(
    chip: Chip, query: Tensor, key_value: Tensor, sparse_indices: Tensor, scale: float, **_: Any
) -> str | None:
    return (
        _unavailable(chip, "npu_sparse_flash_attention_enhance", "npu_sparse_flash_attention_grad_enhance")
        or _not_one_half_dtype(query=query, key_value=key_value)
        or _not_among("a head size D", query.shape[3], (512,))
        or _not_among("a head count N", query.shape[1], _HEADS)
        or _outside("an index count K", sparse_indices.shape[2], 0, 8191)  # the sink takes the last of 8192
        or scale_refusal(scale, query.dtype)
    )


def _unavailable(chip: Chip, *names: str) -> str | None:
    if chip.is_ascend_other_than("A2", "A3"):
        return f"Omni's kernels run on A2 and A3 chips, not on the {chip.name}"
    return _missing_kernel(chip.device_type, names)


@constant_when_compiled
def _missing_kernel(device_type: str, names: tuple[str, ...]) -> str | None:
    if is_dry_run():
        return None
    for name in names:
        op = getattr(custom_ops(), name, None)
        if op is None:  # Omni can be built with a choice of its operators
            return f"this build of Omni has no torch.ops.custom.{name}"
        if device_type not in ("npu", "meta") and isinstance(op, torch._ops.OpOverloadPacket):
            key = torch._C._dispatch_key_for_device(device_type)
            if not torch._C._dispatch_has_computed_kernel_for_dispatch_key(op.default.name(), key):
                return f"Omni's kernels do not run on {device_type} tensors"
    return None


def _not_one_half_dtype(**tensors: Tensor) -> str | None:
    for half in (torch.float16, torch.bfloat16):
        if all(tensor.dtype == half for tensor in tensors.values()):
            return None
    found = " and ".join([str(tensor.dtype) for tensor in tensors.values()])
    return f"Omni takes {' and '.join(tensors)} in one dtype, float16 or bfloat16, not {found}"


def _not_among(what: str, value: int, choices: Sequence[int]) -> str | None:
    if any(value == choice for choice in choices):
        return None
    return f"Omni takes {what} of {' or '.join([str(choice) for choice in choices])}, not {value}"


def _outside(what: str, value: int, least: int, most: int) -> str | None:
    return None if least <= value <= most else f"Omni takes {what} of {least} to {most}, not {value}"
