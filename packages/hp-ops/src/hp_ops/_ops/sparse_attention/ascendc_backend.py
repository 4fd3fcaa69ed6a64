"""Huawei has one kernel for attention with a window, and another for attention without one."""

from typing import Any

from torch import Tensor

from hp_ops._core.chips import Chip
from hp_ops._core.vendor import a2_kernel_refusal, load_torch_npu
from hp_ops._ops.sparse_attention import ascendc_latent, ascendc_windowed

load = load_torch_npu

_HEADS = (1, 2, 4, 8, 16, 32, 64, 128)


def _kernel(window_key_value: Tensor | None, **_: Any) -> Any:
    return ascendc_latent if window_key_value is None else ascendc_windowed


def refuse_sparse_attention_with_sink(chip: Chip, **call: Any) -> str | None:
    kernel, query = _kernel(**call), call["query"]
    reason = a2_kernel_refusal(chip, kernel.OP, query, call["key_value"], call["window_key_value"])
    if reason is not None:
        return reason
    if query.shape[1] not in _HEADS:
        return f"its kernel takes a number of heads that is a power of two, up to 128, not {query.shape[1]}"
    if call["scale"] <= 0:
        return f"its kernel takes a scale above 0, not {call['scale']}"
    if call["sparse_indices"] is not None and not call["full_lists"]:
        return "its kernel does not look for padding, so it takes sparse_indices only with full_lists"
    return kernel.refusal(**call)  # type: ignore[no-any-return]


def avoid_sparse_attention_with_sink(query: Tensor, window_key_value: Tensor | None, **_: Any) -> str | None:
    if window_key_value is not None and query.shape[2] < ascendc_windowed.WINDOW:
        return "its kernel plans each call on the slow AI CPU, which a few queries do not repay"
    return None


def sparse_attention_with_sink(**call: Any) -> Tensor:
    out: Tensor = _kernel(**call).attend(**call)
    return out
