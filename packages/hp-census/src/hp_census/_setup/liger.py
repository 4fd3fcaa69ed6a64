"""Liger's norm, RoPE, SwiGLU and loss, as its Ascend back end allocates and saves in release 0.8.7.

The functions here stand in for its kernels in a trace. Their shapes are right, and their values are not.
"""

import types
from typing import Any

import torch
from torch import Tensor, nn

from hp_census._inputs.job import STOCK, VENDOR, Job
from hp_census._setup.chunked_loss import replace_loss
from hp_census._setup.hp_packages import PlanResult
from hp_census._setup.structure import embedding_and_head
from hp_census._setup.vendor_patches import forward_with_rope

_DEVICE = "npu"  # On a GPU it has other kernels.
_MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")
_MOST_SAVED_LOGITS = 4 << 30  # In bytes. Larger logits are built again in the backward, in chunks.
_CHUNK_TOKENS = 4096


def patch_as_liger(model: Any, job: Job, outcome: PlanResult) -> None:
    """Liger comes after a trainer's own patches, and so replaces them."""
    if obstacle := _obstacle(model, job):
        outcome.unpriced.append(f"Liger's kernels {obstacle}")
        return
    for name, module in model.named_modules():
        kind = type(module).__name__
        if kind.endswith("RMSNorm"):
            outcome.replaced[name], module.forward = "liger_rms_norm", types.MethodType(_norm, module)
        elif kind.endswith("MLP"):
            outcome.replaced[name], module.forward = "liger_swiglu", types.MethodType(_mlp, module)
        elif kind.endswith("Attention"):
            forward = forward_with_rope(module, _rope)
            outcome.replaced[name], module.forward = "liger_rope", types.MethodType(forward, module)
    if job.liger == "loss" and job.cp == 1:  # Over a split sequence, ms-swift takes the loss itself.
        replace_loss(model, _Loss.apply)


def _obstacle(model: Any, job: Job) -> str | None:
    if job.device.type != _DEVICE:
        return f"on --device {job.device.name}"
    if job.plan not in (STOCK, VENDOR):
        return f"beside --plan {job.plan.name}"
    if model.config.model_type not in _MODEL_TYPES:
        return f"for {model.config.model_type}"
    if job.objective != "sft" or job.classes or job.loss_chunk or type(embedding_and_head(model)[1]) is not nn.Linear:
        return "with other than the model's own head and loss"
    return None


def _norm(self: Any, x: Tensor) -> Any:
    return _Norm.apply(x, self.weight)  # type: ignore[no-untyped-call]


def _mlp(self: Any, x: Tensor) -> Any:
    return self.down_proj(_SwiGLU.apply(self.gate_proj(x), self.up_proj(x)))  # type: ignore[no-untyped-call]


def _rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *_: Any, **__: Any) -> Any:
    return _Rope.apply(q, k, cos, sin)  # type: ignore[no-untyped-call]


class _Norm(torch.autograd.Function):
    """The input's gradient takes the place of the output's."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        x = x.contiguous()
        ctx.save_for_backward(x, weight, x.new_empty(x.shape[:-1], dtype=torch.float32))
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        x, weight, _ = ctx.saved_tensors
        return gradient.contiguous().add_(x), torch.empty_like(weight)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return gate * up

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        return gradient * up, gradient * gate


class _Rope(torch.autograd.Function):
    """Both passes rotate in place."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(cos, sin)
        return q.detach(), k.detach()

    @staticmethod
    def backward(ctx: Any, grad_q: Tensor, grad_k: Tensor) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors  # Under a checkpoint, only reading the tables frees them.
        return grad_q, grad_k, None, None


class _Loss(torch.autograd.Function):
    """The forward builds the whole logits, without widening them. Even a frozen head gets a gradient."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor) -> Tensor:
        logits = hidden.flatten(0, 1) @ weight.T
        ctx.dtype = logits.dtype
        ctx.save_for_backward(hidden, weight, logits if logits.nbytes <= _MOST_SAVED_LOGITS else None)
        return logits.amax(-1).float().sum()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        hidden, weight, saved = ctx.saved_tensors
        grad_hidden, grad_weight = torch.empty_like(hidden), torch.empty_like(weight)
        rows = hidden.flatten(0, 1)
        for part in rows.split(_CHUNK_TOKENS if saved is None else len(rows)):
            logits = (part.to(ctx.dtype) @ weight.to(ctx.dtype).T if saved is None else saved).exp_()
            logits @ weight.to(ctx.dtype)
            if weight.dtype == part.dtype == ctx.dtype:
                grad_weight.addmm_(logits.T, part)
            else:  # Under autocast, a chunk's product is widened before it is added.
                product = logits.T @ part.to(ctx.dtype)
                product = product.to(weight.dtype)
                grad_weight.add_(product)
        return grad_hidden, grad_weight
