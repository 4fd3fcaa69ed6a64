"""`npu_fusion_attention`, with torch_npu's autograd.

Its defaults are not ours: the scale is 1, and without a mask it sees every key, whatever `sparse_mode` says.
"""

import math
from typing import Any

import torch
from torch import Tensor

import hp_eager
from hp_eager.precision import autocast_operand
from hp_ops._core.chips import Chip, detect_chip
from hp_ops._core.compiling import constant_when_compiled
from hp_ops._core.packing import host_boundaries
from hp_ops._core.simulation import current_simulation
from hp_ops._core.vendor import absence, load_torch_npu, needs_gradient, npu
from hp_ops._ops.attention.ascendc_kernel import FusionAttention, from_layout, in_layout
from hp_ops._ops.attention.ascendc_masks import Band, compressed_mask, full_mask, full_shape
from hp_ops._ops.attention.operands import attention_dtype, attention_scale
from hp_ops._ops.attention.platform_kernel import attend

load = load_torch_npu

_MAX_FULL_MASK_BYTES = 1 << 30
_FULL_MASK, _BOTTOM_RIGHT_CAUSAL, _BAND = 0, 3, 4  # sparse_mode
_ZERO_BLIND_ROWS = 2  # inner_precise


def refuse_attention(
    chip: Chip, query: Tensor, key: Tensor, value: Tensor, scale: float | None, sinks: Tensor | None,
    mask: Tensor | None, cu_seqlens: Tensor | None, **_: Any,
) -> str | None:  # fmt: skip
    batch, heads, queries, features = query.shape
    for what, size, limit in (
        ("features", features, 768),
        ("value features, as many as the query has", value.shape[3], features),
        ("heads", heads, 256),
        ("positions", max(queries, key.shape[2]), 1_000_000),
        ("batch rows", batch, 2_000_000),
        ("packed sequences", 0 if cu_seqlens is None else cu_seqlens.shape[0] - 1, 1024),
    ):
        if size > limit:
            return f"its kernel takes at most {limit} {what}, not {size}"
    if scale is not None and scale <= 0:
        return f"its kernel is given only a scale above 0, not {scale}"
    if mask is not None and cu_seqlens is not None:
        return "its kernel takes no mask of single tokens together with cu_seqlens"
    if mask is not None and math.prod(full_shape(mask, query, key)) > max(mask.numel(), _MAX_FULL_MASK_BYTES):
        return f"its kernel would need the mask spelled out as {list(full_shape(mask, query, key))}, over 1 GiB"
    return absence("npu_fusion_attention") or (None if sinks is None else absence("npu_fusion_attention_grad"))


@constant_when_compiled
def _has_sink_argument(device: torch.device) -> bool:
    """A 950's forward drops the sinks and raises nothing."""
    simulation = current_simulation()
    return (detect_chip(device) if simulation is None else simulation.chip).generation in ("A2", "A3")


def _kernel_takes_sinks(sinks: Tensor, operands: list[Tensor]) -> bool:
    """The backward refuses them with an fp32 query. In deterministic mode it may leave their gradient unwritten."""
    # torch_npu sets that mode for `warn_only` too.
    has_backward = operands[0].dtype != torch.float32 and not torch.are_deterministic_algorithms_enabled()
    return _has_sink_argument(sinks.device) and (has_backward or not needs_gradient(sinks, *operands))


def _masking(query: Tensor, key: Tensor, mask: Tensor | None, band: Band) -> dict[str, Any]:
    if mask is not None:
        options = {
            "atten_mask": full_mask(mask, full_shape(mask, query, key), band),
            "sparse_mode": _FULL_MASK,
            "inner_precise": _ZERO_BLIND_ROWS,
        }
        # The limits let the kernel skip blocks. In this mode they count from the top left.
        if query.shape[2] == key.shape[2] and band.after is not None:
            options.update(pre_tockens=key.shape[2] if band.before is None else band.before, next_tockens=band.after)
        return options
    if band.after is None:
        return {}
    if band.before is None:
        return {"atten_mask": compressed_mask(query), "sparse_mode": _BOTTOM_RIGHT_CAUSAL}
    limits = {"pre_tockens": band.before, "next_tockens": band.after}
    return {"atten_mask": compressed_mask(query), "sparse_mode": _BAND, **limits}


def _call(operands: list[Tensor], layout: str, sinks: Tensor | None, **options: Any) -> Tensor:
    """Takes and returns `[B, N, S, D]`, and gives the kernel `layout`."""
    query, key, value = operands
    features, value_features = query.shape[-1], value.shape[-1]
    # The shape rule of torch_npu 2.7.1 gives the result the query's width. Padded values make that true.
    padded = torch.compiler.is_compiling() and value_features < features
    if padded:
        value = torch.nn.functional.pad(value, (0, features - value_features))
    if sinks is None or _kernel_takes_sinks(sinks, operands):
        if sinks is not None:
            options["sink"] = sinks.float().contiguous()
        laid_out = [in_layout(tensor, layout) for tensor in (query, key, value)]
        out = from_layout(npu().npu_fusion_attention(*laid_out, query.shape[1], layout, **options)[0], layout)
    else:
        hidden, scale = options.pop("atten_mask", None), options.pop("scale")
        out = attend(FusionAttention(layout, scale, options), (query, key, value), sinks, hidden)
    return out[..., :value_features] if padded else out


def _call_packed(operands: list[Tensor], sinks: Tensor | None, cu_seqlens: Tensor, options: dict[str, Any]) -> Tensor:
    # Ends only, on the host. A zero among them has a meaning of its own, so empty sequences are left out.
    ends = sorted(set(host_boundaries(cu_seqlens, operands[0].shape[2])) - {0})
    # TND's backward refuses a window of 1. A token then sees only itself, so the boundaries change nothing.
    if options.get("pre_tockens") == 0:
        return _call(operands, "BSND", sinks, **options)
    return _call(operands, "TND", sinks, actual_seq_qlen=ends, actual_seq_kvlen=ends, **options)


def _copied(operands: list[Tensor]) -> int:
    return sum([tensor.numel() for tensor in operands if not tensor.is_contiguous()])


def attention(
    query: Tensor, key: Tensor, value: Tensor, causal: bool, scale: float | None, window: int | None,
    sinks: Tensor | None, mask: Tensor | None, cu_seqlens: Tensor | None,
) -> Tensor:  # fmt: skip
    if value.numel() == 0:
        return hp_eager.attention(query, key, value, sinks=sinks)
    query, key, value = autocast_operand(query), autocast_operand(key), autocast_operand(value)
    dtype, queries = attention_dtype(query, key, value), query.shape[2]
    reach = None if window is None or window >= max(queries, key.shape[2]) else window - 1
    band = Band(reach, 0 if causal else reach)
    # Queries that stand before every key see none. The kernel is spared them.
    blind = 0 if mask is not None or band.after is None else max(queries - key.shape[2] - band.after, 0)
    operands = [(query[:, :, blind:] if blind else query).to(dtype), key.to(dtype), value.to(dtype)]

    options = {"scale": float(attention_scale(query, scale)), **_masking(operands[0], key, mask, band)}
    if cu_seqlens is not None:
        # Reading the boundaries breaks a graph anyway, and torch_npu 2.7.1 has a wrong shape rule for TND.
        call = torch.compiler.disable(_call_packed) if torch.compiler.is_compiling() else _call_packed
        return call(operands, sinks, cu_seqlens, options)
    by_position = [tensor.transpose(1, 2) for tensor in operands]
    out = _call(operands, "BSND" if _copied(by_position) <= _copied(operands) else "BNSD", sinks, **options)
    return torch.nn.functional.pad(out, (0, 0, blind, 0)) if blind else out
