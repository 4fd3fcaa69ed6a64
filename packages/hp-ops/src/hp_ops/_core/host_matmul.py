"""How fast this CPU multiplies half-precision matrices. Without a library for them it is up to 100 times slower."""

import torch

from hp_ops._core.device_kind import device_kind

_PROBES = {torch.bfloat16: "_is_mkldnn_bf16_supported", torch.float16: "_is_mkldnn_fp16_supported"}
_SLOW_DTYPES = tuple(dtype for dtype, probe in _PROBES.items() if not getattr(torch.ops.mkldnn, probe, lambda: False)())
# oneDNN also takes bf16 on any CPU with AVX-512, where it emulates the instructions and is slower than in fp32.
_EMULATES_BF16 = torch.cpu._is_avx512_supported() and not torch.cpu._is_avx512_bf16_supported()


def multiplies_slowly(matrix: torch.Tensor) -> bool:
    return matrix.dtype in _SLOW_DTYPES and device_kind(matrix.device) == "cpu"


def beats_fp32_on_host(dtype: torch.dtype) -> bool:
    """Whether this CPU has instructions that multiply matrices of this dtype faster than in fp32."""
    return dtype == torch.bfloat16 and dtype not in _SLOW_DTYPES and not _EMULATES_BF16
