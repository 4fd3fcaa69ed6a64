"""From a decoder's call on the whole batch to its call on this rank's stretch, and back from its outputs."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

from hp_modules._core.fusion import settings_of
from hp_modules._core.guards import are_plain
from hp_modules._layers.packing import decoder_call
from hp_modules._layers.packing.leaks import compresses
from hp_modules._layers.packing.samples import Samples, is_readable, read_samples
from hp_modules._parallel.split import SPLIT, Split
from hp_modules._parallel.splittable import cannot_split
from hp_modules._parallel.state import ContextParallel
from hp_modules._parallel.stretch import Stretch

_TOKENS = ("input_ids", "inputs_embeds")
_BOUNDARIES = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
# Qwen3-VL adds image features to the hidden states of its first layers: one row for each True in the mask.
_IMAGE_MASK, _IMAGE_FEATURES = "visual_pos_masks", "deepstack_visual_embeds"
_KNOWN = {*_TOKENS, *_BOUNDARIES, "attention_mask", "position_ids", "cache_position", _IMAGE_MASK, _IMAGE_FEATURES}


def split_of(decoder: nn.Module, parallel: ContextParallel, call: Mapping[str, Any], multiple: int) -> Split:
    """Reads the batch's padding and samples, once for all layers. `multiple` divides the stretch."""
    tokens, mask = decoder_call.tokens_of(call), call.get("attention_mask")
    _require_known(decoder, call, tokens, mask)
    # Gathered keys balance their work by halves of a stretch, and layers take a single token for a step of decoding.
    split = Split(parallel.group, parallel.scheme, len(tokens), tokens.shape[1], math.lcm(multiple, 2), tokens.device)
    if mask is not None and not is_readable(mask):
        split.real = split.filled(mask != 0)
    elif mask is not None and not (real := mask.cpu() != 0).all():
        split.host_real = split.filled(real)
        split.real, split.unpadded = split.host_real.to(tokens.device), _single_runs(split.host_real)
    # Fake tensors do not say where samples begin, so their rows count as unpacked.
    samples = decoder_call.find_samples_of(call, None, False) if is_readable(tokens) else None
    if samples is not None:
        split.host_starts = functional.pad(samples.starts.cpu(), (0, split.total - split.length))
        filled = read_samples(split.host_starts, None, tokens.device)
        split.samples = filled._replace(isolates_padding=samples.isolates_padding)
    elif is_readable(tokens) and _positions_jump(call):
        raise cannot_split(decoder, "position_ids jump, but are not runs from 0: pass cu_seq_lens_q or attention_mask")
    split.positions = split.filled(_positions(decoder, call, split, samples), -1)
    return split


def _require_known(decoder: nn.Module, call: Mapping[str, Any], tokens: Any, mask: Any) -> None:
    if not are_plain(tokens) or tokens.dim() < 2 or tokens.shape[:2].numel() == 0:
        raise cannot_split(decoder, "its tokens must be an ordinary tensor of [rows, length], and not empty")
    if mask is not None and not (are_plain(mask) and mask.shape == tokens.shape[:2]):
        raise cannot_split(decoder, f"attention_mask must be None or the padding, {list(tokens.shape[:2])}")
    if call.get("output_attentions", getattr(decoder.config, "output_attentions", False)):
        raise cannot_split(decoder, "no rank has the weights that output_attentions asks for")
    if call.get("is_causal") is False:
        raise cannot_split(decoder, "is_causal is False")
    positions = call.get("position_ids")
    if positions is not None and positions.shape[-1] != tokens.shape[1]:
        raise cannot_split(decoder, f"position_ids has {positions.shape[-1]} tokens, and the batch {tokens.shape[1]}")
    for name in settings_of(decoder, decoder_call.DecoderSettings).form.arguments:
        if name not in _KNOWN and any(isinstance(leaf, Tensor) for leaf in tree_leaves(call.get(name))):
            raise cannot_split(decoder, f"it is not known how {name} goes with the tokens")


def _single_runs(real: Tensor) -> list[tuple[int, int]] | None:
    firsts = real.int().argmax(1)
    ends, places = firsts + real.sum(1), torch.arange(real.shape[1], device="cpu")
    is_run = torch.equal(real, (places >= firsts[:, None]) & (places < ends[:, None]))
    return list(zip(firsts.tolist(), ends.tolist(), strict=True)) if is_run else None


def _positions_jump(call: Mapping[str, Any]) -> bool:
    """Transformers cuts an unmasked row at such a jump, unless it happens to keep a cache."""
    positions = decoder_call.text_positions(call)
    is_stated = any(call.get(name) is not None for name in ("attention_mask", *_BOUNDARIES))
    return positions is not None and not is_stated and bool((positions.cpu().diff() != 1).any())


def _positions(decoder: nn.Module, call: Mapping[str, Any], split: Split, samples: Samples | None) -> Tensor:
    """The caller's, or those that the decoder would make on one rank."""
    if (given := call.get("position_ids")) is not None:
        return given  # type: ignore[no-any-return]
    if samples is not None:
        return samples.positions(None if split.real is None else split.real[:, : split.length])
    if split.real is not None and numbers_real_tokens(decoder):
        return (split.real[:, : split.length].cumsum(1, dtype=torch.int32) - 1).clamp_min(0).long()
    if (places := call.get("cache_position")) is not None:
        return places[None]  # type: ignore[no-any-return]
    return torch.arange(split.length, device=split.device)[None]


def numbers_real_tokens(decoder: nn.Module) -> bool:
    """Whether the decoder's own positions leave padding out, as those of DeepSeek-V4 do if it has a compressor."""
    return any(map(compresses, decoder.modules()))


def own_call(decoder: nn.Module, call: Mapping[str, Any], split: Split, tells_layers: bool) -> dict[str, Any]:
    """The call for this rank's stretch. Attention finds the split in its mask, and other layers must be told."""
    own = {name: value for name, value in call.items() if name not in _BOUNDARIES}
    own |= {name: split.take(call[name]) for name in (*_TOKENS, "attention_mask") if call.get(name) is not None}
    own |= {"position_ids": split.take(split.positions, -1), "use_cache": False}
    if "cache_position" in settings_of(decoder, decoder_call.DecoderSettings).form.arguments:
        own["cache_position"] = torch.arange(split.start, split.stop, device=split.device)
    if call.get(_IMAGE_MASK) is not None:
        own |= _own_images(call, split)
    return own | {SPLIT: split} if tells_layers else own


def _own_images(call: Mapping[str, Any], split: Split) -> dict[str, Any]:
    """A rank with no image token takes no rows, which still gives its vision tower a gradient to reduce."""
    mask, features = functional.pad(call[_IMAGE_MASK], (0, split.total - split.length)), call.get(_IMAGE_FEATURES)
    if not features:
        return {_IMAGE_MASK: split.take(mask)}
    if is_readable(mask):
        is_image = mask.cpu()
        numbers = is_image.flatten().cumsum(0).view_as(is_image) - 1
        rows = split.take(numbers)[split.take(is_image)].to(features[0].device)
    else:  # A dry run assumes an even share.
        rows = torch.arange(-(-len(features[0]) // split.ranks), device=features[0].device)
    return {_IMAGE_MASK: split.take(mask), _IMAGE_FEATURES: [each.index_select(0, rows) for each in features]}


def whole_outputs(decoder: nn.Module, output: Any, split: Split, keeps_stretch: bool) -> Any:
    """What the decoder would return on one rank. With `keeps_stretch`, its last hidden states are a `Stretch`."""
    last = output[0] if keeps_stretch else None
    made: dict[int, Tensor] = {}

    def whole(own: Tensor) -> Tensor:
        if own is last:
            return Stretch.of(own, split)
        if own.shape[:2] == (split.rows, split.stretch):
            return split.gather(own)
        if own.shape[:1] == (split.rows * split.stretch,):  # Routers flatten the rows.
            return split.gather(own.unflatten(0, (split.rows, -1))).flatten(0, 1).clone()
        raise cannot_split(decoder, f"it returns a tensor of the shape {list(own.shape)}, which is not one of tokens")

    def once(own: Tensor) -> Tensor:
        if id(own) not in made:
            made[id(own)] = whole(own)
        return made[id(own)]

    return tree_map_only(Tensor, once, output)
