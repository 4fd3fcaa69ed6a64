"""What DeepSeek-V4's decoder finds in place of Transformers' mask functions."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from hp_modules._core.factory import Context
from hp_modules._core.function_copy import used_globals, with_globals
from hp_modules._core.fusion import replacement
from hp_modules._layers.packing.decoder_call import StepMask, run_decoder
from hp_modules._layers.packing.implementations import reads_masks
from hp_modules._layers.sparse_attention.attention import WindowSettings
from hp_modules._layers.sparse_attention.blocks import sparse_decoder_settings, take_descriptions
from hp_modules._layers.sparse_attention.window import build_window

_SLIDING, _COUNTS = "create_sliding_window_causal_mask", "create_compression_mask"


def replace_decoder(decoder: nn.Module, context: Context) -> nn.Module:
    functions = used_globals(type(decoder).forward)
    overrides = tuple(_Overrides(functions[_SLIDING], functions.get(_COUNTS), lists) for lists in (True, False))
    return replacement(decoder, context, _forward, overrides=overrides, settings=sparse_decoder_settings(decoder))


def _forward(
    with_windows: Callable[..., Any], with_masks: Callable[..., Any], model: Any, *args: Any, **kwargs: Any
) -> Any:
    is_eager = model.config._attn_implementation == "eager" and reads_masks("eager")
    compact = is_eager and take_descriptions(model, WindowSettings)
    return run_decoder(with_windows if compact else with_masks, with_masks, model, args, kwargs)


@dataclass(frozen=True)
class _Overrides:
    sliding: Callable[..., Any]
    counts: Callable[..., Any] | None
    lists_keys: bool

    def __call__(self, backends: Mapping[str, str]) -> dict[str, object]:
        create = self.sliding
        if self.lists_keys:  # Transformers still works out offsets and padding. Only the filling of the mask is ours.
            create = with_globals(create, {"ALL_MASK_ATTENTION_FUNCTIONS": {"eager": build_window}})
        return {_SLIDING: functools.partial(_sliding_mask, create), _COUNTS: functools.partial(_counts, self.counts)}


def _sliding_mask(create: Callable[..., Any], /, **arguments: Any) -> Any:
    return StepMask.of(arguments["attention_mask"]).stock_mask(create, arguments)


def _counts(create: Any, /, *, attention_mask: object, **arguments: Any) -> Any:
    return create(attention_mask=StepMask.of(attention_mask).given, **arguments)
