"""The layer's own forward runs, but leaves the latent unexpanded and builds no mask until a route is chosen."""

import functools
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hp_modules._core.errors import LeftAlone
from hp_modules._core.factory import Context
from hp_modules._core.forwards import holds_fused_forward, runs_fused_forward
from hp_modules._core.function_copy import used_globals
from hp_modules._core.fusion import (
    fusion_of,
    is_in_effect,
    is_training_call,
    replace_children,
    replacement,
    set_partly,
    settings_of,
)
from hp_modules._core.guards import are_plain, unwrapped
from hp_modules._core.recompute import recomputing
from hp_modules._layers.attention.layer import LayerOverrides
from hp_modules._layers.attention.mask_description import MaskDescription
from hp_modules._layers.indexed_attention import absorbed, masked
from hp_modules._layers.indexed_attention.indexer import (
    SELECTIONS,
    CausalKeys,
    has_our_selection,
    is_plain_batch,
    refuse_samples,
    replace_indexer,
    rule_of,
)
from hp_modules._layers.packing.implementations import is_stock_sdpa, reads_masks, require_shipped_sdpa
from hp_modules._layers.packing.samples import SAMPLES, Samples, has_boundaries, restarts, stated_starts
from hp_modules._layers.packing.settings import MixerSettings
from hp_modules._layers.rms_norm import RMSNorm
from hp_modules._layers.sparse_attention.parts import is_ours_alone, replace_part
from hp_modules._parallel.counts import SplitCounts
from hp_modules._parallel.split import SPLIT
from hp_modules._parallel.splittable import Splittable, cannot_split
from hp_modules._recognition.attention import EAGER, interface_name, recognise_sinks
from hp_modules._recognition.rope import recognise_rope, rope_helpers
from hp_ops.parallel import all_gather

_MAKE_MASK = "build_attention_mask_from_topk"
_FUSED_PARTS = "only its indexer and RoPE are fused"


@dataclass(frozen=True)
class IndexedSettings(MixerSettings, Splittable):
    expand_kv: Callable[..., Any] | None  # the class's method, whose work the absorbed route does, if it has a latent
    make_mask: Any  # Transformers' helper, which comes with the counts
    sinks: str | None  # the name of the parameter that its eager attention takes for sinks

    def serves(self, implementation: str) -> bool:
        """Whether our operators compute what this implementation of attention does."""
        if self.sinks is None:
            return is_stock_sdpa(implementation)
        return implementation == "eager" and reads_masks(implementation)

    def stock_work(self, layer: Any) -> str | None:
        """Why a training step of the layer runs Transformers' attention, if its configuration says that it will."""
        if not self.serves(implementation := layer.config._attn_implementation):
            return f"attention keeps the {implementation} implementation; {_FUSED_PARTS}"
        return (
            f"attention keeps its own function, because it has dropout; {_FUSED_PARTS}"
            if layer.attention_dropout
            else None
        )

    def why_not_split(self, layer: Any) -> str | None:
        if self.make_mask is None:
            return "its sparse attention is split from Transformers 5.26 on"
        if layer.training and layer.attention_dropout > 0:
            return "its attention has dropout"
        if not self.serves(layer.config._attn_implementation):
            kind, name = ("SDPA", "sdpa") if self.sinks is None else ("eager function", "eager")
            return f"its attention is not Transformers' own {kind}, so load the model with attn_implementation='{name}'"
        if layer.indexer is not None and not is_ours_alone(layer.indexer):
            return "its indexer has a hook or a wrapper, or is no longer fused"
        if self.expand_kv is None or (layer.indexer is not None and rule_of(layer.indexer).group > 1):
            return "only latent attention whose indexer picks single tokens is split"
        return None

    def stand_in(self, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A layer that can be given an earlier selection returns its own too."""
        rest = (None, None) if "prev_topk_indices" in kwargs else (None,)
        return super().stand_in(layer, *args, **kwargs), *rest


def replace_layer(layer: Any, context: Context) -> nn.Module:
    require_shipped_sdpa()
    notes, ropes = [], []
    for name, helper in rope_helpers(layer).items():
        try:
            ropes.append((name, recognise_rope(helper), helper))
        except LeftAlone as refusal:
            notes.append(f"{type(layer).__name__} keeps its own {name}: {refusal}")
    if interface_name(layer) is None:
        raise LeftAlone("something else has replaced its registry of attention functions")
    helpers, with_sinks = used_globals(type(layer).forward), None
    if layer._parameters:
        with suppress(LeftAlone):
            with_sinks = recognise_sinks(layer, helpers[EAGER]), helpers[EAGER]
    dense = LayerOverrides(interface_name(layer), tuple(ropes), with_sinks)
    expand_kv, sinks = getattr(type(layer), "expand_kv", None), None if with_sinks is None else with_sinks[0]
    settings = IndexedSettings(expand_kv, helpers.get(_MAKE_MASK), sinks)
    forward = _forward_with_mask if settings.make_mask is None else _forward
    fused = replacement(
        layer, context, forward, overrides=(_Overrides(dense), dense), notes=notes, partly=settings.stock_work(layer),
        settings=settings,
    )  # fmt: skip
    if layer.indexer is not None:
        fused.indexer = replace_part(replace_indexer, layer.indexer, context)
    replace_children(fused, ["q_a_layernorm", "kv_a_layernorm", "q_norm", "k_norm"], RMSNorm, context)
    return fused


def _forward(own: Callable[..., Any], dense: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    counts = kwargs.get("attention_mask")
    if isinstance(counts, SplitCounts):
        if (reason := settings_of(layer, IndexedSettings).why_not_split(layer)) is not None:
            raise cannot_split(layer, reason)
        kwargs.pop(SPLIT, None)
        return own(_OnStretch(layer, counts), *args, **kwargs)
    if layer.indexer is not None and isinstance(counts, Tensor) and counts.dim() == 2:
        indexer = unwrapped(layer.indexer)
        if not ((runs_fused_forward(indexer) or holds_fused_forward(indexer)) and is_in_effect(indexer)):
            refuse_samples(kwargs.get(SAMPLES))
        elif SAMPLES not in kwargs:
            kwargs[SAMPLES] = _own_samples(args[0], counts, kwargs)
    with recomputing(layer, args[0]):
        return own(_Unexpanded(layer), *args, **kwargs)


def _forward_with_mask(
    own: Callable[..., Any], dense: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """The forward for 5.25 and before. A mask that is a tensor may say anything, so the stock indexer reads it."""
    mask = kwargs.get("attention_mask")
    if not isinstance(mask, MaskDescription):
        kwargs.pop(SAMPLES, None)  # The mask keeps them apart.
        return dense(layer, *args, **kwargs)
    kwargs["attention_mask"] = CausalKeys(mask, kwargs.get(SAMPLES))
    return own(_Unmasked(layer), *args, **kwargs)


def _own_samples(hidden: Tensor, counts: Tensor, keywords: Mapping[str, Any]) -> Samples | None:
    """The packed samples, for a layer whose decoder is not fused. No value is read, so the layer does not wait."""
    (rows, length), positions = hidden.shape[:2], keywords.get("position_ids")
    if length < 2 or counts.shape[1] != length + 1 or not are_plain(counts, positions):
        return None
    if has_boundaries(keywords):
        return Samples(stated_starts(keywords, rows, length))
    if positions is None or positions.shape not in ((1, length), (rows, length)):
        return None
    return Samples(restarts(positions.expand(rows, length), counts.diff() > 0))


class _Unexpanded:
    """A layer as its own forward should see it. A latent and its rotary key reach `_attend` as key and value."""

    def __init__(self, layer: Any) -> None:
        self.layer, self.indexer = layer, layer.indexer
        if layer.indexer is not None and not has_our_selection(layer.indexer):
            self.indexer = functools.partial(_without_repeats, layer.indexer)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.layer, name)

    def expand_kv(self, latent: Tensor, rotary_key: Tensor) -> tuple[Tensor, Tensor]:
        return latent, rotary_key


class _OnStretch(_Unexpanded):
    """A layer that holds one rank's queries. It gathers the latents and rotary keys of the ranks up to its own."""

    def __init__(self, layer: Any, counts: SplitCounts) -> None:
        self.layer, self.indexer, self.counts = layer, layer.indexer, counts

    def expand_kv(self, latent: Tensor, rotary_key: Tensor) -> tuple[Tensor, Tensor]:
        if not are_plain(latent, rotary_key):
            raise cannot_split(self.layer, "its keys are not ordinary tensors")
        split = self.counts.split
        keys = all_gather(torch.cat((latent, rotary_key), 3), 2, split.group)[:, :, : split.stop]
        return keys[..., : latent.shape[3]].to(latent.dtype), keys[..., latent.shape[3] :].to(rotary_key.dtype)


class _ConfigOfKernel:
    _attn_implementation = "hp"


class _Unmasked(_Unexpanded):
    """In 5.25 and before a layer builds no mask if its config names an implementation that takes indices."""

    config = _ConfigOfKernel()


def _without_repeats(indexer: nn.Module, /, **arguments: Any) -> Tensor:
    """A hook may list a token twice, or one past the keys. The stock mask ignores both, but our operator does not."""
    indices: Tensor = indexer(**arguments)
    if not are_plain(indices):
        return indices
    keys = arguments["attention_mask"].shape[-1] - 1
    # Ascend sorts integers on its slow AI CPU. fp32 holds them exactly up to 2^24.
    indices = (indices.float() if keys <= 2**24 else indices).sort().values
    is_repeat = nn.functional.pad(indices.diff() == 0, (1, 0))
    return indices.masked_fill(is_repeat | (indices >= keys), -1).int()


@dataclass(frozen=True)
class _Overrides:
    dense: LayerOverrides

    def __call__(self, backends: Mapping[str, str]) -> dict[str, object]:
        overrides, name = self.dense(backends), str(self.dense.registry)
        return overrides | {name: _Registry(overrides[name]), _MAKE_MASK: _no_mask}


def _no_mask(*args: Any, **kwargs: Any) -> None:
    return None


class _Registry:
    def __init__(self, dense: Any) -> None:
        self._dense = dense

    def get_interface(self, implementation: str, default: Callable[..., Any]) -> Callable[..., Any]:
        return functools.partial(_attend, self._dense, default)


def _attend(
    registry: Any, eager: Callable[..., Any], seen: _Unexpanded, query: Tensor, key: Tensor, value: Tensor,
    causal: CausalKeys | None, /, **options: Any,
) -> Any:  # fmt: skip
    """query is `[B,N,S,D]`. Returns `[B,S,N,V]`, and any weights.

    A layer with a latent passes that as key, `[B,1,L,R]`, and its rotary key as value, `[B,1,L,P]`.
    """
    layer, indices, scale = seen.layer, options["indices"], options["scaling"]
    settings, backends = settings_of(layer, IndexedSettings), fusion_of(layer).backends
    sinks = None if settings.sinks is None else getattr(layer, settings.sinks)
    is_ordinary, is_split = _is_ordinary(layer, (query, key, value, indices), sinks, options), type(seen) is _OnStretch
    if is_split and not is_ordinary:
        raise cannot_split(layer, "its attention needs ordinary tensors and a number as scale, and no further option")
    if is_training_call(layer):
        of_call = f"attention is given an option or a kind of tensor that our operators do not take; {_FUSED_PARTS}"
        set_partly(layer, None if is_ordinary else settings.stock_work(layer) or of_call)
    known = _what_is_known(seen, key.shape[2], causal, options)
    options = {name: each for name, each in options.items() if name not in (SAMPLES, SELECTIONS)}

    if is_ordinary and known.whole is None and absorbed.can_absorb(layer, settings.expand_kv):
        rest = (indices, sinks, scale, known.has_full_lists, backends["sparse_attention_with_sink"])
        # A split layer would otherwise expand the keys of every rank before it.
        if is_split or absorbed.is_quicker(layer, query, key, *rest, known.is_causal):
            return absorbed.attend(layer, query, key, value, *rest), None
    if settings.expand_kv is not None:
        key, value = layer.expand_kv(key, value)
    mask: object
    if is_ordinary and known.whole is not None:
        mask, options["is_causal"] = known.whole, True  # Stock passes a mask here, so its `is_causal` has no say.
    elif is_ordinary and are_plain(key, value) and (known.is_causal or sinks is not None or torch.is_grad_enabled()):
        how = {"causal": known.is_causal, "scale": scale, "backend": backends["attention"]}
        return masked.attend(layer, query, key, value, indices, sinks, **how), None
    elif causal is None:
        mask = settings.make_mask(layer.config, indices, query, key.shape[2])
    else:
        mask = masked.mask_of(indices, key.shape[2])
    dense = registry.get_interface(layer.config._attn_implementation, eager)
    return dense(layer, query, key, value, mask, **options)


def _is_ordinary(layer: Any, operands: tuple[Tensor, ...], sinks: Tensor | None, options: Mapping[str, Any]) -> bool:
    """Whether the call asks for nothing that our operators lack."""
    return (
        settings_of(layer, IndexedSettings).serves(layer.config._attn_implementation)
        and not (options["dropout"] or options.get("output_attentions") or layer.config.output_attentions)
        and all(options.get(name) is None for name in ("position_bias", "softcap"))
        and (options.get("s_aux") is None or sinks is not None)
        and not isinstance(options["scaling"], Tensor)
        and are_plain(*operands, sinks)
    )


class _Known(NamedTuple):
    """What holds of a call's selection, whatever its values."""

    is_causal: bool  # there are as many keys as queries, and no query lists a later one
    has_full_lists: bool  # as `sparse_attention_with_sink` means it
    whole: MaskDescription | None  # the selection, if it leaves out no key that causal attention would see


def _what_is_known(seen: _Unexpanded, keys: int, causal: CausalKeys | None, options: Mapping[str, Any]) -> _Known:
    if isinstance(seen, _OnStretch):
        return _Known(False, seen.counts.is_plain(), None)
    if causal is not None:
        return _Known(True, causal.is_plain, causal.description if keys <= options["indices"].shape[2] else None)
    told, samples, whole = options.get(SELECTIONS), options.get(SAMPLES), None
    if told is None:
        return _Known(False, False, None)
    if is_plain_batch(options):
        return _Known(True, told.are_single, MaskDescription(None, None, None) if keys <= told.covered else None)
    if told.is_unpadded and samples is not None and samples.boundaries is not None:
        is_covered = max(end - start for start, end in pairwise(samples.boundaries)) <= told.covered
        whole = MaskDescription(None, samples.host_cu_seqlens, None) if is_covered else None
    return _Known(True, False, whole)
