"""The decoder tells its layers where packed samples begin, and when the batch has no padding or cached token."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from hp_modules._core.factory import Context
from hp_modules._core.forwards import by_name
from hp_modules._core.function_copy import used_globals
from hp_modules._core.fusion import replacement, settings_of
from hp_modules._core.guards import are_plain, unwrapped
from hp_modules._layers.attention.mask_description import MaskDescription
from hp_modules._layers.indexed_attention.indexer import UNPADDED, has_our_selection
from hp_modules._layers.indexed_attention.layer import IndexedSettings
from hp_modules._layers.packing.decoder_call import DecoderSettings, StepMask, is_empty, run_decoder
from hp_modules._layers.packing.implementations import reads_masks
from hp_modules._layers.packing.leaks import reads_samples
from hp_modules._layers.packing.samples import is_readable
from hp_modules._layers.packing.settings import find_settings
from hp_modules._layers.sparse_attention.blocks import sparse_decoder_settings, take_descriptions

_COUNTS, _CAUSAL = "create_compression_mask", "create_causal_mask"


def replace_decoder(decoder: nn.Module, context: Context) -> nn.Module:
    functions = used_globals(type(decoder).forward)
    name, forward = (_COUNTS, _forward) if _COUNTS in functions else (_CAUSAL, _forward_with_mask)
    overrides = tuple(_Overrides(name, functions[name], for_fused) for for_fused in (True, False))
    return replacement(decoder, context, forward, overrides=overrides, settings=sparse_decoder_settings(decoder))


def _fused_layers(model: Any) -> list[Any] | None:
    """The attention layers, or None unless all will run our forward."""
    layers = [unwrapped(unwrapped(block).get_submodule("self_attn")) for block in model.layers]
    are_ours = all(reads_samples(layer) and isinstance(find_settings(layer), IndexedSettings) for layer in layers)
    return layers if are_ours else None


def _forward(
    for_fused: Callable[..., Any], for_stock: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any
) -> Any:
    layers = _fused_layers(model)
    if layers is None:
        return run_decoder(for_stock, for_stock, model, args, kwargs)
    if _is_unpadded(model, layers, {**by_name(settings_of(model, DecoderSettings).form.arguments, args), **kwargs}):
        kwargs[UNPADDED] = True
    return run_decoder(for_fused, for_fused, model, args, kwargs)


def _forward_with_mask(
    for_fused: Callable[..., Any], for_stock: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """The forward for 5.25 and before. A layer may use an earlier one's selection, so all or none get a description."""
    layers = _fused_layers(model)
    can_describe = (
        layers is not None
        and model.config._attn_implementation == "sdpa"
        and reads_masks("sdpa")
        and all(layer.config is model.config for layer in layers)
        and all(has_our_selection(layer.indexer) for layer in layers if layer.indexer is not None)
        and take_descriptions(model, IndexedSettings)
    )
    return run_decoder(for_fused if can_describe else for_stock, for_stock, model, args, kwargs)


def _is_unpadded(model: Any, layers: list[Any], call: Mapping[str, Any]) -> bool:
    """Whether every query will choose as many tokens of its sample as it may, and the call has no other keys."""
    indexers, mask = [layer.indexer for layer in layers if layer.indexer is not None], call.get("attention_mask")
    return (
        all(has_our_selection(indexer) for indexer in indexers)
        and take_descriptions(model, IndexedSettings)
        and all(is_empty(call.get(name)) for name in ("cache", "past_key_values"))
        and (mask is None or (are_plain(mask) and mask.dim() == 2 and is_readable(mask) and bool(mask.all())))
    )


@dataclass(frozen=True)
class _Overrides:
    name: str
    create: Callable[..., Any]  # Transformers' function of that name
    for_fused: bool

    def __call__(self, backends: Mapping[str, str]) -> dict[str, object]:
        ours = _counts if self.name == _COUNTS else _causal_mask
        return {self.name: functools.partial(ours, self.create, self.for_fused)}


def _counts(create: Callable[..., Any], for_fused: bool, /, **arguments: Any) -> Any:
    """Fused indexers are given the samples. Transformers' counts for them would allow one row and no padding."""
    step = StepMask.of(arguments["attention_mask"])
    if for_fused and (step.samples is not None or len(arguments["inputs_embeds"]) > 1):
        arguments.pop("cu_seq_lens_q", None)
    return create(**{**arguments, "attention_mask": step.given})


def _causal_mask(create: Callable[..., Any], for_fused: bool, /, **arguments: Any) -> Any:
    step, embeddings = StepMask.of(arguments["attention_mask"]), arguments["inputs_embeds"]
    tokens, samples = step.given, step.samples
    describable = (
        for_fused
        and all(is_empty(arguments.get(name)) for name in ("cache", "past_key_values"))
        and are_plain(embeddings, tokens)
        and (tokens is None or tokens.shape == embeddings.shape[:2])
        and (samples is None or samples.isolates_padding)
    )
    if not describable:
        return step.stock_mask(create, arguments)
    if samples is not None:
        return MaskDescription(None, samples.host_cu_seqlens, None)
    if tokens is None or (is_readable(tokens) and tokens.all()):
        return MaskDescription(None, None, None)
    return MaskDescription(tokens.to(embeddings.device, torch.bool)[:, None, None], None, None)
