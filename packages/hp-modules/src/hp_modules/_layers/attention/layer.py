"""What an attention layer's own forward finds in place of Transformers' attention functions."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import hp_ops
from hp_modules._budget.attention import is_keeping, keepable
from hp_modules._core.function_copy import with_globals
from hp_modules._core.fusion import find_fusion, is_training_call, set_partly
from hp_modules._core.guards import are_plain
from hp_modules._core.recompute import recomputing
from hp_modules._layers.attention import split
from hp_modules._layers.attention.mask_description import MaskDescription
from hp_modules._layers.attention.rope import rotate
from hp_modules._layers.attention.stock_work import ADDITIVE_MASK, StockWork
from hp_modules._layers.packing.implementations import is_stock_sdpa
from hp_modules._parallel.split import SplitMask
from hp_modules._parallel.splittable import Splittable
from hp_modules._recognition.attention import EAGER
from hp_modules._recognition.rope import RopeForm


@dataclass(frozen=True)
class AttentionSettings(Splittable):
    described_under: tuple[str, ...]  # the implementations under which the layer can take a description of its mask
    registry: str | None = None  # the name of Transformers' registry of attention functions
    sinks: str | None = None  # the parameter's name
    stock_work: StockWork = field(default_factory=StockWork)

    def why_not_split(self, layer: Any) -> str | None:
        implementation = layer.config._attn_implementation
        if not self.described_under:
            return "it reads its mask itself"
        if implementation not in self.described_under:
            return f"its attention is {implementation}, so load the model with attn_implementation='sdpa'"
        if implementation == "sdpa" and not is_stock_sdpa(implementation):
            return "something else has patched SDPA, as another context parallelism does"
        return None

    def stand_in(self, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The layer's own code around its attention function is on trial too."""
        sinks = self.sinks if layer.config._attn_implementation == "eager" else None
        attend = functools.partial(split.stand_in, sinks)
        overrides = {str(self.registry): _Registry(attend), EAGER: attend}
        return with_globals(type(layer).forward, overrides)(layer, *args, **kwargs)


def forward(stock: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """`stock` is the class's own forward, with our globals."""
    _tell_report(module, only_if_stock=True)
    with recomputing(module, args[0] if args else None):
        return stock(module, *args, **kwargs)


def _tell_report(module: nn.Module, of_call: str | None = None, only_if_stock: bool = False) -> None:
    """Whether a call is served shows only in our attention functions, which other factories' layers use too."""
    fusion = find_fusion(module) if is_training_call(module) else None
    if fusion is not None and isinstance(fusion.settings, AttentionSettings):
        reason = fusion.settings.stock_work.reason(module, of_call)
        if reason is not None or not only_if_stock:
            set_partly(module, reason)


@dataclass(frozen=True)
class LayerOverrides:
    """The globals to replace in one class of attention layer."""

    registry: str | None  # the name of Transformers' registry of attention functions
    ropes: tuple[tuple[str, RopeForm, Callable[..., Any]], ...]  # each helper's name, its form, and the helper
    with_sinks: tuple[str, Callable[..., Any]] | None  # the sinks' name, and the eager function that uses them

    def __call__(self, backends: Mapping[str, str]) -> dict[str, object]:
        overrides: dict[str, object] = {
            name: functools.partial(rotate, form, helper, backends) for name, form, helper in self.ropes
        }
        if self.registry is not None:
            overrides[self.registry] = _Registry(keepable(functools.partial(_attend_as_sdpa, backends["attention"])))
        if self.with_sinks is not None:
            overrides[EAGER] = keepable(functools.partial(_attend_with_sinks, *self.with_sinks, backends["attention"]))
        return overrides


class _Registry:
    """Transformers' registry of attention functions, with ours for "sdpa". The config is never touched."""

    def __init__(self, sdpa: Callable[..., Any]) -> None:
        self._sdpa = sdpa

    def get_interface(self, implementation: str, default: Callable[..., Any]) -> Callable[..., Any]:
        if implementation == "sdpa":
            return self._sdpa
        return _keepable_if_flash(implementation, ALL_ATTENTION_FUNCTIONS.get_interface(implementation, default))

    def get(self, implementation: str, default: Any = None) -> Any:
        return self[implementation] if implementation in ALL_ATTENTION_FUNCTIONS else default

    def __getitem__(self, implementation: str) -> Callable[..., Any]:
        if implementation == "sdpa":
            return self._sdpa
        return _keepable_if_flash(implementation, ALL_ATTENTION_FUNCTIONS[implementation])

    def __getattr__(self, name: str) -> Any:
        return getattr(ALL_ATTENTION_FUNCTIONS, name)

    def __contains__(self, implementation: str) -> bool:
        return implementation in ALL_ATTENTION_FUNCTIONS


def _keepable_if_flash(implementation: str | None, function: Callable[..., Any]) -> Callable[..., Any]:
    return keepable(function) if implementation and "flash" in implementation else function


def _attend_as_sdpa(
    backend: str, module: nn.Module, /, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *rest: Any,
    **options: Any,
) -> Any:  # fmt: skip
    """Takes `[B, N, S, D]`, and returns `[B, S, N, D]` and no weights."""
    mask = attention_mask
    if isinstance(mask, SplitMask):
        return split.attend_split(module, query, key, value, mask, rest, options, None, backend)
    is_boolean = isinstance(mask, Tensor) and are_plain(mask) and mask.dtype == torch.bool
    causal = bool(getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"])
    if isinstance(mask, MaskDescription) and all(part is None for part in mask):
        mask = None  # Transformers makes no mask here, and leaves it to the layer whether attention is causal.
    # With nothing to save for backward and no mask to spare, our operator would only add to the time and the peak.
    gains = torch.is_grad_enabled() or isinstance(mask, MaskDescription) or backend != "auto" or is_keeping()
    can_serve = (
        gains
        and is_stock_sdpa("sdpa")
        and (mask is None or is_boolean or isinstance(mask, MaskDescription))
        and _is_ordinary(query, key, value, rest, options)
        and all(options.get(name) is None for name in ("position_bias", "softcap", "s_aux"))
        and (mask is not None or not causal or query.shape[2] <= key.shape[2])
    )
    _tell_report(module, None if can_serve else _cause(mask))
    if not can_serve:
        mask = mask.dense(query) if isinstance(mask, MaskDescription) else mask
        return ALL_ATTENTION_FUNCTIONS["sdpa"](module, query, key, value, mask, *rest, **options)
    attend = functools.partial(hp_ops.attention, scale=options.get("scaling"), backend=backend)
    if isinstance(mask, MaskDescription):
        return _attend_as_described(attend, query, key, value, mask), None
    if mask is not None:
        # Older releases give a static cache's layers a mask that is wider than their keys.
        mask = mask[..., : key.shape[2]] if mask.shape[-1] > key.shape[2] else mask
        return attend(query, key, value, mask=mask).transpose(1, 2), None
    length = query.shape[2]
    if causal and 1 < length < key.shape[2]:  # A static cache has not written its later keys yet.
        key, value = key[:, :, :length], value[:, :, :length]
    return attend(query, key, value, causal=causal).transpose(1, 2), None


def _attend_with_sinks(
    name: str, stock: Callable[..., Any], backend: str, module: Any, /, query: Tensor, key: Tensor, value: Tensor,
    attention_mask: Any, *rest: Any, **options: Any,
) -> Any:  # fmt: skip
    """Stands for an eager function with sinks. An additive mask may hold any bias, so it goes to that function."""
    mask, sinks = attention_mask, getattr(module, name)
    if isinstance(mask, SplitMask):
        return split.attend_split(module, query, key, value, mask, rest, options, sinks, backend)
    if isinstance(mask, MaskDescription):
        if _is_ordinary(query, key, value, rest, options) and are_plain(sinks) and not module.config.output_attentions:
            attend = functools.partial(hp_ops.attention, scale=options["scaling"], sinks=sinks, backend=backend)
            _tell_report(module)
            return _attend_as_described(attend, query, key, value, mask), None
        mask = torch.where(mask.dense(query), query.new_zeros(()), torch.finfo(query.dtype).min)
    _tell_report(module, _cause(attention_mask))
    return stock(module, query, key, value, mask, *rest, **options)


def _cause(mask: object) -> str:
    if isinstance(mask, Tensor) and mask.is_floating_point():
        return ADDITIVE_MASK
    return "it is given an option or a kind of tensor that our operator does not take"


def _is_ordinary(query: Tensor, key: Tensor, value: Tensor, rest: tuple[Any, ...], options: Mapping[str, Any]) -> bool:
    """Whether the call has ordinary tensors, a number as its scale, no dropout, and no wish for the weights."""
    wants_more = rest or options.get("dropout") or options.get("output_attentions")
    if wants_more or isinstance(options.get("scaling"), Tensor):
        return False
    return are_plain(query, key, value) and query.dim() == key.dim() == value.dim() == 4


def _attend_as_described(
    attend: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, mask: MaskDescription
) -> Tensor:
    if mask.cu_seqlens is None:
        return attend(query, key, value, causal=True, window=mask.window, mask=mask.tokens).transpose(1, 2)
    joined = [heads.transpose(1, 2).flatten(0, 1)[None].transpose(1, 2) for heads in (query, key, value)]
    out = attend(*joined, causal=True, window=mask.window, cu_seqlens=mask.cu_seqlens)
    rows: Tensor = out[0].transpose(0, 1).unflatten(0, (query.shape[0], -1))
    return rows
