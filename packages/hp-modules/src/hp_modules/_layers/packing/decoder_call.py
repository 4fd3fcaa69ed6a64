"""What a fused decoder does before its own forward: it finds the packed samples and tells every layer of them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache

from hp_modules._core.forwards import by_name, call_stock
from hp_modules._core.fusion import settings_of
from hp_modules._core.guards import are_plain, unwrapped
from hp_modules._layers.packing.leaks import Mixers, compresses, leak_through, mixers_in, reads_samples, token_mixers
from hp_modules._layers.packing.samples import SAMPLES, Samples, find_samples, has_boundaries, refuse
from hp_modules._recognition.attention import DecoderForm, recognise_decoder

# These attention implementations see what a mask shows them. The others read boundaries from their keywords.
_MASKED = (None, "sdpa", "eager", "flex_attention")
_VARLEN = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
_ATTENTION_MASKS = ("full_attention", "sliding_attention", "chunked_attention")


@dataclass(frozen=True)
class DecoderSettings:
    form: DecoderForm
    mixers: Mixers


def decoder_settings(decoder: nn.Module) -> DecoderSettings:
    """What `run_decoder` needs to find in the decoder's fusion."""
    form = recognise_decoder(decoder)
    return DecoderSettings(form, token_mixers(decoder, form))


class StepMask(NamedTuple):
    """Takes the place of `attention_mask` in the decoder's own forward, which passes it on to our mask functions."""

    given: Any  # the caller's `attention_mask`
    samples: Samples | None = None

    @staticmethod
    def of(mask: object) -> "StepMask":
        return mask if isinstance(mask, StepMask) else StepMask(mask)

    def stock_mask(self, create: Callable[..., Any], arguments: Mapping[str, Any], is_causal: bool = True) -> Any:
        """What one of Transformers' mask functions gives for `arguments`, with the samples hidden from each other."""
        arguments = {**arguments, "attention_mask": self.given}
        if self.samples is None or not is_causal or arguments["config"]._attn_implementation not in _MASKED:
            return create(**arguments)
        if self.samples.isolates_padding:  # Transformers finds samples in positions only if it has no mask or cache.
            cache = "cache" if "cache" in arguments else "past_key_values"
            return create(
                **{**arguments, "attention_mask": None, cache: None, "position_ids": self.samples.positions(None)}
            )
        numbers, theirs = self.samples.numbers(), arguments.get("and_mask_function")

        def same_sample(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            same = numbers[row, query] == numbers[row, key]
            return same if theirs is None else same & theirs(row, head, query, key)

        return create(**{**arguments, "position_ids": None, "and_mask_function": same_sample})


def is_empty(cache: Any) -> bool:
    return cache is None or (type(cache) is DynamicCache and cache.get_seq_length() == 0)


def run_decoder(
    preferred: Callable[..., Any], dense: Callable[..., Any], model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Both callables are the decoder's own forward, with mask functions that take a `StepMask`.

    `preferred` may describe masks rather than build them, which is right only once the samples are known.
    """
    settings = settings_of(model, DecoderSettings)
    form = settings.form
    if len(args) > len(form.arguments):  # The stock forward has the right error for this.
        return call_stock(model, *args, **kwargs)
    call = dict(**by_name(form.arguments, args), **kwargs)
    mixers = mixers_in([unwrapped(block) for block in getattr(model, form.stack)], settings.mixers)
    mask, positions = call.get("attention_mask"), _text_positions(call)
    samples = _samples_of(model, call, positions, mixers)
    if any(reads_samples(mixer) for mixer in mixers):
        call[SAMPLES] = samples
    if mask is not None and not (isinstance(mask, Tensor) and mask.dim() == 2):
        # A vision-language model makes a dict of masks for its decoder. Flash attention needs boundaries instead.
        if samples is not None and model.config._attn_implementation not in _MASKED:
            call.update(_varlen_keywords(model, {**call, "attention_mask": None}, samples))
        elif samples is not None and isinstance(mask, dict):
            call["attention_mask"] = {
                kind: _restrict(each, samples) if kind in _ATTENTION_MASKS else each for kind, each in mask.items()
            }
        elif samples is not None and has_boundaries(call):
            call["attention_mask"] = _restrict(mask, samples)
        return call_stock(model, **call)
    if samples is None:
        # Transformers may find samples in positions that we could not read. An offset moves the mask's diagonal.
        is_unread = mask is None and positions is None and call.get("position_ids") is not None and _rows(call) != 3
        return (dense if is_unread or call.get("cache_position") is not None else preferred)(model, **call)
    if call.get("position_ids") is None:
        call["position_ids"] = samples.positions(None if mask is None else mask.to(samples.starts.device) != 0)
    if model.config._attn_implementation not in _MASKED:
        call.update(_varlen_keywords(model, call, samples))
        return call_stock(model, **{**call, "attention_mask": None if samples.isolates_padding else mask})
    if form.takes_step_mask:
        return preferred(model, **{**call, "attention_mask": StepMask(mask, samples)})
    if not form.masks_by_positions:
        refuse(samples, f"{type(model).__name__} cannot be told where they begin")
        return call_stock(model, **call)
    if samples.isolates_padding:  # This decoder reads its mask, so Transformers must find the samples by itself.
        return call_stock(
            model, **{**call, "attention_mask": None, "use_cache": False, "position_ids": samples.positions(None)}
        )
    if mask is not None or has_boundaries(call):
        refuse(samples, f"{type(model).__name__} needs position_ids that restart, and no attention_mask")
    return call_stock(model, **{**call, "use_cache": False})


def _rows(call: Mapping[str, Any]) -> int | None:
    """How many kinds of position a multimodal call has."""
    return len(call["position_ids"]) if call["position_ids"].dim() == 3 else None


def _tokens(call: Mapping[str, Any]) -> Any:
    return call.get("input_ids") if call.get("inputs_embeds") is None else call["inputs_embeds"]


def _text_positions(call: Mapping[str, Any]) -> Tensor | None:
    """`[B or 1, S]`, or None if the call has no such positions. Multimodal ones may have the text's in front."""
    positions, tokens = call.get("position_ids"), _tokens(call)
    if not isinstance(positions, Tensor) or not isinstance(tokens, Tensor) or not are_plain(positions):
        return None
    positions = positions[0] if _rows(call) == 4 else positions
    return positions if positions.dim() == 2 and positions.shape[1:] == tokens.shape[1:2] else None


def _samples_of(model: Any, call: dict[str, Any], positions: Tensor | None, mixers: list[nn.Module]) -> Samples | None:
    """The samples of a call, provided that this model can keep them apart."""
    tokens, mask = _tokens(call), call.get("attention_mask")
    cache = call.get("past_key_values") if call.get("cache") is None else call["cache"]
    masked, is_new = model.config._attn_implementation in _MASKED, is_empty(cache)
    if not has_boundaries(call) and (positions is None or not is_new or (cache is not None and not model.training)):
        return None
    if not isinstance(tokens, Tensor) or tokens.dim() < 2 or tokens.shape[1] < 2 or not are_plain(tokens):
        return None
    # Under context parallelism flash attention's boundaries cover more than this rank's tokens, so they stay unread.
    if not masked and (not is_new or (_has_varlen_keywords(call) and not mixers)):
        return None
    real = mask != 0 if isinstance(mask, Tensor) and mask.shape == tokens.shape[:2] else None
    # With neither a mask nor a cache Transformers takes any jump in the positions for a new sample, and so do we.
    use_cache = getattr(model.config, "use_cache", False) if call.get("use_cache") is None else call["use_cache"]
    recomputes = model.training and getattr(model, "gradient_checkpointing", False) and torch.is_grad_enabled()
    split_at_gaps = masked and mask is None and cache is None and (recomputes or not use_cache)
    samples = find_samples(call, tokens, positions, real, split_at_gaps)
    if samples is None:
        return None
    kinds = settings_of(model, DecoderSettings).mixers
    reasons = [leak_through(mixer, kinds, call, samples, cache) for mixer in mixers]
    leaks = [reason for reason in reasons if reason is not None]
    if leaks or not is_new:
        refuse(samples, leaks[0] if is_new else "the cache holds tokens")
        return None
    if any(compresses(mixer) for mixer in mixers):
        call["use_cache"] = False
    return samples


def _restrict(mask: object, samples: Samples) -> Tensor:
    """A `[B, 1 or N, S, S]` mask, boolean or additive, with other samples hidden. None stands for a causal one."""
    if mask is None:
        mask = samples.starts.new_ones(1, 1, *[samples.starts.shape[1]] * 2).tril()
    if not isinstance(mask, Tensor) or mask.dim() != 4:
        raise ValueError(f"packed samples need an attention_mask of 2 or 4 axes, not a {type(mask).__name__}")
    numbers = samples.numbers().to(mask.device)[:, None, :, None]
    return torch.where(numbers == numbers.mT, mask, torch.finfo(mask.dtype).min if mask.is_floating_point() else False)


def _has_varlen_keywords(call: Mapping[str, Any]) -> bool:
    return call.get("attention_mask") is None and all(call.get(name) is not None for name in _VARLEN)


def _varlen_keywords(model: Any, call: Mapping[str, Any], samples: Samples) -> dict[str, Any]:
    """What flash attention needs to keep the samples apart. In one unmasked row it finds them from the positions."""
    is_one_row = call.get("attention_mask") is None and not has_boundaries(call) and len(samples.starts) == 1
    if is_one_row or _has_varlen_keywords(call):
        return {}
    if samples.boundaries is None or not samples.isolates_padding:
        refuse(samples, f"{model.config._attn_implementation} needs {', '.join(_VARLEN)} and no attention_mask")
        return {}
    longest = max(end - start for start, end in pairwise(samples.boundaries))
    return dict(zip(_VARLEN, (samples.cu_seqlens, samples.cu_seqlens, longest, longest), strict=True))
