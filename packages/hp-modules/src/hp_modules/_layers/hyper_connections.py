import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import hp_ops
from hp_modules._core.factory import Context, builtin
from hp_modules._core.forwards import call_stock
from hp_modules._core.fusion import fusion_of, replace_children, replacement
from hp_modules._core.guards import are_plain, can_skip_call
from hp_modules._recognition.classes import (
    is_one_of,
    require_known,
    require_known_child,
    require_same_arguments,
    transformers_classes,
)

_CLASSES = _CONNECTION, _HEAD, _LAYER = [
    transformers_classes(suffix, "deepseek_v4")[0] for suffix in ("HyperConnection", "HyperHead", "DecoderLayer")
]
_NORMS = transformers_classes("UnweightedRMSNorm", "deepseek_v4")


@builtin(
    claims=is_one_of(_CLASSES),
    named="Hyper(Connection|Head)",
    operators=["mhc_pre", "sinkhorn", "mhc_post"],
    targets=["PipelinedMhcModule", "MhcPreModule", "MhcPostModule"],
)
def HyperConnections(*, module: nn.Module, module_fqn: str = "", context: Context = None) -> nn.Module:
    """DeepSeek-V4's residual streams, with no fp32 copy of them saved.

    It takes a hyper-connection, the head that collapses the streams for the last time, or a decoder layer. A layer
    holds the step that writes the streams, and gets its two hyper-connections replaced as well.
    """
    kind = require_known(module, _CLASSES)
    if kind == _LAYER:
        return _replace_layer(module, context)
    forward = _head_forward if kind == _HEAD else _connection_forward
    return replacement(module, context, forward, norm_type=require_known_child(module, "input_norm", _NORMS))


def _replace_layer(layer: nn.Module, context: Context) -> nn.Module:
    require_same_arguments(layer, _layer_forward)
    # Transformers checkpoints a layer inside the forward that ours replaces; older releases did so in `__call__`.
    fused = replacement(layer, context, _layer_forward, checkpoints=type(layer).__call__ is nn.Module.__call__)
    replace_children(fused, ("attn_hc", "ffn_hc"), HyperConnections, context)
    return fused


def _may_skip_norm(module: Any) -> bool:
    """Whether `mhc_pre` may do the work of `input_norm`, which is then not called."""
    return can_skip_call(module.input_norm, fusion_of(module).settings["norm_type"])


def _pre(module: Any, streams: Tensor, phi: Tensor, alpha: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, ...]:
    norm_eps, backend = module.input_norm.variance_epsilon, fusion_of(module).backends["mhc_pre"]
    return hp_ops.mhc_pre(streams, phi, alpha, bias, norm_eps=norm_eps, hc_eps=eps, backend=backend)


def _connection_forward(module: Any, streams: Tensor) -> Any:
    if not (are_plain(streams, module.fn, module.scale, module.base) and _may_skip_norm(module)):
        return call_stock(module, streams)
    h_in, h_post, logits = _pre(module, streams, module.fn, module.scale, module.base, module.hc_eps)
    iters = max(module.hc_sinkhorn_iters, 1)  # The stock module always takes the first step.
    h_res = hp_ops.sinkhorn(logits, iters=iters, eps=module.hc_eps, backend=fusion_of(module).backends["sinkhorn"])
    return h_post, h_res, h_in


def _head_forward(module: Any, streams: Tensor) -> Any:
    """The head has only the input gates. Zeros stand for the parameters of h_post and h_res."""
    if not (are_plain(streams, module.hc_fn, module.hc_scale, module.hc_base) and _may_skip_norm(module)):
        return call_stock(module, streams)
    unused = module.hc_mult * (module.hc_mult + 1)
    phi, bias = functional.pad(module.hc_fn, (0, 0, 0, unused)), functional.pad(module.hc_base, (0, unused))
    return _pre(module, streams, phi, functional.pad(module.hc_scale, (0, 2)), bias, module.eps)[0]


def _write_back(layer: nn.Module, update: Tensor, streams: Tensor, h_post: Tensor, h_res: Tensor) -> Tensor:
    backend = fusion_of(layer).backends["mhc_post"] if are_plain(update, streams, h_post, h_res) else "eager"
    written: Tensor = hp_ops.mhc_post(update, streams.flatten(-2), h_post, h_res, streams.shape[-2], backend=backend)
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
    recomputes = layer.gradient_checkpointing and layer.training and torch.is_grad_enabled()
    if recomputes and fusion_of(layer).settings["checkpoints"]:
        kwargs.pop("past_key_values", None)  # Recomputation would write to a cache twice.
        return layer._gradient_checkpointing_func(functools.partial(_sublayers, layer, input_ids, **kwargs), streams)
    if "past_key_values" not in kwargs or cache is not None:  # The attention reads the cache by either name.
        kwargs["cache"] = cache
    return _sublayers(layer, input_ids, streams, **kwargs)


def _sublayers(layer: Any, input_ids: Tensor | None, streams: Tensor, /, **kwargs: Any) -> Tensor:
    h_post, h_res, h_in = layer.attn_hc(streams)
    attended = layer.self_attn(hidden_states=layer.input_layernorm(h_in), **kwargs)[0]
    streams = _write_back(layer, attended, streams, h_post, h_res)
    h_post, h_res, h_in = layer.ffn_hc(streams)
    routed = layer.mlp(layer.post_attention_layernorm(h_in), input_ids=input_ids)
    return _write_back(layer, routed, streams, h_post, h_res)
