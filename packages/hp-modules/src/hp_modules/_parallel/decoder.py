"""A call of a decoder whose tokens are split among ranks."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from hp_modules._layers.attention.layer import AttentionSettings
from hp_modules._layers.packing.decoder_call import tokens_of
from hp_modules._layers.packing.samples import is_readable
from hp_modules._parallel.agreement import HEAD, MODE, require_same_call
from hp_modules._parallel.batch import own_call, split_of, whole_outputs
from hp_modules._parallel.hooks import minding_hooks
from hp_modules._parallel.masks import run_with_masks
from hp_modules._parallel.refusals import naming, splittable_layers
from hp_modules._parallel.state import ContextParallel


def is_split_call(decoder: nn.Module, parallel: ContextParallel, call: Mapping[str, Any]) -> bool:
    """A cache must hold every token, so each rank runs the whole of a call that has or asks for one, as in `generate`.

    In training `use_cache` is only the config's default, which an outer model may have filled in. In evaluation that
    default counts unless there are labels, because a decoding loop may pass on the cache that it gets.
    """
    has_cache = call.get("cache") is not None or call.get("past_key_values") is not None
    use_cache = call.get("use_cache")
    if use_cache is None:
        given = {} if parallel.outer is None else parallel.outer.arguments
        has_labels = given.get("labels") is not None or given.get("shift_labels") is not None
        use_cache = not has_labels and getattr(decoder.config, "use_cache", False)
    return isinstance(tokens_of(call), Tensor) and not has_cache and (decoder.training or not use_cache)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def run_split(decoder: nn.Module, parallel: ContextParallel, call: Mapping[str, Any]) -> Any:
    """Takes the whole batch, runs this rank's stretch of it, and returns whole outputs."""
    outer, tokens = parallel.outer, tokens_of(call)
    takes_stretch = outer is not None and outer.takes_stretch
    # An outer model's own inputs say more than what it made of them, which may differ in the last bit.
    arguments = call if outer is None else outer.arguments
    require_same_call({**arguments, MODE: decoder.training, HEAD: takes_stretch}, tokens, parallel.group)
    if outer is not None and outer.agree is not None and is_readable(tokens):
        outer.agree(parallel.group, tokens.device)
    with naming(decoder, parallel.name):
        layers = splittable_layers(decoder, parallel)
        multiple = math.lcm(*(settings.stretch_multiple(layer) for layer, settings in layers.items()))
        split = split_of(decoder, parallel, call, multiple)
        tells_layers = not all(isinstance(settings, AttentionSettings) for settings in layers.values())
        own = own_call(decoder, call, split, tells_layers)
        with minding_hooks(decoder, parallel.name, split, call.get("input_ids"), own.get("input_ids")):
            output = run_with_masks(decoder, split, own)
        return whole_outputs(decoder, output, split, takes_stretch)
