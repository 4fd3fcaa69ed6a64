"""The calls that torch's scaled-dot-product attention serves with a fused kernel, in memory linear in the sequence."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from hp_ops._core.device_kind import device_kind
from hp_ops._core.host_matmul import multiplies_slowly
from hp_ops._core.layout import unit_stride

_CPU_TAKES_GROUPS = torch.__version__ >= "2.9"


def fused_sdpa(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float, window: int | None
) -> Tensor | None:
    """The result, or None where torch would keep the scores, need a mask as large, or crawl. `mask` has four axes."""
    # The CPU kernel scales after masking, so a scale of zero or less gives NaN.
    if query.numel() == 0 or value.numel() == 0 or scale <= 0:
        return None
    if query.shape[2] == 1:
        return _one_query(query, key, value, mask, scale, window)
    # torch's causal mask starts at the top left.
    if window is not None or (causal and query.shape[2] != key.shape[2]) or multiplies_slowly(query):
        return None
    if mask is None:
        return _call(query, key, value, None, causal, scale)
    return _padded_on_cpu(query, key, value, mask, causal, scale)


def _padded_on_cpu(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, causal: bool, scale: float
) -> Tensor | None:
    """The CPU kernel takes a mask of keys together with `causal`, which torch's public function does not promise."""
    if query.device.type != "cpu" or device_kind(query.device) != "cpu" or mask.shape[1:] != (1, 1, key.shape[2]):
        return None
    if not _has_fused_kernel(query, value, query.shape[1] != key.shape[1]):
        return None
    bias = torch.full_like(mask, -torch.inf, dtype=query.dtype, memory_format=torch.contiguous_format)
    out: Tensor = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
        unit_stride(query), unit_stride(key), unit_stride(value), 0.0, causal,
        attn_mask=bias.masked_fill_(mask, 0), scale=scale,
    )[0]  # fmt: skip
    return out


def _one_query(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, window: int | None
) -> Tensor | None:
    """A decoding step. The heads of a group go in as the queries of one head, which reads its cache once."""
    batch, heads, _, features = query.shape
    recent = slice(None if window is None else -window, None)
    query = query.reshape(batch, key.shape[1], -1, features)
    key, value, blind = key[:, :, recent], value[:, :, recent], None
    if mask is not None:
        # torch_npu's kernel takes a mask of the scores' own shape, and torch_npu expands most others itself.
        mask = mask[..., recent].expand(batch, heads, 1, key.shape[2]).reshape(*query.shape[:3], key.shape[2])
        # Kernels disagree on what a row with no visible key gives, so they get none.
        blind = ~mask.any(-1, keepdim=True)
        mask = mask | blind
    out = _call(query, key, value, mask, False, scale)
    if out is None:
        return None
    return (out if blind is None else out.masked_fill(blind, 0)).reshape(batch, heads, 1, -1)


def _call(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Tensor | None:
    grouped = False
    if query.shape[1] != key.shape[1]:  # under torch.compile only a branch turns a symbolic comparison into a bool
        grouped = True
    if not _has_fused_kernel(query, value, grouped):
        return None
    query, key, value = unit_stride(query), unit_stride(key), unit_stride(value)
    return scaled_dot_product_attention(query, key, value, mask, is_causal=causal, scale=scale, enable_gqa=grouped)


def _has_fused_kernel(query: Tensor, value: Tensor, grouped: bool) -> bool:
    """By rule, because torch's own answer is wrong for fake tensors and unavailable for a simulated device."""
    device_type, features, value_features = device_kind(query.device), query.shape[3], value.shape[3]
    if device_type == "cpu":
        return features == value_features and (_CPU_TAKES_GROUPS or not grouped)
    if query.dtype == torch.float64:
        return False
    if device_type == "npu":  # what torch_npu hands to npu_fusion_attention, and that accepts
        if value_features != features and torch.compiler.is_compiling():  # that op's shape rule may be wrong
            return False
        return value_features <= features <= 512 and query.shape[1] <= 256
    if device_type != "cuda" or features % 8 or value_features % 8:
        return False
    # The memory-efficient kernel takes no grouped heads. Flash attention does.
    return not grouped or (query.dtype != torch.float32 and features == value_features and features <= 256)
