"""What an attention layer's own forward finds in place of Transformers' RoPE and attention interface."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import hp_ops
from hp_modules._core.guards import are_plain
from hp_modules._core.recompute import note_rotation, recomputing
from hp_modules._layers.attention.mask_description import MaskDescription


def forward(stock: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """`stock` is the class's own forward, with our globals."""
    with recomputing(module, args[0] if args else None):
        return stock(module, *args, **kwargs)


def overrides(backends: Mapping[str, str]) -> dict[str, object]:
    return {
        "apply_rotary_pos_emb": functools.partial(_rotate, backends["rotary_mul"]),
        "apply_rotary_pos_emb_interleave": functools.partial(_rotate_neighbours, backends["rotary_mul"]),
        "ALL_ATTENTION_FUNCTIONS": _Interfaces(backends["attention"]),
    }


def _rotate(backend: str, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """query and key are `[B, N, S, D]`; the tables `[B, S, R]`."""
    backend = backend if are_plain(query, key, cos, sin) else "eager"
    cos, sin = cos[:, None], sin[:, None]
    rotate = functools.partial(hp_ops.rotary_mul, backend=backend)
    rotated = rotate(query, cos, sin), rotate(key, cos, sin)
    for out, heads in zip(rotated, (query, key), strict=True):
        note_rotation(out, rotate, heads, cos, sin)
    return rotated


def _rotate_neighbours(backend: str, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """DeepSeek-V3 pairs neighbouring features, and returns (and caches) the even ones before the odd ones."""
    query, key = (heads.unflatten(-1, (-1, 2)).mT.flatten(-2) for heads in (query, key))
    return _rotate(backend, query, key, cos, sin)


def is_stock_sdpa(implementation: str | None) -> bool:
    """Whether this is "sdpa" as it ships. Context parallelism patches Transformers' function or torch's."""
    return (
        implementation == "sdpa"
        and ALL_ATTENTION_FUNCTIONS["sdpa"] is sdpa_attention_forward
        and nn.functional.scaled_dot_product_attention is torch._C._nn.scaled_dot_product_attention
    )


class _Interfaces:
    """Transformers' registry of attention functions, with ours for "sdpa". The config is never touched."""

    def __init__(self, backend: str) -> None:
        self._backend = backend

    def get_interface(self, implementation: str, default: Callable[..., Any]) -> Callable[..., Any]:
        if implementation == "sdpa":
            return self._attend
        return ALL_ATTENTION_FUNCTIONS.get_interface(implementation, default)

    def _attend(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | MaskDescription | None,
        **options: Any,
    ) -> Any:
        """Takes `[B, N, S, D]`, and returns `[B, S, N, D]` and no weights."""
        if not _can_serve(query, key, value, mask, options):
            mask = mask.dense(query) if isinstance(mask, MaskDescription) else mask
            return ALL_ATTENTION_FUNCTIONS["sdpa"](module, query, key, value, mask, **options)
        attend = functools.partial(hp_ops.attention, scale=options.get("scaling"), backend=self._backend)
        if mask is None:
            length = query.shape[2]
            causal = bool(module.is_causal if options.get("is_causal") is None else options["is_causal"])
            if causal and 1 < length < key.shape[2]:  # A static cache has not written its later keys yet.
                key, value = key[:, :, :length], value[:, :, :length]
            out = attend(query, key, value, causal=causal)
        elif not isinstance(mask, MaskDescription):
            out = attend(query, key, value, mask=mask)
        elif mask.cu_seqlens is None:
            out = attend(query, key, value, causal=True, window=mask.window, mask=mask.tokens)
        else:
            joined = [heads.transpose(1, 2).flatten(0, 1)[None].transpose(1, 2) for heads in (query, key, value)]
            out = attend(*joined, causal=True, window=mask.window, cu_seqlens=mask.cu_seqlens)
            return out[0].transpose(0, 1).unflatten(0, (query.shape[0], -1)), None
        return out.transpose(1, 2), None


def _can_serve(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | MaskDescription | None, options: Mapping[str, Any]
) -> bool:
    return (
        is_stock_sdpa("sdpa")
        and are_plain(query, key, value)
        and (mask is None or isinstance(mask, MaskDescription) or (are_plain(mask) and mask.dtype == torch.bool))
        and not options.get("dropout")
        and not options.get("output_attentions")  # Transformers warns that sdpa returns no weights.
        and options.get("position_bias") is None
        and options.get("softcap") is None
    )
