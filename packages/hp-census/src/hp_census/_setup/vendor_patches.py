"""The plan `vendor`: torch_npu's norm, RoPE, SwiGLU and expert kernels, where Ascend trainers patch them in.

The trainers choose modules by their names, and so does this file. Where their patches differ, it takes the cheapest.
"""

import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

_ROPE = "apply_rotary_pos_emb"


def patch_as_trainers(model: nn.Module) -> dict[str, str]:
    """Give the model's modules their patched forwards. Returns the kernel that each such module now calls."""
    patched = {}
    for name, module in model.named_modules():
        if (patch := _patch_for(module)) is not None:
            patched[name], forward = patch
            module.forward = types.MethodType(forward, module)
    return patched


def _patch_for(module: Any) -> tuple[str, Callable[..., Any]] | None:
    kind = type(module).__name__
    is_silu = "silu" in type(getattr(module, "act_fn", None)).__name__.lower()
    weights = {name for name, _ in module.named_parameters(recurse=False)}
    if kind.endswith("RMSNorm") and weights == {"weight"}:
        return "npu_rms_norm", _norm
    if kind.endswith("RMSNormGated") and weights == {"weight"}:
        return "npu_rms_norm", _gated_norm
    if kind.endswith("MLP") and is_silu and {"gate_proj", "up_proj", "down_proj"} <= set(dict(module.named_children())):
        return "npu_swiglu", _mlp
    if kind.endswith("Experts") and is_silu and weights == {"gate_up_proj", "down_proj"}:
        return "npu_grouped_matmul", _experts
    forward = inspect.unwrap(type(module).forward)
    if kind.endswith("Attention") and _ROPE in forward.__code__.co_names and _rotates_halves(forward.__globals__):
        return "npu_rotary_mul", forward_with_rope(module, _rope)
    return None


def forward_with_rope(attention: Any, rope: Callable[..., Any]) -> Callable[..., Any]:
    """A copy of the class's forward that calls `rope` in place of its file's function."""
    forward = inspect.unwrap(type(attention).forward)
    names = {**forward.__globals__, _ROPE: rope}
    copy = types.FunctionType(forward.__code__, names, argdefs=forward.__defaults__, closure=forward.__closure__)
    copy.__kwdefaults__ = forward.__kwdefaults__
    return copy


def _rotates_halves(names: dict[str, Any]) -> bool:
    """Whether a model's file has the usual function, of a query and a key, which is the only one that they replace."""
    if "rotate_half" not in names or _ROPE not in names:
        return False
    function = getattr(names[_ROPE], "forward", names[_ROPE])  # The `kernels` package wraps it in a module.
    return list(inspect.signature(function).parameters)[:4] == ["q", "k", "cos", "sin"]


def _torch_npu() -> Any:
    """The contracts, which stand in for the library while a step is traced."""
    return sys.modules["torch_npu"]


def _norm(self: Any, x: Tensor) -> Any:
    return _torch_npu().npu_rms_norm(x, self.weight)[0]


def _gated_norm(self: Any, x: Tensor, gate: Tensor) -> Any:
    normed = _torch_npu().npu_rms_norm(x.float(), self.weight.float())[0]
    return (normed * nn.functional.silu(gate.float())).to(x.dtype)


def _mlp(self: Any, x: Tensor) -> Any:
    return self.down_proj(_torch_npu().npu_swiglu(torch.cat([self.gate_proj(x), self.up_proj(x)], -1)))


def _rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *_: Any, unsqueeze_dim: int = 1) -> tuple[Tensor, ...]:
    """Tables that are narrower than the heads rotate their first features."""
    tables, width = (cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)), cos.shape[-1]
    if width == q.shape[-1]:
        return tuple(_torch_npu().npu_rotary_mul(x, *tables) for x in (q, k))
    return tuple(torch.cat([_torch_npu().npu_rotary_mul(x[..., :width], *tables), x[..., width:]], -1) for x in (q, k))


def _experts(self: Any, x: Tensor, indices: Tensor, probs: Tensor) -> Any:
    """x is `[T, H]`, and indices and probs are `[T, K]`."""
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
    rows, slots = _torch_npu().npu_moe_token_permute(x.to(dtype), indices.int())
    sizes = torch.histc(indices.float(), len(self.down_proj), 0, len(self.down_proj)).long()

    def project(rows: Tensor, weight: Tensor) -> Any:
        matrices = weight.mT if weight.shape[2] == rows.shape[1] else weight
        return _GroupedMatmul.apply(rows, matrices.to(dtype), sizes)  # type: ignore[no-untyped-call]

    rows = project(_torch_npu().npu_swiglu(project(rows, self.gate_up_proj)), self.down_proj)
    return _torch_npu().npu_moe_token_unpermute(rows, slots, probs.to(dtype)).to(x.dtype)


def _grouped(left: Tensor, right: Tensor, sizes: Tensor, group_type: int) -> Any:
    options = {"group_list": sizes, "group_list_type": 1, "group_type": group_type, "split_item": 2}
    return _torch_npu().npu_grouped_matmul([left], [right], **options)[0]


class _GroupedMatmul(torch.autograd.Function):
    """The kernel has no derivative. Like the trainers' wrappers, this one also computes a frozen weight's gradient."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, sizes: Tensor) -> Any:
        ctx.save_for_backward(rows, weight, sizes)
        return _grouped(rows, weight, sizes, 0)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        rows, weight, sizes = ctx.saved_tensors
        return _grouped(gradient, weight.mT, sizes, 0), _grouped(rows.T, gradient, sizes, 2), None
