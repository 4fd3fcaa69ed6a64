"""Detects a CPU without half-precision instructions, where a matrix product is up to 100 times slower than in fp32."""

import torch

from hp_ops._core.device_kind import device_kind

_PROBES = {torch.bfloat16: "_is_mkldnn_bf16_supported", torch.float16: "_is_mkldnn_fp16_supported"}
_SLOW_DTYPES = tuple(dtype for dtype, probe in _PROBES.items() if not getattr(torch.ops.mkldnn, probe, lambda: False)())


def multiplies_slowly(matrix: torch.Tensor) -> bool:
    return matrix.dtype in _SLOW_DTYPES and device_kind(matrix.device) == "cpu"
