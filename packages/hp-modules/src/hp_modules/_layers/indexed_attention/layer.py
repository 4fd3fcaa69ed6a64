"""The layer's own forward runs, but leaves the latent unexpanded and builds no mask until a route is chosen."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hp_modules._core.errors import LeftAlone
from hp_modules._core.factory import Context
from hp_modules._core.forwards import holds_fused_forward, runs_fused_forward
from hp_modules._core.function_copy import used_globals
from hp_modules._core.fusion import fusion_of, is_in_effect, replace_children, replacement, settings_of
from hp_modules._core.guards import are_plain, unwrapped
from hp_modules._layers.attention.layer import LayerOverrides
from hp_modules._layers.attention.mask_description import MaskDescription
from hp_modules._layers.indexed_attention import absorbed
from hp_modules._layers.indexed_attention.indexer import (
    UNPADDED,
    CausalKeys,
    has_our_selection,
    is_plain_batch,
    refuse_samples,
    replace_indexer,
)
from hp_modules._layers.packing.implementations import is_stock_sdpa, require_shipped_sdpa
from hp_modules._layers.packing.samples import SAMPLES, Samples, has_boundaries, restarts, stated_starts
from hp_modules._layers.packing.settings import MixerSettings
from hp_modules._layers.rms_norm import RMSNorm
from hp_modules._layers.sparse_attention.parts import is_ours_alone, replace_part
from hp_modules._parallel.counts import SplitCounts
from hp_modules._parallel.split import SPLIT
from hp_modules._parallel.splittable import Splittable, cannot_split
from hp_modules._recognition.attention import interface_name
from hp_modules._recognition.rope import recognise_rope, rope_helpers
from hp_ops.parallel import all_gather

_MAKE_MASK = "build_attention_mask_from_topk"


@dataclass(frozen=True)
class IndexedSettings(MixerSettings, Splittable):
    expand_kv: Callable[..., Any]  # the class's method, whose work the absorbed route does
    make_mask: Any  # Transformers' helper, which comes with the counts

    def why_not_split(self, layer: Any) -> str | None:
        if self.make_mask is None:
            return "its sparse attention is split from Transformers 5.26 on"
        if layer.training and layer.attention_dropout > 0:
            return "its attention has dropout"
        if not is_stock_sdpa(layer.config._attn_implementation):
            return "its attention is not Transformers' own SDPA, so load the model with attn_implementation='sdpa'"
        if layer.indexer is not None and not is_ours_alone(layer.indexer):
            return "its indexer has a hook or a wrapper, or is no longer fused"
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
    if not is_stock_sdpa(implementation := layer.config._attn_implementation):
        notes.append(f"attention keeps the {implementation} implementation; only its indexer and RoPE are fused")
    if interface_name(layer) is None:
        raise LeftAlone("something else has replaced its registry of attention functions")
    dense = LayerOverrides(interface_name(layer), tuple(ropes), None)
    settings = IndexedSettings(type(layer).expand_kv, used_globals(type(layer).forward).get(_MAKE_MASK))
    forward = _forward_with_mask if settings.make_mask is None else _forward
    fused = replacement(layer, context, forward, overrides=(_Overrides(dense), dense), notes=notes, settings=settings)
    if layer.indexer is not None:
        fused.indexer = replace_part(replace_indexer, layer.indexer, context)
    replace_children(fused, ["q_a_layernorm", "kv_a_layernorm"], RMSNorm, context)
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
    """A layer as its own forward should see it. The latent and the rotary key reach `_attend` as key and value."""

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
    registry: Any, eager: Callable[..., Any], seen: _Unexpanded, query: Tensor, latent: Tensor, rotary_key: Tensor,
    causal: CausalKeys | None, /, **options: Any,
) -> Any:  # fmt: skip
    """query is `[B,N,S,D]`, latent `[B,1,L,R]` and rotary_key `[B,1,L,P]`. Returns `[B,S,N,V]`, and any weights."""
    layer, indices, keys = seen.layer, options["indices"], latent.shape[2]
    is_plain = is_plain_batch(options) if causal is None else causal.is_plain
    samples, selects_all = options.pop(SAMPLES, None), options.pop(UNPADDED, False) and keys <= indices.shape[2]
    is_split = isinstance(seen, _OnStretch)
    if is_split:
        is_plain, selects_all = seen.counts.is_plain, False
    whole = None  # This describes the selection, if that leaves out no key that causal attention would see.
    if causal is not None and keys <= indices.shape[2]:
        whole = causal.description
    elif selects_all and is_plain:
        whole = MaskDescription(None, None, None)
    elif selects_all and samples is not None and samples.cu_seqlens is not None:
        whole = MaskDescription(None, samples.host_cu_seqlens, None)
    is_ordinary = (
        is_stock_sdpa(layer.config._attn_implementation)
        and not (options["dropout"] or options.get("output_attentions"))
        and all(options.get(name) is None for name in ("position_bias", "softcap"))
        and not isinstance(options["scaling"], Tensor)
        and are_plain(query, latent, rotary_key, indices)
    )
    if is_split and not is_ordinary:
        raise cannot_split(layer, "its attention needs ordinary tensors and a number as scale, and no further option")
    settings, backend = settings_of(layer, IndexedSettings), fusion_of(layer).backends["sparse_attention_with_sink"]
    mask: object
    if is_ordinary and whole is not None:
        mask, options["is_causal"] = whole, True  # Stock passes a mask here, so its `is_causal` counts for nothing.
    elif (
        is_ordinary
        and type(layer).expand_kv is settings.expand_kv
        and "expand_kv" not in layer.__dict__
        and absorbed.can_absorb(layer)
        # A split layer would otherwise expand the keys of every rank before it.
        and (is_split or absorbed.is_quicker(layer, query, latent, indices, options["scaling"], is_plain, backend))
    ):
        return absorbed.attend(layer, query, latent, rotary_key, indices, options["scaling"], is_plain, backend), None
    elif causal is None:
        mask = settings.make_mask(layer.config, indices, query, keys)
    else:
        listed = torch.zeros(*indices.shape[:2], keys + 1, dtype=torch.bool, device=indices.device)
        mask = listed.scatter_(2, indices.long() + 1, True)[:, None, :, 1:]
    dense = registry.get_interface(layer.config._attn_implementation, eager)
    return dense(layer, query, *layer.expand_kv(latent, rotary_key), mask, **options)
