"""What DeepSeek-V4's decoder finds in place of Transformers' mask functions."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn
from transformers import masking_utils

from hp_modules._core.factory import Context
from hp_modules._core.function_copy import with_globals
from hp_modules._core.fusion import replacement
from hp_modules._core.guards import accepts_mask_description
from hp_modules._layers.packing.decoder_call import StepMask, decoder_settings, run_decoder
from hp_modules._layers.sparse_attention.window import build_window


def replace_decoder(decoder: nn.Module, context: Context) -> nn.Module:
    return replacement(decoder, context, _forward, overrides=(_windows, _masks), settings=decoder_settings(decoder))


def _forward(
    with_windows: Callable[..., Any], with_masks: Callable[..., Any], model: Any, *args: Any, **kwargs: Any
) -> Any:
    compact = model.config._attn_implementation == "eager" and all(accepts_mask_description(b) for b in model.layers)
    return run_decoder(with_windows if compact else with_masks, with_masks, model, args, kwargs)


def _masks(
    backends: Mapping[str, str], create: Any = masking_utils.create_sliding_window_causal_mask
) -> dict[str, object]:
    return {
        "create_sliding_window_causal_mask": functools.partial(_sliding_mask, create),
        "create_compression_mask": _compression_mask,
    }


def _windows(backends: Mapping[str, str]) -> dict[str, object]:
    """Transformers still works out offsets and padding. Only its last step, which fills the mask, is ours."""
    builders = {"ALL_MASK_ATTENTION_FUNCTIONS": {"eager": build_window}}
    return _masks(backends, with_globals(masking_utils.create_sliding_window_causal_mask, builders))


def _sliding_mask(create: Callable[..., Any], /, **arguments: Any) -> Any:
    return StepMask.of(arguments["attention_mask"]).stock_mask(create, arguments)


def _compression_mask(*, attention_mask: object, **arguments: Any) -> Any:
    return masking_utils.create_compression_mask(attention_mask=StepMask.of(attention_mask).given, **arguments)
