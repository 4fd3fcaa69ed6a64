import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import hp_ops
from hp_modules._core.factory import Context, builtin
from hp_modules._core.forwards import call_stock
from hp_modules._core.fusion import Forward, fusion_of, replace_children, replacement, settings_of
from hp_modules._core.guards import are_plain, can_skip_children
from hp_modules._core.restated_layers import layer_settings, recomputes
from hp_modules._recognition.attention import positional_names
from hp_modules._recognition.hyper_connections import (
    HyperConnectionForm,
    may_be_hyper_connection,
    recognise_hyper_connection,
)
from hp_modules._recognition.structure import children_of
from hp_modules._recognition.versions import require_tested

_CONNECTIONS = ("attn_hc", "ffn_hc")


@dataclass(frozen=True)
class _ConnectionSettings:
    form: HyperConnectionForm
    skipped: tuple[tuple[str, type], ...]  # the children that the fused forward does not call


def _may_be_layer(module: nn.Module) -> bool:
    return all(name in module._modules for name in _CONNECTIONS)


@builtin(
    claims=lambda module: may_be_hyper_connection(module) or _may_be_layer(module),
    named="Hyper(Connection|Head)",
    operators=["mhc_pre", "sinkhorn", "mhc_post"],
    targets=["PipelinedMhc*", "MhcPreModule", "MhcPostModule", "MHCPre", "MHCPost"],
)
def HyperConnections(*, module: nn.Module, module_fqn: str = "", context: Context = None) -> nn.Module:
    """Residual streams such as DeepSeek-V4's, with no fp32 copy of them saved.

    It takes a hyper-connection, the head that collapses the streams for the last time, or a decoder layer. A layer
    holds the step that writes the streams, and gets its two hyper-connections replaced as well.
    """
    if _may_be_layer(module):
        return _replace_layer(module, context)
    children = tuple((name, type(child)) for name, child in children_of(module).items())
    settings = _ConnectionSettings(recognise_hyper_connection(module), children)
    return replacement(module, context, _connection_forward, settings=settings)


def _replace_layer(layer: nn.Module, context: Context) -> nn.Module:
    names = positional_names(layer)
    if {"cache", "prev_topk_indices"} <= {*names}:
        require_tested("HyperConnections.hybrid_layer", type(layer).forward)
        forward: Forward = _hybrid_forward
    else:
        require_tested("HyperConnections.layer", type(layer).forward)
        forward = _layer_forward if "cache" in names else _older_forward
    fused = replacement(layer, context, forward, settings=layer_settings(layer))
    replace_children(fused, _CONNECTIONS, HyperConnections, context)
    return fused


def _connection_forward(module: nn.Module, streams: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """`mhc_pre` does the work of the module's norm, which is then not called."""
    settings = settings_of(module, _ConnectionSettings)
    weights = [getattr(module, name) for name in settings.form.weights]
    is_ordinary = not args and not kwargs and are_plain(streams, *weights) and streams.dim() == 4
    is_shown = is_ordinary and all((streams.dtype, weight.dtype) in settings.form.mixes for weight in weights)
    if not is_shown or not can_skip_children(module, settings.skipped):
        return call_stock(module, streams, *args, **kwargs)
    return settings.form.compute(module, streams, hp_ops, fusion_of(module).backends)


def _write_back(
    layer: nn.Module, update: Tensor, streams: Tensor, h_post: Tensor, h_res: Tensor | None = None
) -> Tensor:
    """HY-V4's hyper-connections have no matrix, and its streams keep their dtype."""
    backend = fusion_of(layer).backends["mhc_post"] if are_plain(update, streams, h_post, h_res) else "eager"
    written: Tensor = hp_ops.mhc_post(update, streams.flatten(-2), h_post, h_res, streams.shape[-2], backend=backend)
    if h_res is None:
        written = written.to(streams.dtype)
    # An ordinary view would lose FSDP's backward hook if the caller changed it in place. Nothing else holds `written`.
    return torch.ops.aten._unsafe_view(written, streams.shape)  # type: ignore[no-any-return]


def _layer_forward(
    layer: Any,
    streams: Tensor,
    input_ids: Tensor | None = None,
    attention_mask: Any = None,
    position_ids: Tensor | None = None,
    cache: Any = None,
    position_embeddings: Any = None,
    **kwargs: Any,
) -> Any:
    kwargs.update(attention_mask=attention_mask, position_ids=position_ids, position_embeddings=position_embeddings)
    if recomputes(layer):
        kwargs.pop("past_key_values", None)  # Recomputation would write to a cache twice.
        return layer._gradient_checkpointing_func(functools.partial(_sublayers, layer, input_ids, **kwargs), streams)
    if "past_key_values" not in kwargs or cache is not None:  # The attention reads the cache by either name.
        kwargs["cache"] = cache
    return _sublayers(layer, input_ids, streams, **kwargs)


def _older_forward(layer: Any, streams: Tensor, input_ids: Tensor | None = None, **kwargs: Any) -> Any:
    if recomputes(layer):
        kwargs["past_key_values"] = None
        return layer._gradient_checkpointing_func(functools.partial(_sublayers, layer, input_ids, **kwargs), streams)
    return _sublayers(layer, input_ids, streams, **kwargs)


def _hybrid_forward(
    layer: Any,
    streams: Tensor,
    attention_mask: Any = None,
    position_ids: Tensor | None = None,
    cache: Any = None,
    use_cache: bool | None = False,
    position_embeddings: Any = None,
    prev_topk_indices: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    """The layer of GLM-5-next or HY-V4. Its attention hands its selection of keys on to the next layer."""
    old_name = kwargs.pop("past_key_values", None)
    is_checkpointed, cache = recomputes(layer), old_name if cache is None else cache
    if is_checkpointed:
        cache, use_cache = None, False  # Recomputation would write to a cache twice.
    kwargs.update(attention_mask=attention_mask, cache=cache)
    if not _holds_delta_net(layer):
        kwargs.update(position_ids=position_ids, use_cache=use_cache, position_embeddings=position_embeddings)
        kwargs.update(prev_topk_indices=prev_topk_indices)
    sublayers = functools.partial(_hybrid_sublayers, layer, **kwargs)
    return layer._gradient_checkpointing_func(sublayers, streams) if is_checkpointed else sublayers(streams)


def _holds_delta_net(layer: nn.Module) -> bool:
    return getattr(layer, "block_type", None) == "linear_attention"


def _hybrid_sublayers(layer: Any, streams: Tensor, /, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
    *gates, h_in = layer.attn_hc(streams)
    mixed, selection = layer.self_attn(hidden_states=layer.input_layernorm(h_in), **kwargs), None
    if not _holds_delta_net(layer):
        mixed, _, selection = mixed
    streams = _write_back(layer, mixed, streams, *gates)
    *gates, h_in = layer.ffn_hc(streams)
    return _write_back(layer, layer.mlp(layer.post_attention_layernorm(h_in)), streams, *gates), selection


def _sublayers(layer: Any, input_ids: Tensor | None, streams: Tensor, /, **kwargs: Any) -> Tensor:
    h_post, h_res, h_in = layer.attn_hc(streams)
    attended = layer.self_attn(hidden_states=layer.input_layernorm(h_in), **kwargs)[0]
    streams = _write_back(layer, attended, streams, h_post, h_res)
    h_post, h_res, h_in = layer.ffn_hc(streams)
    routed = layer.mlp(layer.post_attention_layernorm(h_in), input_ids=input_ids)
    return _write_back(layer, routed, streams, h_post, h_res)
