"""Which of torch's CUDA kernels serves a call that `scaled_dot_product_attention` would not serve well."""

import math
from itertools import pairwise

import torch
from torch import Tensor

from hp_ops._core.compiling import constant_when_compiled
from hp_ops._core.device_kind import device_kind
from hp_ops._core.kernel_op import is_under_func_transform
from hp_ops._core.packing import host_boundaries, safe_boundaries
from hp_ops._core.simulation import current_simulation, is_dry_run
from hp_ops._ops.attention.cuda_kernels import ALIGNMENT, Flash, MemoryEfficient, aligned, memory_efficient_packed
from hp_ops._ops.attention.platform_kernel import Operands, attend

# A larger bias is left to the tiles, whose memory is linear in the sequence.
_MAX_BIAS_ELEMENTS = 1 << 30
# Batch rows, heads and packed sequences each take an axis of a CUDA grid.
_MAX_GRID = 65_535
# The flash kernel starts blocks for the longest length in every sequence, and those past a sequence's end return at
# once. Up to this many sequences the token count stands for that length, which saves waiting for the device.
_MAX_UNREAD_SEQUENCES = 64


@constant_when_compiled
def enabled_kernels(device: torch.device) -> tuple[bool, bool]:
    """Whether the flash kernel and the memory-efficient one can run. ROCm's and older GPUs' have other limits."""
    if current_simulation() is not None:
        runs = is_dry_run() or device.type != "cpu"
        return runs, runs
    if torch.version.hip is not None or torch.cuda.get_device_capability(device) < (8, 0):
        return False, False
    switches = torch.backends.cuda
    flash = switches.is_flash_attention_available() and switches.flash_sdp_enabled()
    return flash, switches.mem_efficient_sdp_enabled()


def cuda_attention(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, mask: Tensor | None, cu_seqlens: Tensor | None,
    causal: bool, scale: float, window: int | None,
) -> Tensor | None:  # fmt: skip
    """The result, or None where neither kernel serves. `mask` has four axes."""
    if device_kind(query.device) != "cuda" or is_under_func_transform() or scale <= 0:
        return None
    if not _within_shared_limits(query, value, cu_seqlens):
        return None
    has_flash, has_memory_efficient = enabled_kernels(query.device)
    if has_flash and mask is None and _within_flash_limits(query, value):
        return _flash((query, key, value), sinks, cu_seqlens, causal, scale, window)
    if not has_memory_efficient:
        return None
    if cu_seqlens is None:
        kernel = MemoryEfficient(causal, scale, window)
        if math.prod(kernel.bias_shape(query, key, mask)) > max(
            _MAX_BIAS_ELEMENTS, 0 if mask is None else mask.numel()
        ):
            return None
        return attend(kernel, _aligned(query, key, value), sinks, mask)
    # This kernel's scratch grows with the longest length, so that must be read, which would break a graph.
    if sinks is not None or mask is not None or window is not None or torch.compiler.is_compiling():
        return None
    boundaries = sorted(set(host_boundaries(cu_seqlens, query.shape[2])))
    nonempty = torch.tensor(boundaries, dtype=torch.int32, device="cpu").to(query.device, non_blocking=True)
    return memory_efficient_packed(_aligned(query, key, value), nonempty, _longest(boundaries), causal, scale)


def _within_shared_limits(query: Tensor, value: Tensor, cu_seqlens: Tensor | None) -> bool:
    batch, heads, queries, features = query.shape
    sequences = batch if cu_seqlens is None else cu_seqlens.shape[0] - 1
    return (
        query.dtype != torch.float64
        and queries > 1  # a decoding step is a single tile
        and value.numel() > 0
        and features % ALIGNMENT == 0
        and value.shape[3] % ALIGNMENT == 0
        and 0 < sequences <= _MAX_GRID
        and 0 < heads <= _MAX_GRID
    )


def _within_flash_limits(query: Tensor, value: Tensor) -> bool:
    features = query.shape[3]
    return (
        query.dtype != torch.float32
        and value.shape[3] <= features <= 256
        and not 192 < features <= 224  # sm_86 and sm_89 have no backward for these
        and query.shape[2] <= value.shape[2]  # it drops a window wider than the keys, though earlier queries need it
    )


def _flash(
    operands: Operands, sinks: Tensor | None, cu_seqlens: Tensor | None, causal: bool, scale: float, window: int | None
) -> Tensor:
    query, key, value = operands
    (tokens, features), value_features = query.shape[2:], value.shape[3]
    if value_features < features:  # the kernel has one width for all three
        value = torch.nn.functional.pad(value, (0, features - value_features))
    longest = tokens if cu_seqlens is None else _length_bound(cu_seqlens, tokens)
    rule = None if cu_seqlens is None else safe_boundaries(cu_seqlens, tokens).to(query.device, non_blocking=True)
    out = attend(Flash(causal, scale, window, longest), _aligned(query, key, value), sinks, rule)
    return out[..., :value_features] if value_features < features else out


def _length_bound(cu_seqlens: Tensor, tokens: int) -> int:
    """No sequence is longer. It is at least 2, because the kernel takes 1 to mean that none is empty either."""
    if torch.compiler.is_compiling() or cu_seqlens.shape[0] - 1 <= _MAX_UNREAD_SEQUENCES:
        return tokens
    return max(_longest(host_boundaries(cu_seqlens, tokens)), 2)


def _longest(boundaries: list[int]) -> int:
    return max(end - start for start, end in pairwise(boundaries))


def _aligned(query: Tensor, key: Tensor, value: Tensor) -> Operands:
    return aligned(query), aligned(key), aligned(value)
