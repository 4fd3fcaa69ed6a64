"""The limits that torch_npu's three mHC kernels share: `npu_mhc_pre`, `npu_mhc_sinkhorn` and `npu_mhc_post`."""

import torch
from torch import Tensor

from hp_ops._core.chips import Chip
from hp_ops._core.vendor import absence


def mhc_refusal(chip: Chip, op: str, built_for: tuple[str, ...], streams: int, trains: bool) -> str | None:
    """`built_for` holds the chip generations that have the kernel, and `trains` says whether a backward may follow."""
    if chip.is_ascend_other_than(*built_for):
        return f"CANN builds {op} for Ascend {', '.join(built_for)}, not for the {chip.name}"
    if chip.generation in ("A2", "A3") and streams != 4:
        return f"its kernel takes 4 streams on the {chip.name}, not {streams}"
    if streams not in (4, 6, 8):
        return f"its kernel takes 4, 6 or 8 streams, not {streams}"
    if trains and torch.compiler.is_compiling():
        return f"torch_npu has no shape rule for {op}_backward, so torch.compile cannot trace it"
    # CANN 9.0.0's torch_npu has the forward alone, and autograd would pass nothing through it.
    return absence(op, "9.0.0") or absence(f"{op}_backward", "9.1.0")


def streams_refusal(chip: Chip, streams: Tensor, width: int) -> str | None:
    """The limits of the two kernels that read the residual streams, each `width` wide."""
    if streams.dtype not in (torch.float16, torch.bfloat16):
        return f"its kernel takes streams in fp16 or bf16, not {streams.dtype}"
    step, widest = (128, 99_968) if chip.generation in ("A2", "A3") else (16, 16_384)
    if width % step or width > widest:
        return f"its kernel takes streams whose width is a multiple of {step}, at most {widest}, not {width}"
    return None
