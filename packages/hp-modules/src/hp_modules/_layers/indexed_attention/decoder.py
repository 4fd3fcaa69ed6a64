"""The decoder tells its layers where packed samples begin, and what holds of every indexer's selection."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from hp_modules._core.factory import Context
from hp_modules._core.forwards import by_name
from hp_modules._core.fusion import replacement, settings_of
from hp_modules._core.guards import are_plain, unwrapped
from hp_modules._layers.attention.mask_description import MaskDescription
from hp_modules._layers.indexed_attention.indexer import SELECTIONS, Selections, has_our_selection, rule_of
from hp_modules._layers.indexed_attention.layer import IndexedSettings
from hp_modules._layers.packing.decoder_call import DecoderSettings, StepMask, is_empty, run_decoder
from hp_modules._layers.packing.implementations import reads_masks
from hp_modules._layers.packing.leaks import reads_samples
from hp_modules._layers.packing.samples import is_readable
from hp_modules._layers.packing.settings import find_settings
from hp_modules._layers.sparse_attention.blocks import sparse_decoder_settings, take_descriptions
from hp_modules._recognition.attention import mask_functions

_COUNTS, _CAUSAL = "create_compression_mask", "create_causal_mask"


def replace_decoder(decoder: nn.Module, context: Context) -> nn.Module:
    functions = mask_functions(decoder)
    forward = _forward if _COUNTS in functions else _forward_with_mask
    overrides = tuple(_Overrides(tuple(functions.items()), for_fused) for for_fused in (True, False))
    return replacement(decoder, context, forward, overrides=overrides, settings=sparse_decoder_settings(decoder))


def _indexed_blocks(model: Any) -> list[nn.Module]:
    """The blocks that get the counts. A hybrid model's others hold linear attention."""
    kinds = getattr(model.config, "layer_types", None) or ()
    linear = [index for index, kind in enumerate(kinds) if kind == "linear_attention"]
    return [block for index, block in enumerate(model.layers) if index not in linear]


def _fused_layers(model: Any) -> list[Any] | None:
    """The attention layers, or None unless all will run our forward."""
    layers = [unwrapped(unwrapped(block).get_submodule("self_attn")) for block in _indexed_blocks(model)]
    are_ours = all(reads_samples(layer) and isinstance(find_settings(layer), IndexedSettings) for layer in layers)
    return layers if are_ours else None


def _forward(
    for_fused: Callable[..., Any], for_stock: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any
) -> Any:
    layers = _fused_layers(model)
    if layers is None:
        return run_decoder(for_stock, for_stock, model, args, kwargs)
    told = _selections(model, layers, {**by_name(settings_of(model, DecoderSettings).form.arguments, args), **kwargs})
    if told is not None:
        kwargs[SELECTIONS] = told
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


def _selections(model: Any, layers: list[Any], call: Mapping[str, Any]) -> Selections | None:
    """None unless each layer will attend to just what our indexers choose among the call's own tokens."""
    indexers, mask = [layer.indexer for layer in layers if layer.indexer is not None], call.get("attention_mask")
    are_ours = (
        len(indexers) > 0
        and all(has_our_selection(indexer) for indexer in indexers)
        and take_descriptions(model, IndexedSettings, _indexed_blocks(model))
        and all(is_empty(call.get(name)) for name in ("cache", "past_key_values"))
        and (mask is None or (are_plain(mask) and mask.dim() == 2))
    )
    if not are_ours:
        return None
    rules, is_unpadded = [rule_of(each) for each in indexers], mask is None or (is_readable(mask) and bool(mask.all()))
    return Selections(is_unpadded, min([rule.covered for rule in rules]), all(rule.group == 1 for rule in rules))


@dataclass(frozen=True)
class _Overrides:
    functions: tuple[tuple[str, Callable[..., Any]], ...]  # Transformers' mask functions, by name
    for_fused: bool

    def __call__(self, backends: Mapping[str, str]) -> dict[str, object]:
        ours = {_COUNTS: _counts, _CAUSAL: _causal_mask}
        return {
            name: functools.partial(ours.get(name, _padding), create, self.for_fused) for name, create in self.functions
        }


def _padding(create: Callable[..., Any], for_fused: bool, /, **arguments: Any) -> Any:
    """The mask of linear attention, which learns of the samples by keyword."""
    return create(**{**arguments, "attention_mask": StepMask.of(arguments["attention_mask"]).given})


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
