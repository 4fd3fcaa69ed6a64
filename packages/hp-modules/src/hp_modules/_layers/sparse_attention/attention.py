"""The layer's forward. Heads stay token-major, `[B,S,N,D]`, from the query's projection to the output's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import hp_ops
from hp_modules._core.forwards import call_stock
from hp_modules._core.fusion import fusion_of
from hp_modules._core.guards import are_plain, can_skip_call
from hp_modules._layers.packing.samples import SAMPLES
from hp_modules._layers.sparse_attention.compression import compress, compress_each_sample
from hp_modules._layers.sparse_attention.rotation import NormalizeAndRotate, rotate
from hp_modules._layers.sparse_attention.window import Window, read_window


def forward(
    layer: Any,
    hidden: Tensor,
    position_embeddings: Any,
    position_ids: Tensor,
    attention_mask: dict[str, Any],
    cache: Any = None,
    **kwargs: Any,
) -> Any:
    if cache is None:
        cache = kwargs.pop("past_key_values", None)  # Older callers use this name.
    mask = attention_mask["sliding_attention"]
    window = None if _needs_stock(layer, hidden, kwargs) else read_window(mask, layer.sliding_window)
    samples = kwargs.pop(SAMPLES, None)
    if window is None:
        if samples is not None and layer.compressor is not None:
            raise ValueError(
                "the packed samples of this batch cannot be kept apart: compressed attention runs its stock forward "
                "for attention dropout, output_attentions, another attention implementation or a mask of your own"
            )
        if isinstance(mask, Window):
            attention_mask = {**attention_mask, "sliding_attention": mask.as_mask(hidden.dtype)}
        return call_stock(layer, hidden, position_embeddings, position_ids, attention_mask, cache=cache, **kwargs)

    backends = fusion_of(layer).backends
    cos, sin = (table[:, :, None] for table in position_embeddings[layer.rope_layer_type])
    latent = layer.q_a_norm(layer.q_a_proj(hidden))
    query = _finish_query(layer, layer.q_b_proj(latent).unflatten(-1, (-1, layer.head_dim)), cos, sin)

    keys = rotate(layer.kv_norm(layer.kv_proj(hidden))[:, :, None], cos, sin, backends).transpose(1, 2)
    if cache is not None:
        keys = cache.update(keys, keys, layer.layer_idx, kwargs=kwargs)[0]
    if window.keys != keys.shape[2]:
        raise ValueError(f"attention_mask covers {window.keys} keys, but the layer has {keys.shape[2]}")
    indices = window.indices.expand(*hidden.shape[:2], -1)
    if layer.compressor is not None:
        arguments = (layer.compressor, hidden, latent, position_ids, attention_mask["compression"])
        if samples is None:
            entries, chosen = compress(*arguments, cache, **kwargs)
        else:
            entries, chosen = compress_each_sample(*arguments, samples.boundaries, **kwargs)
        indices = torch.cat((indices, torch.where(chosen < 0, -1, chosen + window.keys)), 2)
        keys = torch.cat((keys, entries.to(keys.dtype)), 2)

    attended = hp_ops.sparse_attention_with_sink(
        query.transpose(1, 2), keys, indices, layer.sinks, layer.scaling, backend=backends["sparse_attention_with_sink"]
    )
    # The keys serve as values too, so the result is rotated. Undoing the query's rotation leaves relative positions.
    groups = rotate(attended, cos, -sin, backends).flatten(2).unflatten(2, (layer.config.o_groups, -1))
    return layer.o_b_proj(layer.o_a_proj(groups).flatten(2)), None


def _needs_stock(layer: Any, hidden: Tensor, kwargs: dict[str, Any]) -> bool:
    """Whether the call needs the dense attention weights, another implementation, or a tensor subclass's own rules."""
    return bool(
        kwargs.get("output_attentions", layer.config.output_attentions)
        or (layer.training and layer.attention_dropout > 0)
        or layer.config._attn_implementation not in (None, "eager")
        or not are_plain(hidden, layer.sinks)
    )


def _finish_query(layer: Any, query: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    fusion, norm = fusion_of(layer), layer.q_b_norm
    if not can_skip_call(norm, fusion.settings["norm_type"]) or cos.requires_grad or sin.requires_grad:
        return rotate(norm(query.transpose(1, 2)).transpose(1, 2), cos, sin, fusion.backends)
    in_one_step: Callable[..., Tensor] = NormalizeAndRotate.apply
    return in_one_step(query, cos, sin, fusion.settings["norm_eps"], fusion.backends)
