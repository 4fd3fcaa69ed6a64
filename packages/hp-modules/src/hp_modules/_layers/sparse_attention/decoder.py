"""What DeepSeek-V4's decoder finds in place of Transformers' mask functions."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from transformers import masking_utils

from hp_modules._core.function_copy import with_globals
from hp_modules._core.guards import accepts_mask_description
from hp_modules._layers.packing.decoder_call import StepMask, run_decoder
from hp_modules._layers.sparse_attention.window import build_window


def forward(with_our_masks: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    compact = model.config._attn_implementation == "eager" and all(
        accepts_mask_description(block) for block in model.layers
    )
    return run_decoder(with_our_masks, model, args, kwargs, compact)


def masks(backends: Mapping[str, str]) -> dict[str, object]:
    """Transformers still works out offsets and padding. Only its last step, which fills the mask, is ours."""
    builders = {"ALL_MASK_ATTENTION_FUNCTIONS": {"eager": build_window}}
    create_window = with_globals(masking_utils.create_sliding_window_causal_mask, builders)
    return {
        "create_sliding_window_causal_mask": functools.partial(_window_or_mask, create_window),
        "create_compression_mask": _compression_mask,
    }


def _window_or_mask(create_window: Callable[..., Any], /, **arguments: Any) -> Any:
    step: StepMask = arguments["attention_mask"]
    return step.stock_mask(
        create_window if step.compact else masking_utils.create_sliding_window_causal_mask, arguments
    )


def _compression_mask(*, attention_mask: StepMask, **arguments: Any) -> Any:
    return masking_utils.create_compression_mask(attention_mask=attention_mask.given, **arguments)
