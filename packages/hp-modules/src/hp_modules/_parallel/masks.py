"""What a split decoder's forward finds in place of Transformers' mask functions."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from hp_modules._core.function_copy import with_globals
from hp_modules._parallel.counts import split_counts
from hp_modules._parallel.split import Split, SplitMask
from hp_modules._parallel.splittable import cannot_split
from hp_modules._recognition.attention import PLAIN_MASK_ARGUMENTS, mask_functions

_Context = Callable[[], contextlib.AbstractContextManager[None]]
# A decoder may pass this function all its keywords, and it reads only these besides the plain ones.
_COUNTS, _COUNTS_OPTIONS = "create_compression_mask", ("layer_idx", "group_size", "cu_seq_lens_q")


def _causal(split: Split, config: Any) -> SplitMask:
    return SplitMask(split, None)


def _sliding(split: Split, config: Any) -> SplitMask:
    window = config.sliding_window
    return SplitMask(split, window if window < split.length else None)


def _padding(split: Split, config: Any) -> Tensor | None:
    return None if split.real is None else split.take(split.real)


_MASKS: dict[str, Callable[[Split, Any], Any]] = {
    "create_causal_mask": _causal,
    "create_sliding_window_causal_mask": _sliding,
    "create_recurrent_attention_mask": _padding,
    _COUNTS: split_counts,
}


def run_with_masks(
    decoder: nn.Module, split: Split, call: Mapping[str, Any], around: _Context = contextlib.nullcontext
) -> Any:
    """Run the forward of the decoder's class, with mask functions that know the whole batch, inside `around()`."""
    overrides = {name: functools.partial(_make_mask, decoder, split, around, name) for name in mask_functions(decoder)}
    return with_globals(type(decoder).forward, overrides)(decoder, **call)


def _make_mask(decoder: nn.Module, split: Split, around: _Context, name: str, /, *args: Any, **arguments: Any) -> Any:
    if name not in _MASKS or args:
        raise cannot_split(decoder, f"it makes a mask with {name}")
    options = _COUNTS_OPTIONS if name == _COUNTS else [key for key in arguments if key not in PLAIN_MASK_ARGUMENTS]
    if unknown := [key for key in options if arguments.get(key) is not None]:
        raise cannot_split(decoder, f"it gives {name} the argument {unknown[0]}")
    with around():
        return _MASKS[name](split, arguments["config"])
