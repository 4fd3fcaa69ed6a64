"""What the back ends that call torch_npu or cann_ops_transformer have in common.

Always reach a library through `npu()` or `ops_transformer()`, and never keep it in a global: the census and the tests
swap in a stand-in.
"""

from typing import Any

import torch
from torch import Tensor

from hp_ops._core.cann import cann_in_force, version_key
from hp_ops._core.chips import Chip
from hp_ops._core.compiling import constant_when_compiled
from hp_ops._core.libraries import require


def load_torch_npu() -> None:
    advice = "Install the torch_npu that matches your torch and CANN (hp-ops' extra `ascend`), and source set_env.sh."
    require("torch_npu", advice)


def npu() -> Any:
    """Return torch_npu. This uses an import statement because torch.compile can trace one."""
    import torch_npu

    return torch_npu


@constant_when_compiled
def absence(op: str, cann: str = "8.5.0") -> str | None:
    """Why `op` cannot be called: torch_npu lacks it, or CANN is older than `cann`."""
    if version_key(cann_in_force()) < version_key(cann):
        return f"{op} needs CANN {cann} or later, not {cann_in_force()}"
    return None if hasattr(npu(), op) else f"this torch_npu has no {op}"


def ops_transformer() -> Any:
    return require("cann_ops_transformer", "CANN installs it from 9.1.0 on; source that release's set_env.sh.")


def ops_transformer_absence(*ops: str) -> str | None:
    """Why these functions of cann_ops_transformer cannot be called. It can also be built for an earlier CANN."""
    try:
        library = ops_transformer()
    except ImportError as error:
        return str(error)
    return next((f"this cann_ops_transformer has no {op}" for op in ops if not hasattr(library, op)), None)


def a2_kernel_refusal(chip: Chip, op: str, *operands: Tensor | None) -> str | None:
    """The limits that the kernels for DeepSeek's sparse attention and its hyper-connections share."""
    if chip.is_ascend_other_than("A2", "A3"):
        return f"{op} is called only on A2 and A3 chips, not on the {chip.name}"
    if torch.compiler.is_compiling():
        return f"torch.compile cannot trace {op}"
    dtypes = sorted({str(operand.dtype) for operand in operands if operand is not None})
    if dtypes not in (["torch.float16"], ["torch.bfloat16"]):
        return f"its kernel takes operands that are all fp16 or all bf16, not {' and '.join(dtypes)}"
    return None


def dense(tensor: Tensor) -> Tensor:
    """Contiguous, with the usual strides even on axes of 1, which torch ignores and some of Huawei's checks do not."""
    return tensor.contiguous().view(tensor.shape)


def is_heads_view(tensor: Tensor) -> bool:
    """Whether this is `[..., N, S, D]` kept in memory as `[..., S, N, D]`, as models keep their heads."""
    return tensor.dim() >= 3 and not tensor.is_contiguous() and tensor.transpose(-3, -2).is_contiguous()


def needed_copy(**operands: Tensor) -> str | None:
    """A reason for `auto` to avoid a vendor's kernel if an operand is not contiguous, or None.

    Those kernels take only contiguous operands, and copying one moves as many bytes as the operator itself does.
    """
    for name, tensor in operands.items():
        if not tensor.is_contiguous():
            return f"its kernel would copy {name}, which is not contiguous; the other back ends read it in place"
    return None


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)
