"""Makes attention and dropout save what they would on the job's accelerator.

Trace tensors are CPU tensors, so torch would choose its CPU kernels for these two functions, and those save other
tensors than an accelerator's do.
"""

import contextlib
import functools
import importlib.util
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hp_census import _internals
from hp_census._contracts.block import standing_in
from hp_census._contracts.registry import LIBRARIES, TORCH_NPU
from hp_census._contracts.releases import Release, release_of
from hp_census._contracts.v41 import hyper_parallel_as_on_npu
from hp_census._errors import CensusError
from hp_census._inputs.job import Job

_ATTENTION = "scaled_dot_product_attention"


class _Attention(NamedTuple):
    """The arguments of `scaled_dot_product_attention`. The query, key and value are `[B, N, S, D]`."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False


@contextlib.contextmanager
def kernels_of(job: Job) -> Iterator[dict[str, set[str]]]:
    """Override the two functions for the job's device. Yields the attention kernels that are chosen, as they run."""
    chosen: dict[str, set[str]] = {}
    if job.device.type == "cpu":
        yield chosen
        return

    def attention(*args: Any, **kwargs: Any) -> Tensor:
        call = _Attention(*args, **kwargs)
        kernel, results = fused(call) or _unfused(call)
        chosen.setdefault(_ATTENTION, set()).add(kernel)
        return results[0]  # type: ignore[no-any-return]

    with contextlib.ExitStack() as stack:
        if sys.modules.get("transformers"):
            stack.enter_context(_internals.transformers_attention_on(job.device.type))
        fused, dropout = _cuda_attention, _cuda_dropout
        if job.device.type == "npu":
            try:
                release = release_of(job.cann)
            except ValueError as error:
                raise CensusError(f"--cann: {error}") from error
            torch_npu = stack.enter_context(standing_in(job.cann, _libraries(job)))
            if sys.modules.get("hyper_parallel"):
                stack.enter_context(hyper_parallel_as_on_npu())
            fused, dropout = functools.partial(_npu_attention, torch_npu, release), _npu_dropout
        library = stack.enter_context(_internals.scoped_library("aten", "IMPL"))
        library.impl(_ATTENTION, attention, "AutogradCPU")
        library.impl("dropout", dropout, "AutogradCPU")
        yield chosen


def _libraries(job: Job) -> list[str]:
    """The vendor libraries that the job may use. `auto` assumes torch_npu, and the others only if installed here."""
    named = job.backend != "auto" or sys.modules.get("hyper_parallel")  # Its modules name their own kernels.
    return [library for library in LIBRARIES if named or library == TORCH_NPU or importlib.util.find_spec(library)]


def _npu_attention(torch_npu: Any, release: Release, call: _Attention) -> tuple[str, Any] | None:
    """The name and the results of the fused kernel that torch_npu would run, or None if it would run none."""
    query, key, value, mask = call[:4]
    fits = query.dim() == 4 and query.shape[1] <= 2048 and query.shape[3] <= 512 and query.dtype != torch.float64
    if release >= (9, 1) and query.dtype == torch.float32:
        fits = fits and query.shape[-1] % 4 == value.shape[-1] % 4 == 0
    if not fits or (mask is not None and mask.dtype != torch.bool):
        return None
    if mask is not None and release >= (9, 1):
        batch, _, *scores = full = (*query.shape[:3], key.shape[2])
        if list(mask.shape) not in (scores, [1, 1, *scores], [batch, 1, *scores]):
            mask = mask.expand(full)  # The kernel takes no other shape.
    # torch_npu builds a new mask for the kernel in every call, in which True hides a key.
    hidden = torch.empty(2048, 2048, dtype=torch.bool) if call.is_causal else None if mask is None else ~mask
    options = {"atten_mask": hidden, "sparse_mode": 2 if call.is_causal else 0}
    return "npu_fusion_attention", torch_npu.npu_fusion_attention(query, key, value, query.shape[1], "BNSD", **options)


def _cuda_attention(call: _Attention) -> tuple[str, Any] | None:
    """The name and the results of the fused kernel that torch would run on an A100 or newer, or None."""
    query, key, value, mask, dropout, causal = call[:6]
    width, value_width = query.shape[-1], value.shape[-1]
    aligned = query.dim() == 4 and width % 8 == value_width % 8 == 0 and query.dtype != torch.float64
    if aligned and query.dtype != torch.float32 and mask is None and width == value_width <= 256:
        return "flash attention", _internals.flash_attention(query, key, value, dropout, causal)
    if not aligned or query.shape[1] != key.shape[1]:
        return None
    bias = _additive_mask(call)
    bias = None if bias is None else bias.expand(*query.shape[:3], key.shape[2])
    return "memory-efficient attention", _internals.efficient_attention(query, key, value, bias, True, dropout, causal)


def _unfused(call: _Attention) -> tuple[str, Any]:
    """The plain formula, which saves the `[B, N, S, S]` attention weights."""
    return "unfused", _internals.math_attention(**call._replace(attn_mask=_additive_mask(call))._asdict())


def _additive_mask(call: _Attention) -> Tensor | None:
    mask = call.attn_mask
    return torch.empty_like(mask, dtype=call.query.dtype) if mask is not None and mask.dtype == torch.bool else mask


def _cuda_dropout(x: Tensor, p: float, train: bool) -> Tensor:
    return torch.native_dropout(x, p, train)[0] if train and p > 0 else x


def _npu_dropout(x: Tensor, p: float, train: bool) -> Tensor:
    return _NpuDropout.apply(x) if train and p > 0 else x  # type: ignore[no-untyped-call]


class _NpuDropout(torch.autograd.Function):
    """An NPU's dropout saves a mask of one bit for each element, padded to a multiple of 128 bits."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x.new_empty(-(-x.numel() // 128) * 16, dtype=torch.uint8))
        return x.new_empty(x.shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        _ = ctx.saved_tensors  # Under a checkpoint, only reading the mask has it recomputed and then freed.
        return gradient.new_empty(gradient.shape)
