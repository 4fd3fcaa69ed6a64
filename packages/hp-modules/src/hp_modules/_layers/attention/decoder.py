"""What a decoder's own forward finds in place of Transformers' mask functions."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hp_modules._core.factory import Context
from hp_modules._core.forwards import has_known_forward, runs_fused_forward
from hp_modules._core.fusion import is_training_call, replacement, set_partly, settings_of
from hp_modules._core.guards import are_plain, hooks_see_keywords, own_class, unwrapped, wrappers_of
from hp_modules._layers.attention.layer import AttentionSettings
from hp_modules._layers.attention.mask_description import MaskDescription
from hp_modules._layers.delta_net.layer import DeltaNetSettings
from hp_modules._layers.mamba import MambaSettings
from hp_modules._layers.packing.decoder_call import DecoderSettings, StepMask, decoder_settings, is_empty, run_decoder
from hp_modules._layers.packing.implementations import reads_boundaries, reads_masks
from hp_modules._layers.packing.samples import is_readable
from hp_modules._layers.packing.settings import find_settings
from hp_modules._recognition.attention import DESCRIBED_MASKS, PLAIN_MASK_ARGUMENTS, DecoderForm, mask_functions
from hp_modules._recognition.source import is_transformers_code

_STOCK_MASKS = "the decoder makes its masks as stock does, and only looks for packed samples"


def replace_decoder(decoder: nn.Module, context: Context) -> nn.Module:
    functions, is_foreign = tuple(mask_functions(decoder).items()), not is_transformers_code(type(decoder).forward)
    overrides = tuple(_MaskOverrides(functions, compact, is_foreign) for compact in (True, False))
    settings = decoder_settings(decoder)
    partly = _stock_work(decoder, _can_describe(decoder, settings.form))
    return replacement(decoder, context, _forward, overrides=overrides, partly=partly, settings=settings)


def _forward(compact: Callable[..., Any], dense: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`compact` and `dense` are the decoder's own forward, with mask functions that give descriptions or tensors."""
    can_describe = _can_describe(model, settings_of(model, DecoderSettings).form)
    if is_training_call(model):
        set_partly(model, _stock_work(model, can_describe))
    return run_decoder(compact if can_describe else dense, dense, model, args, kwargs)


def _stock_work(model: Any, can_describe: bool) -> str | None:
    """Flash attention takes no square mask, so there the samples are all of the decoder's work."""
    return None if can_describe or reads_boundaries(model.config._attn_implementation) else _STOCK_MASKS


def _can_describe(model: Any, form: DecoderForm) -> bool:
    implementation = model.config._attn_implementation
    return (
        implementation in ("eager", "sdpa")
        and reads_masks(implementation)
        and all(_accepts_description(block, form, model.config) for block in getattr(model, form.stack))
    )


def _accepts_description(wrapped: nn.Module, form: DecoderForm, config: Any) -> bool:
    """Whether nothing but our attention function will look at this block's mask, which then need not be a tensor."""
    block = unwrapped(wrapped)
    if any(hooks_see_keywords(module) for module in wrappers_of(wrapped)) or not has_known_forward(block):
        return False
    for forward, receivers in form.routes:
        if own_class(block).forward is forward:
            return all(_takes_description(block._modules[name], config) for name in receivers if name in block._modules)
    return False


def _takes_description(layer: Any, config: Any) -> bool:
    if layer is None:
        return True
    settings = find_settings(layer)
    if not isinstance(settings, AttentionSettings):
        # These layers are given the padding, and never a causal mask.
        return isinstance(settings, (DeltaNetSettings, MambaSettings))  # Dynamo in torch 2.7 cannot trace a union.
    is_ours = config._attn_implementation in settings.described_under and layer.config is config
    return is_ours and runs_fused_forward(layer) and not hooks_see_keywords(layer)


@dataclass(frozen=True)
class _MaskOverrides:
    functions: tuple[tuple[str, Callable[..., Any]], ...]
    compact: bool
    checks_positions: bool  # The decoder is not Transformers', so the positions that it makes itself may be any.

    def __call__(self, backends: Mapping[str, str]) -> dict[str, object]:
        return {
            name: functools.partial(_make_mask, name, stock, self.compact, self.checks_positions)
            for name, stock in self.functions
        }


def _make_mask(
    name: str, stock: Callable[..., Any], compact: bool, checks_positions: bool, /, *args: Any, **arguments: Any
) -> Any:
    """A MaskDescription where the keys are just this call's tokens, and otherwise Transformers' own mask."""
    if args:
        return stock(*args, **arguments)
    step, config = StepMask.of(arguments.get("attention_mask")), arguments["config"]
    tokens, samples = step.given, step.samples
    embeddings: Any = arguments["inputs_embeds"] if "inputs_embeds" in arguments else arguments.get("input_embeds")
    cache = arguments.get("cache", arguments.get("past_key_values"))
    window = getattr(config, "sliding_window", None) if "sliding" in name else None
    may_be_split = checks_positions and tokens is None and samples is None and cache is None
    describable = (
        compact
        and name in DESCRIBED_MASKS
        and all(key in PLAIN_MASK_ARGUMENTS or value is None for key, value in arguments.items())
        and getattr(config, "is_causal", True)
        and is_empty(cache)
        and ("sliding" not in name or (isinstance(window, int) and window > 0))
        and not (may_be_split and _may_jump(arguments.get("position_ids")))
        and are_plain(embeddings, tokens)
        and (tokens is None or tokens.shape == embeddings.shape[:2])
        and (samples is None or samples.isolates_padding)
    )
    if not describable:
        return step.stock_mask(stock, arguments, is_causal="causal" in name)
    window = window if window is not None and embeddings.shape[1] > window else None
    if samples is not None:
        return MaskDescription(None, samples.host_cu_seqlens, window)
    if tokens is not None:
        tokens = tokens.to(embeddings.device, torch.bool)[:, None, None]
        tokens = None if is_readable(tokens) and tokens.all() else tokens
    return MaskDescription(tokens, None, window)


def _may_jump(positions: Tensor | None) -> bool:
    """Whether Transformers may cut a row at these positions. Fake tensors give no result that could be wrong."""
    if positions is None:
        return False
    return bool((positions.diff() != 1).any()) if is_readable(positions) else torch.compiler.is_compiling()
