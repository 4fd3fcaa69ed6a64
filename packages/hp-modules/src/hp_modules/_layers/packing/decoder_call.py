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
from hp_modules._core.stock_calls import CACHE_NAMES, decode, is_short_prompt
from hp_modules._layers.delta_net.fragments import FRAGMENT, looks_cut
from hp_modules._layers.packing.implementations import reads_boundaries, reads_masks
from hp_modules._layers.packing.leaks import Mixers, compresses, leak_through, mixers_in, reads_samples, token_mixers
from hp_modules._layers.packing.samples import (
    SAMPLES,
    UNREAD,
    Samples,
    find_samples,
    has_boundaries,
    is_readable,
    refuse,
    samples_at,
)
from hp_modules._layers.packing.square_masks import attention_masks, is_square, restarts_kept_apart, restricted
from hp_modules._parallel.state import parallel_of
from hp_modules._recognition.attention import DecoderForm, recognise_decoder

# The keyword under which a model that makes its decoder's masks passes on the `StepMask` that it made them from.
PADDING = "hp_padding"
_VARLEN = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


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
        if self.samples is None or not is_causal or not reads_masks(arguments["config"]._attn_implementation):
            return create(**arguments)
        cache = "cache" if "cache" in arguments else "past_key_values"
        if self.samples.isolates_padding:  # Transformers finds samples in positions only if it has no mask or cache.
            return create(
                **{**arguments, "attention_mask": None, cache: None, "position_ids": self.samples.positions(None)}
            )
        numbers, theirs = self.samples.numbers(), arguments.get("and_mask_function")
        positions = arguments.get("position_ids")
        if self.given is None and arguments.get(cache) is None and positions is not None:
            # These are the cuts that Transformers would make. Given the positions, it would pass them to our function.
            numbers = numbers + nn.functional.pad(positions.diff() != 1, (1, 0)).cumsum(1, dtype=torch.int32)

        def same_sample(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            same = numbers[row, query] == numbers[row, key]
            return same if theirs is None else same & theirs(row, head, query, key)

        return create(**{**arguments, "position_ids": None, "and_mask_function": same_sample})


def is_empty(cache: Any) -> bool:
    if type(cache) is not DynamicCache:
        return cache is None
    try:
        return not cache.get_seq_length()
    except ValueError:  # Before Transformers 5.25, a cache with no attention layer has no length.
        return not cache.has_previous_state()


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
    padding = call.pop(PADDING, None)
    if (parallel := parallel_of(model)) is not None:
        from hp_modules._parallel import decoder  # It imports this file.

        if decoder.is_split_call(model, parallel, call):
            return decoder.run_split(model, parallel, call)
    blocks = [unwrapped(block) for block in getattr(model, form.stack)]
    mixers = mixers_in(blocks, settings.mixers)
    mask, is_known = call.get("attention_mask"), _is_known_call(model, form, blocks, call)
    if any(map(reads_samples, mixers)) and _looks_cut(model, form, blocks, call):
        call[FRAGMENT] = True
    samples = _samples_of(model, call, padding, mixers) if is_known else None
    # Stock code may refuse boundaries that we take, even those of a single sample.
    if samples is None and not (is_known and has_boundaries(call)) and is_short_prompt(tokens_of(call), _cache(call)):
        return decode(call_stock, model, **call)
    # A user's wrapper around a block may take no further keyword, so it is spared one that says nothing.
    is_wrapped = not all(type(block).forward.__module__.startswith("transformers.") for block in blocks)
    has_news = samples is not None or has_boundaries(call)
    if any(reads_samples(mixer) for mixer in mixers) and (has_news or not is_wrapped):
        call[SAMPLES] = samples
        if not is_known and has_boundaries(call):
            call[UNREAD] = True
    if not _is_padding(mask):
        return call_stock(model, **(call if samples is None else _with_masks_cut(model, call, padding, samples)))
    if samples is None:
        # An offset in `cache_position` moves the mask's diagonal.
        is_plain = is_known and call.get("cache_position") is None and not _stock_may_split(call)
        return (preferred if is_plain else dense)(model, **call)
    if call.get("position_ids") is None:
        call["position_ids"] = samples.positions(None if mask is None else mask.to(samples.starts.device) != 0)
    if not reads_masks(model.config._attn_implementation):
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
    if mask is not None or has_boundaries(call) or _may_keep_cache(model, call):
        refuse(samples, f"{type(model).__name__} needs position_ids that restart, no attention_mask and no cache")
    return call_stock(model, **call)


def _is_known_call(model: Any, form: DecoderForm, blocks: list[nn.Module], call: Mapping[str, Any]) -> bool:
    """Whether this is causal or fully masked attention by Transformers' own functions, with no unusual cache.

    In any other call positions, masks and boundaries mean what they mean in stock, and we do not read them.
    """
    implementation, cache = model.config._attn_implementation, _cache(call)
    if not reads_masks(implementation) and not reads_boundaries(implementation):
        return False
    if cache is not None and type(cache) is not DynamicCache:
        return False
    if call.get("cu_seq_lens_k") is not None and not is_empty(cache):  # These count the cache's tokens too.
        return False
    masks = attention_masks(call.get("attention_mask"))
    if reads_masks(implementation) and masks and not any(_is_padding(mask) for mask in masks):
        return True  # Masks that come ready made decide by themselves, as PaliGemma's do.
    switches = (call.get("is_causal"), getattr(model.config, "is_causal", None))
    layers = [block._modules.get(name) for block in blocks for name in form.self_attention]
    return all(switch is None or switch for switch in switches) and all(
        getattr(unwrapped(layer), "is_causal", True) for layer in layers if layer is not None
    )


def _looks_cut(model: Any, form: DecoderForm, blocks: list[nn.Module], call: Mapping[str, Any]) -> bool:
    positions = text_positions(call)
    if positions is None or not is_readable(positions) or not is_empty(_cache(call)):
        return False
    layers = (block._modules.get(name) for block in blocks for name in form.self_attention)
    return looks_cut(
        positions, model.config._attn_implementation, (unwrapped(each) for each in layers if each is not None)
    )


def _is_padding(mask: object) -> bool:
    return mask is None or (isinstance(mask, Tensor) and mask.dim() == 2)


def _cache(call: Mapping[str, Any]) -> Any:
    caches = [call[name] for name in CACHE_NAMES if call.get(name) is not None]
    return caches[0] if caches else None


def _may_keep_cache(model: Any, call: Mapping[str, Any]) -> bool:
    use_cache = getattr(model.config, "use_cache", False) if call.get("use_cache") is None else call["use_cache"]
    recomputes = model.training and getattr(model, "gradient_checkpointing", False) and torch.is_grad_enabled()
    return _cache(call) is not None or bool(use_cache and not recomputes)


def _stock_may_split(call: Mapping[str, Any]) -> bool:
    """With neither a mask nor a cache, Transformers' masks cut a row at any step in its positions other than 1."""
    if call.get("position_ids") is None or call.get("attention_mask") is not None or _cache(call) is not None:
        return False
    positions = text_positions(call)
    return positions is None or not is_readable(positions) or bool((positions.cpu().diff() != 1).any())


def tokens_of(call: Mapping[str, Any]) -> Any:
    return call.get("input_ids") if call.get("inputs_embeds") is None else call["inputs_embeds"]


def text_positions(call: Mapping[str, Any]) -> Tensor | None:
    """`[B or 1, S]`, or None if the call has no such positions. Multimodal ones may have the text's in front."""
    positions, tokens = call.get("position_ids"), tokens_of(call)
    if not isinstance(positions, Tensor) or not isinstance(tokens, Tensor) or not are_plain(positions):
        return None
    positions = positions[0] if positions.dim() == 3 and len(positions) == 4 else positions
    fits = positions.dim() == 2 and positions.shape[1:] == tokens.shape[1:2] and len(positions) in (1, len(tokens))
    return positions if fits else None


def find_samples_of(call: Mapping[str, Any], padding: StepMask | None, has_mixers: bool) -> Samples | None:
    tokens, positions = tokens_of(call), text_positions(call)
    if not isinstance(tokens, Tensor) or tokens.dim() < 2 or tokens.shape[1] < 2 or not are_plain(tokens):
        return None
    if positions is None and not has_boundaries(call):
        return None
    mask = call.get("attention_mask") if padding is None else padding.given
    if mask is None:
        return find_samples(call, tokens, positions, None)
    if _is_padding(mask):
        fits = are_plain(mask) and mask.shape == tokens.shape[:2]
        return find_samples(call, tokens, positions, mask != 0) if fits else None
    if has_boundaries(call):
        return find_samples(call, tokens, None, None)
    # The caller's own mask decides what attention sees. The other layers follow it only where it keeps samples apart.
    assert positions is not None
    starts = restarts_kept_apart(mask, positions.expand(tokens.shape[:2])) if has_mixers else None
    return None if starts is None else samples_at(starts, tokens)


def _samples_of(model: Any, call: dict[str, Any], padding: StepMask | None, mixers: list[nn.Module]) -> Samples | None:
    """The samples of a call, provided that this model can keep them apart."""
    cache = _cache(call)
    is_new = is_empty(cache)
    if not has_boundaries(call) and (not is_new or (cache is not None and not model.training)):
        return None
    # Under context parallelism flash attention's boundaries cover more than this rank's tokens, so they stay unread.
    if not reads_masks(model.config._attn_implementation) and (
        not is_new or (_has_varlen_keywords(call) and not mixers)
    ):
        return None
    samples = find_samples_of(call, padding, len(mixers) > 0)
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


def _with_masks_cut(model: Any, call: dict[str, Any], padding: StepMask | None, samples: Samples) -> dict[str, Any]:
    """A call that came with its masks made, with the samples hidden from each other."""
    mask = call["attention_mask"]
    if padding is None and not has_boundaries(call):  # The samples were read from the mask.
        return call
    if not reads_masks(model.config._attn_implementation):
        return {**call, **_varlen_keywords(model, {**call, "attention_mask": None}, samples)}
    can_cut = all(each is None or is_square(each, samples.starts.shape[1]) for each in attention_masks(mask))
    if padding is not None and padding.given is not None and not can_cut:
        refuse(samples, f"{model.config._attn_implementation} needs position_ids that restart, and no attention_mask")
    return {**call, "attention_mask": restricted(mask, samples)}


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
