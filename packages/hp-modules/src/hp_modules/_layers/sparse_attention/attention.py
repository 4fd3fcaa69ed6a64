"""The layer's own forward runs, with lists of keys in place of its masks."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import hp_ops
from hp_modules._budget.attention import keepable
from hp_modules._core.forwards import by_name, call_stock
from hp_modules._core.fusion import settings_of
from hp_modules._core.guards import are_plain, can_skip_call
from hp_modules._layers.packing.implementations import reads_masks
from hp_modules._layers.packing.samples import SAMPLES, Samples
from hp_modules._layers.packing.settings import MixerSettings
from hp_modules._layers.sparse_attention import split
from hp_modules._layers.sparse_attention.compression import Chosen, choose, only_hides_entries
from hp_modules._layers.sparse_attention.rotation import Unnormalized, apply_rotation
from hp_modules._layers.sparse_attention.window import Window, read_window
from hp_modules._parallel.counts import SplitCounts
from hp_modules._parallel.split import SPLIT, SplitMask
from hp_modules._parallel.splittable import Splittable, cannot_split

_WINDOW = "sliding_attention"


@dataclass(frozen=True)
class WindowSettings(MixerSettings, Splittable):
    arguments: tuple[str, ...]  # the names of the forward's positional arguments after the first
    norm_type: type | None  # of the query's norm, or None if that must be called
    norm_eps: float
    takes_counts: bool  # Its mask is a dict that has the running counts of real tokens, as from 5.26.

    def why_not_split(self, layer: Any) -> str | None:
        if not self.takes_counts:
            return "its compressed attention is split from Transformers 5.26 on"
        if layer.training and layer.attention_dropout > 0:
            return "its attention has dropout"
        if layer.config._attn_implementation not in (None, "eager") or not reads_masks("eager"):
            return "its attention is not Transformers' own, so load the model with attn_implementation='eager'"
        return split.why_not_compress(layer)

    def stand_in(self, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        return super().stand_in(layer, *args, **kwargs), None


@dataclass(frozen=True)
class WindowOverrides:
    registry: str  # the name of Transformers' registry of attention functions
    has_pair_tables: bool  # The rotary tables have one value for each pair of features, as in 5.25 and before.

    def __call__(self, backends: Mapping[str, str]) -> dict[str, object]:
        return {
            self.registry: _Registry(backends["sparse_attention_with_sink"]),
            "apply_rotary_pos_emb": functools.partial(apply_rotation, self.has_pair_tables, backends),
        }


def forward(own: Callable[..., Any], layer: Any, hidden: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    call = dict(**by_name(settings_of(layer, WindowSettings).arguments, args), **kwargs)
    samples, masks = call.pop(SAMPLES, None), call.get("attention_mask")
    # From 5.26 a layer gets a dict, which also has its compressor's counts of real tokens.
    mask = masks[_WINDOW] if isinstance(masks, dict) else masks
    needs_stock = _needs_stock(layer, hidden, call, isinstance(masks, dict))
    if isinstance(mask, SplitMask):
        _require_splittable(layer, needs_stock)
        call = {name: value for name, value in call.items() if name not in (SPLIT, "past_key_values")}
        call["cache"] = split.EarlierKeys(mask.split, layer.config.sliding_window)
        mask = call["cache"].window()
    window = None if needs_stock else read_window(mask, layer.sliding_window)
    if window is not None:
        no_mask = hidden.new_empty(0, 1, 0, 0)
        call["attention_mask"] = {**masks, _WINDOW: no_mask} if isinstance(masks, dict) else None
        return own(_Listing(layer, window, samples, isinstance(masks, dict)), hidden, **call)
    if samples is not None and layer.compressor is not None:
        raise ValueError(
            "the packed samples of this batch cannot be kept apart: compressed attention runs its stock forward "
            "for attention dropout, output_attentions, another attention implementation or a mask of your own"
        )
    if isinstance(mask, Window):
        dense = mask.as_mask(hidden.dtype)
        call["attention_mask"] = {**masks, _WINDOW: dense} if isinstance(masks, dict) else dense
    return call_stock(layer, hidden, **call)


def _require_splittable(layer: Any, needs_stock: bool) -> None:
    reason = settings_of(layer, WindowSettings).why_not_split(layer)
    if reason is not None or needs_stock:
        raise cannot_split(layer, reason or "its attention needs ordinary tensors, a number as scale and a causal mask")


def _needs_stock(layer: Any, hidden: Tensor, call: Mapping[str, Any], has_counts: bool) -> bool:
    """Whether the call needs the dense attention weights, another implementation, or a tensor subclass's own rules."""
    return (
        bool(call.get("output_attentions", layer.config.output_attentions))
        or (layer.training and layer.attention_dropout > 0)
        or layer.config._attn_implementation not in (None, "eager")
        or not reads_masks("eager")
        or not getattr(layer.config, "is_causal", True)
        or not are_plain(hidden, layer.sinks)
        or isinstance(layer.scaling, Tensor)
        or not (has_counts or layer.compressor is None or only_hides_entries(layer.compressor))
    )


class _Listing:
    """A layer as its own forward should see it, for one call. It collects the list of each query's keys."""

    def __init__(self, layer: Any, window: Window, samples: Samples | None, has_counts: bool) -> None:
        self.layer, self.window, self.samples, self.has_counts = layer, window, samples, has_counts
        self.chosen = Chosen(None)
        self.keys = window.keys

    def __getattr__(self, name: str) -> Any:
        return getattr(self.layer, name)

    def q_b_norm(self, query: Tensor) -> Any:
        norm, settings = self.layer.q_b_norm, settings_of(self.layer, WindowSettings)
        return Unnormalized(query, norm, settings.norm_eps) if can_skip_call(norm, settings.norm_type) else norm(query)

    @property
    def compressor(self) -> Callable[..., Any] | None:
        return None if self.layer.compressor is None else self._compress

    def _compress(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """The entries, and an empty mask, so that the forward joins its masks at no cost."""
        band, boundaries = self.window.band, None if self.samples is None else self.samples.boundaries
        cached = band.cached if band is not None and self.has_counts else None
        is_plain = self.window.is_plain() and self.samples is None
        if self.has_counts and isinstance(args[3], SplitCounts):
            entries, self.chosen = split.choose(self.layer.compressor, *args[:4])
        else:
            entries, self.chosen = choose(self.layer.compressor, cached, is_plain, boundaries, *args, **kwargs)
        self.keys = self.window.keys + entries.shape[2]
        return entries, entries.new_empty(0, 0, 0, dtype=torch.bool)


class _Registry:
    def __init__(self, backend: str) -> None:
        self._attend = functools.partial(_attend, backend)

    def get_interface(self, implementation: str, default: Callable[..., Any]) -> Callable[..., Any]:
        return self._attend


def _attend(
    backend: str, seen: _Listing, query: Tensor, keys: Tensor, values: Tensor, no_mask: object, /, **options: Any
) -> Any:
    """query is `[B,N,S,D]`, and the `[B,1,L,D]` keys are the values too. Returns `[B,S,N,D]` and no weights."""
    if seen.keys != keys.shape[2]:
        held = keys.shape[2] - seen.keys + seen.window.keys
        raise ValueError(f"attention_mask covers {seen.window.keys} keys, but the layer has {held}")
    window, chosen, seen.chosen = seen.window, seen.chosen, Chosen(None)
    sinks, scale = seen.layer.sinks, options["scaling"]
    if window.band is not None:
        own, entries = keys.split([window.keys, keys.shape[2] - window.keys], 2)
        return keepable(hp_ops.sparse_attention_with_sink)(
            query, entries, chosen.indices, sinks, scale, window_key_value=own, window_size=window.indices.shape[2],
            window_mask=window.band.shown, compress_ratio=chosen.compress_ratio, query_offset=chosen.query_offset,
            full_lists=chosen.full_lists, backend=backend,
        ), None  # fmt: skip
    indices = window.indices.expand(query.shape[0], query.shape[2], -1)
    if chosen.indices is not None:
        indices = torch.cat((indices, torch.where(chosen.indices < 0, -1, chosen.indices + window.keys)), 2)
    return keepable(hp_ops.sparse_attention_with_sink)(query, keys, indices, sinks, scale, backend=backend), None
