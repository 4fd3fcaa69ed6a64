"""The torch functions that save other tensors on an accelerator than on the CPU, where the trace's tensors are."""

import contextlib
import functools
import importlib.util
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.integrations import sdpa_attention

from hp_census._contracts import standing_in
from hp_census._contracts.registry import LIBRARIES, TORCH_NPU
from hp_census._contracts.releases import Release, release_of
from hp_census._errors import CensusError
from hp_census._inputs.job import Job

aten = torch.ops.aten
_ATTENTION = "scaled_dot_product_attention"
_Note = Callable[[str], None]


@contextlib.contextmanager
def kernels_of(job: Job) -> Iterator[dict[str, set[str]]]:
    """Have these functions choose as the job's device does. Yields their choices, filled in as they run."""
    chosen: dict[str, set[str]] = {}
    if job.device.type == "cpu":
        yield chosen
        return

    def note(kernel: str) -> None:
        chosen.setdefault(_ATTENTION, set()).add(kernel)

    with contextlib.ExitStack() as stack:
        stack.enter_context(_transformers_as_on(job.device.type))
        if job.device.type == "npu":
            try:
                torch_npu = stack.enter_context(standing_in(job.cann, _libraries(job)))
            except ValueError as error:
                raise CensusError(f"--cann: {error}") from error
            attention = functools.partial(_npu_attention, torch_npu, release_of(job.cann), note)
            kernels = {_ATTENTION: attention, "dropout": _npu_dropout}
        else:
            kernels = {_ATTENTION: functools.partial(_cuda_attention, note), "dropout": _cuda_dropout}
        library = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that a kernel is overridden
            for name, kernel in kernels.items():
                library.impl(name, kernel, "AutogradCPU")
        yield chosen


@contextlib.contextmanager
def _transformers_as_on(device_type: str) -> Iterator[None]:
    """Have Transformers' attention take the device's branches. It looks for each kind of device once, on import."""
    flags = vars(sdpa_attention)
    wanted = {f"_is_torch_{kind}_available": kind == device_type for kind in ("npu", "xpu", "mps")}
    before = {name: flags[name] for name in wanted if wanted[name] or name in flags}
    flags.update({name: wanted[name] for name in before})
    try:
        yield
    finally:
        flags.update(before)


def _libraries(job: Job) -> list[str]:
    """`auto` counts on torch_npu, and on the other vendor libraries only where they are installed."""
    return [
        library
        for library in LIBRARIES
        if library == TORCH_NPU or job.backend != "auto" or importlib.util.find_spec(library) is not None
    ]


def _npu_attention(
    torch_npu: Any,
    release: Release,
    note: _Note,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """torch_npu calls its fused kernel unless the mask is additive, and makes the kernel's mask anew in each call."""
    fits = query.dim() == 4 and query.shape[1] <= 2048 and query.shape[3] <= 512 and query.dtype != torch.float64
    if release >= (9, 1) and query.dtype == torch.float32:
        fits = fits and query.shape[-1] % 4 == value.shape[-1] % 4 == 0
    if not fits or (attn_mask is not None and attn_mask.dtype != torch.bool):
        return _unfused(note, query, key, value, attn_mask, dropout_p, is_causal, options)
    note("npu_fusion_attention")
    if attn_mask is not None and release >= (9, 1):
        batch, _, *scores = full = (*query.shape[:3], key.shape[2])
        if list(attn_mask.shape) not in (scores, [1, 1, *scores], [batch, 1, *scores]):
            attn_mask = attn_mask.expand(full)  # The kernel takes no other shape.
    hidden = torch.empty(2048, 2048, dtype=torch.bool) if is_causal else None if attn_mask is None else ~attn_mask
    out: Tensor = torch_npu.npu_fusion_attention(
        query, key, value, query.shape[1], "BNSD", atten_mask=hidden, sparse_mode=2 if is_causal else 0
    )[0]
    return out


def _cuda_attention(
    note: _Note,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """Flash attention, else the memory-efficient kernel, else the plain formula, as on an A100 or newer."""
    width, value_width = query.shape[-1], value.shape[-1]
    aligned = query.dim() == 4 and width % 8 == value_width % 8 == 0 and query.dtype != torch.float64
    if aligned and query.dtype != torch.float32 and attn_mask is None and width == value_width <= 256:
        note("flash attention")
        out: Tensor = aten._scaled_dot_product_flash_attention(query, key, value, dropout_p, is_causal)[0]
    elif aligned and query.shape[1] == key.shape[1]:
        note("memory-efficient attention")
        bias = _additive(attn_mask, query.dtype)
        bias = None if bias is None else bias.expand(*query.shape[:3], key.shape[2])
        out = aten._scaled_dot_product_efficient_attention(query, key, value, bias, True, dropout_p, is_causal)[0]
    else:
        out = _unfused(note, query, key, value, attn_mask, dropout_p, is_causal, options)
    return out


def _unfused(
    note: _Note,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    options: dict[str, Any],
) -> Tensor:
    note("unfused")
    mask = _additive(mask, query.dtype)
    out: Tensor = aten._scaled_dot_product_attention_math(query, key, value, mask, dropout, causal, **options)[0]
    return out


def _additive(mask: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return torch.empty_like(mask, dtype=dtype) if mask is not None and mask.dtype == torch.bool else mask


def _cuda_dropout(x: Tensor, p: float, train: bool) -> Tensor:
    return torch.native_dropout(x, p, train)[0] if train and p > 0 else x


def _npu_dropout(x: Tensor, p: float, train: bool) -> Tensor:
    return _NpuDropout.apply(x) if train and p > 0 else x  # type: ignore[no-untyped-call]


class _NpuDropout(torch.autograd.Function):
    """Its mask has a bit for each element, in whole groups of 128."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x.new_empty(-(-x.numel() // 128) * 16, dtype=torch.uint8))
        return x.new_empty(x.shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        _ = ctx.saved_tensors  # a checkpoint recomputes, and frees, only what is asked for
        return gradient.new_empty(gradient.shape)
