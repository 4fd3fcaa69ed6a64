"""What a decoder's own forward finds in place of Transformers' mask functions."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from transformers import masking_utils
from transformers.cache_utils import DynamicCache

from hp_modules._core.fusion import fusion_of
from hp_modules._core.guards import accepts_mask_description, are_plain
from hp_modules._layers.attention.layer import is_stock_sdpa
from hp_modules._layers.attention.mask_description import MaskDescription
from hp_modules._layers.packing.decoder_call import StepMask, run_decoder
from hp_modules._layers.packing.samples import is_readable

MASK_FUNCTIONS = ("create_causal_mask", "create_sliding_window_causal_mask")


def forward(with_our_masks: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`with_our_masks` is the decoder's own forward, seeing `masks`."""
    config = model.config
    compact = is_stock_sdpa(config._attn_implementation) and all(_accepts_description(b, config) for b in model.layers)
    return run_decoder(with_our_masks, model, args, kwargs, compact)


def masks(backends: Mapping[str, str]) -> dict[str, object]:
    overrides: dict[str, object] = {name: functools.partial(_describe, "sliding" in name) for name in MASK_FUNCTIONS}
    return overrides | {"create_recurrent_attention_mask": _recurrent_mask}


def _recurrent_mask(*, attention_mask: StepMask, **arguments: Any) -> Any:
    return masking_utils.create_recurrent_attention_mask(attention_mask=attention_mask.given, **arguments)


def _accepts_description(block: nn.Module, config: object) -> bool:
    if not accepts_mask_description(block):
        return False
    layer = getattr(block, "self_attn", None)
    return layer is None or (fusion_of(layer).factory == "GQAAttention" and layer.config is config)


def _describe(sliding: bool, /, **arguments: Any) -> Any:
    """A MaskDescription where the keys are just this call's tokens, and otherwise Transformers' own mask."""
    config, embeddings, step = arguments["config"], arguments["inputs_embeds"], arguments["attention_mask"]
    tokens, samples, cache = step.given, step.samples, arguments.get("cache", arguments.get("past_key_values"))
    describable = (
        step.compact
        and getattr(config, "is_causal", True)
        and (cache is None or (type(cache) is DynamicCache and cache.get_seq_length() == 0))
        and are_plain(embeddings, tokens)
        and (tokens is None or tokens.shape == embeddings.shape[:2])
        and (samples is None or samples.isolates_padding)
    )
    if not describable:
        stock = masking_utils.create_sliding_window_causal_mask if sliding else masking_utils.create_causal_mask
        return step.stock_mask(stock, arguments)
    window = config.sliding_window if sliding and embeddings.shape[1] > config.sliding_window else None
    if samples is not None:
        return MaskDescription(None, samples.cu_seqlens.to(embeddings.device), window)
    if tokens is not None:
        tokens = tokens.to(embeddings.device, torch.bool)[:, None, None]
        tokens = None if is_readable(tokens) and tokens.all() else tokens
    return None if tokens is None and window is None else MaskDescription(tokens, None, window)
