"""What a fused decoder does before its own forward: it finds the packed samples and tells every layer of them."""

import inspect
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache

from hp_modules._core.forwards import call_stock
from hp_modules._core.fusion import fusion_of, has_lost_forward
from hp_modules._core.guards import are_plain, unwrapped
from hp_modules._layers.packing.samples import SAMPLES, Samples, find_samples, has_boundaries

# These attention implementations see what a mask shows them. The others read boundaries from their keywords.
_MASKED = (None, "sdpa", "eager", "flex_attention")
_VARLEN = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


class StepMask(NamedTuple):
    """Takes the place of `attention_mask` in the decoder's own forward, which passes it on to our mask functions."""

    given: Tensor | None  # the caller's `attention_mask`
    samples: Samples | None
    compact: bool  # every layer is fused, and can take a description of the mask in place of a tensor

    def stock_mask(self, create: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
        """What one of Transformers' mask functions gives for `arguments`, with the samples hidden from each other."""
        arguments = {**arguments, "attention_mask": self.given}
        if arguments["config"]._attn_implementation not in _MASKED:
            return create(**arguments)
        arguments["position_ids"] = None  # Transformers would look for samples in them a second time.
        if self.samples is None:
            return create(**arguments)
        numbers = self.samples.numbers()
        return create(**arguments, and_mask_function=lambda row, head, i, j: numbers[row, i] == numbers[row, j])


def argument_names(decoder: nn.Module) -> tuple[str, ...]:
    """The names of the forward's positional arguments. A factory keeps them in the setting `arguments`."""
    parameters = list(inspect.signature(type(decoder).forward).parameters.values())[1:]
    return tuple(parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD)


def run_decoder(
    with_our_masks: Callable[..., Any], model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], compact: bool
) -> Any:
    """`with_our_masks` is the decoder's own forward, with mask functions that take a `StepMask`."""
    names = fusion_of(model).settings["arguments"]
    if len(args) > len(names):  # The stock forward has the right error for this.
        return call_stock(model, *args, **kwargs)
    call = dict(**dict(zip(names, args, strict=False)), **kwargs)
    mask, samples = call.get("attention_mask"), _samples_of(model, call)
    if any(_reads_samples(unwrapped(block)) for block in model.layers):
        call[SAMPLES] = samples
    if mask is not None and not (isinstance(mask, Tensor) and mask.dim() == 2):
        if samples is not None and has_boundaries(call):
            call["attention_mask"] = _restrict(mask, samples)
        return call_stock(model, **call)
    if samples is not None and call.get("position_ids") is None:
        call["position_ids"] = samples.positions(None if mask is None else mask.to(samples.starts.device) != 0)
    if samples is not None and model.config._attn_implementation not in _MASKED:
        call.update(_varlen_keywords(model, call, samples))
        mask = None if samples.isolates_padding else mask
    call["attention_mask"] = StepMask(mask, samples, compact)
    return with_our_masks(model, **call)


def _samples_of(model: Any, call: dict[str, Any]) -> Samples | None:
    """The samples of a call, provided that this model can keep them apart."""
    tokens = call.get("input_ids") if call.get("inputs_embeds") is None else call["inputs_embeds"]
    mask = call.get("attention_mask")
    positions: Any = call.get("position_ids")
    cache = call.get("past_key_values") if call.get("cache") is None else call["cache"]
    masked = model.config._attn_implementation in _MASKED
    if positions is not None and positions.dim() == 3:  # Multimodal positions may have those of the text in front.
        positions = positions[0] if len(positions) == 4 else None
    is_new = cache is None or (type(cache) is DynamicCache and cache.get_seq_length() == 0)
    if not has_boundaries(call) and (positions is None or not is_new or (cache is not None and not model.training)):
        return None
    if not isinstance(tokens, Tensor) or tokens.dim() < 2 or tokens.shape[1] < 2 or not are_plain(tokens, positions):
        return None
    if not has_boundaries(call) and (positions.dim() != 2 or positions.shape[1] != tokens.shape[1]):
        return None
    blocks = [unwrapped(block) for block in model.layers]
    if not masked and (not is_new or _is_flash_attentions_alone(call, blocks)):
        return None
    real = mask != 0 if isinstance(mask, Tensor) and mask.shape == tokens.shape[:2] else None
    # With neither a mask nor a cache Transformers takes any jump in the positions for a new sample, and so do we.
    use_cache = getattr(model.config, "use_cache", False) if call.get("use_cache") is None else call["use_cache"]
    use_cache = use_cache and not (model.training and model.gradient_checkpointing and torch.is_grad_enabled())
    samples = find_samples(call, tokens, positions, real, masked and mask is None and cache is None and not use_cache)
    if samples is None:
        return None
    leaks = [reason for block in blocks if (reason := _leak(block, call, samples, cache)) is not None]
    if is_new and not leaks:
        if cache is None and any(_compressor(block) is not None for block in blocks):
            call["use_cache"] = False
        return samples
    cause = leaks[0] if is_new else "the cache holds tokens"
    message = f"the packed samples of this batch cannot be kept apart: {cause}"
    if samples.boundaries is not None:
        raise ValueError(message)
    torch._assert_async(~samples.starts.any(), message)
    return None


def _is_flash_attentions_alone(call: Mapping[str, Any], blocks: list[nn.Module]) -> bool:
    """Flash attention has all that it needs, and no other layer mixes tokens.

    Its boundaries are then left unread, since under context parallelism they cover more than this rank's tokens.
    """
    described = all(call.get(name) is not None for name in _VARLEN) and call.get("attention_mask") is None
    return described and not any(_reads_samples(block) for block in blocks)


def _reads_samples(block: nn.Module) -> bool:
    """Whether the block mixes tokens in a way that no attention mask reaches."""
    return "linear_attn" in block._modules or _compressor(block) is not None


def _compressor(block: nn.Module) -> nn.Module | None:
    return getattr(block._modules.get("self_attn"), "compressor", None)


def _is_fused(module: nn.Module) -> bool:
    module = unwrapped(module)
    return "_hp_fusion" in vars(module) and not has_lost_forward(module)


def _leak(block: nn.Module, call: Mapping[str, Any], samples: Samples, cache: object) -> str | None:
    """How a sample would read another in this decoder block, or None if it cannot."""
    if _compressor(block) is not None:
        if samples.boundaries is None:
            return "compressed attention needs their lengths, which torch.compile does not know"
        if cache is not None or call.get("use_cache"):
            return "a cache of compressed entries holds one sample a row, so pass use_cache=False"
        return None if _is_fused(block.get_submodule("self_attn")) else "a compressed attention layer is not fused"
    if call.get("cu_seq_lens_q") is not None and call.get("seq_idx") is not None:
        return None  # Given both, Transformers' own convolutions and delta rule keep samples apart or refuse.
    if "post_attention_convolution" in block._modules:
        return "this model's convolutions run across them"
    layer = block._modules.get("linear_attn")
    if layer is None or (_is_fused(layer) and "chunk_gated_delta_rule" not in vars(unwrapped(layer))):
        return None
    return "a gated delta net is not fused, or this release of Transformers cannot tell it where they begin"


def _restrict(mask: object, samples: Samples) -> Tensor:
    """A caller's own `[B, 1 or N, S, S]` mask, boolean or additive, with other samples hidden."""
    if not isinstance(mask, Tensor) or mask.dim() != 4:
        raise ValueError(f"packed samples need an attention_mask of 2 or 4 axes, not a {type(mask).__name__}")
    numbers = samples.numbers().to(mask.device)[:, None, :, None]
    return torch.where(numbers == numbers.mT, mask, torch.finfo(mask.dtype).min if mask.is_floating_point() else False)


def _varlen_keywords(model: Any, call: Mapping[str, Any], samples: Samples) -> dict[str, Any]:
    """What flash attention needs to keep the samples apart. In one unmasked row it finds them from the positions."""
    unmasked = call.get("attention_mask") is None
    if unmasked and all(call.get(name) is not None for name in _VARLEN):
        return {}
    if unmasked and not has_boundaries(call) and len(samples.starts) == 1:
        return {}
    if samples.boundaries is None and not has_boundaries(call):  # A traced batch may well hold no packed samples.
        torch._assert_async(~samples.starts.any(), "compiled flash attention needs cu_seq_lens_q for packed samples")
        return {}
    if samples.boundaries is None or not samples.isolates_padding:
        raise ValueError(
            f"{model.config._attn_implementation} cannot keep these packed samples apart: "
            f"pass {', '.join(_VARLEN)} and no attention_mask"
        )
    longest = max(end - start for start, end in pairwise(samples.boundaries))
    return dict(zip(_VARLEN, (samples.cu_seqlens, samples.cu_seqlens, longest, longest), strict=True))
