"""What the back ends that call torch_npu have in common.

Always reach the library through `npu()` and never keep it in a global: the census and the tests swap in a stand-in.
"""

from typing import Any

import torch
from torch import Tensor

from hp_ops._core.cann import cann_in_force, version_key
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
