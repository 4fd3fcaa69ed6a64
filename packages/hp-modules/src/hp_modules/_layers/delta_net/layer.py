"""A delta net runs its own forward. Each call decides which of our helpers that forward may find."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hp_modules._core.dependencies import depend_on
from hp_modules._core.forwards import call_stock
from hp_modules._core.function_copy import used_globals
from hp_modules._core.fusion import fusion_of, is_training_call, replacement, set_partly, settings_of
from hp_modules._core.guards import are_plain, can_skip_call
from hp_modules._core.recompute import recomputing
from hp_modules._layers.delta_net.fragments import refuse_fragments
from hp_modules._layers.delta_net.helpers import (
    LayerGlobals,
    WithHelpers,
    rule_globals,
    stock_rule_attribute,
    without_unused_rules,
)
from hp_modules._layers.packing.samples import SAMPLES, UNREAD, Samples, has_boundaries, refuse, stated_starts
from hp_modules._layers.packing.settings import MixerSettings
from hp_modules._parallel.split import SPLIT
from hp_modules._parallel.splittable import Splittable, cannot_split
from hp_modules._recognition.delta_nets import CONVOLUTION, KIMI_RULE, RULE, SILU, Convolution, DeltaNetForm, rules_of

_NO_DECODER = (
    "This gated delta net keeps packed samples apart, but its decoder is not fused, so the attention layers may not. "
    "Use hp_modules.fuse or a plan, or pass position_ids that restart, use_cache=False and no attention_mask."
)
_UNUSUAL_CONVOLUTION = "a delta net's convolution is hooked, wrapped or sharded, or its activation is not silu"
_SHARDED = "a delta net runs stock while its input or its own weights are sharded, or are of a subclass"


@dataclass(frozen=True)
class DeltaNetSettings(MixerSettings, Splittable):
    convolution: Convolution | None = None  # None leaves the layer's own
    convolves_only_packed: bool = False
    holds_rule: bool = False  # The rule is an attribute of the layer, and not a global of its forward.
    masks_one_row: bool = False  # The layer's own code masks padding only in a batch of several rows.

    def why_not_split(self, layer: nn.Module) -> str | None:
        if self.convolution is None:
            return "it keeps its own convolution"
        if not self.reads_samples or self.convolution.stock is None:
            return "its forward does not hand all its keywords on to its rule and its convolution"
        return None if _is_ordinary(layer, self.convolution) else _UNUSUAL_CONVOLUTION


def replace_layer(
    layer: nn.Module,
    context: Mapping[str, Any],
    form: DeltaNetForm,
    convolves_only_packed: bool = False,
    notes: Sequence[str] = (),
) -> nn.Module:
    depend_on(layer, RULE, CONVOLUTION)  # Older releases keep these on the layer, where a user may swap them.
    holds_rule = stock_rule_attribute(layer) is not None
    # The releases that keep the rule in an attribute mask padding only in a batch of several rows.
    masks_one_row = holds_rule and "apply_mask_to_padding_states" in used_globals(type(layer).forward)
    settings = DeltaNetSettings(
        form.convolution, convolves_only_packed, holds_rule, masks_one_row, reads_samples=form.reads_samples
    )
    return replacement(
        layer,
        without_unused_rules(context, layer),
        _recomputing_forward if KIMI_RULE in rules_of(layer) else _forward,
        overrides=(rule_globals, rule_globals if form.convolution is None else LayerGlobals(form.convolution)),
        notes=notes,
        settings=settings,
    )


def _recomputing_forward(
    rule_only: Callable[..., Any], with_convolution: Callable[..., Any], layer: nn.Module, x: Tensor, /, *args: Any,
    **kwargs: Any,
) -> Any:  # fmt: skip
    """Kimi's decay is as large as its keys, in fp32. Once that is computed again, so are the other cheap steps."""
    with recomputing(layer, x):
        return _forward(rule_only, with_convolution, layer, x, *args, **kwargs)


def _forward(
    rule_only: Callable[..., Any],
    with_convolution: Callable[..., Any],
    layer: nn.Module,
    hidden_states: Tensor,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    refuse_fragments(layer, kwargs)
    if kwargs.pop(UNREAD, False):
        del kwargs[SAMPLES]
        return call_stock(layer, hidden_states, *args, **kwargs)
    backends = fusion_of(layer).backends
    settings, mask = settings_of(layer, DeltaNetSettings), kwargs.get("attention_mask")
    convolution = settings.convolution
    if settings.masks_one_row and mask is not None and mask.shape == (1, hidden_states.shape[1]):
        hidden_states = hidden_states.masked_fill(mask[..., None] == 0, 0)
    seen: Any = WithHelpers(layer, backends, convolves=False) if settings.holds_rule else layer
    is_plain = are_plain(hidden_states, *layer._parameters.values())
    if SPLIT in kwargs:
        _require_split_form(layer, settings, is_plain)
        return with_convolution(seen, hidden_states, *args, **kwargs)
    if is_training_call(layer):
        set_partly(layer, None if is_plain else _SHARDED)
    samples = _samples_of(hidden_states, kwargs) if settings.reads_samples else None
    is_wanted = samples is not None or not settings.convolves_only_packed
    if convolution is None or not (is_plain and is_wanted and _can_convolve(layer, convolution, hidden_states)):
        if samples is not None and hidden_states.shape[1] > 1:
            refuse(samples, _UNUSUAL_CONVOLUTION)
        if not is_plain:
            return call_stock(layer, hidden_states, *args, **kwargs)
        return rule_only(seen, hidden_states, *args, **kwargs)
    if convolution.stock is not None:
        if samples is not None:
            kwargs.update({"cu_seq_lens_q": None, "seq_idx": None, SAMPLES: samples})
        return with_convolution(seen, hidden_states, *args, **kwargs)
    if samples is not None:  # This forward hands on only these two keywords, so they carry the samples.
        kwargs.update({"cu_seq_lens_q": samples, "seq_idx": samples})
    return with_convolution(WithHelpers(layer, backends, convolves=True), hidden_states, *args, **kwargs)


def _require_split_form(layer: nn.Module, settings: DeltaNetSettings, is_plain: bool) -> None:
    """Both helpers must be ours, because the layer's own would take this rank's stretch for the whole row."""
    if (reason := settings.why_not_split(layer)) is not None:
        raise cannot_split(layer, reason)
    assert settings.convolution is not None
    if not is_plain or not are_plain(*getattr(layer, settings.convolution.child).parameters()):
        raise cannot_split(layer, "its input or its weights are sharded by tensor parallelism, or are of a subclass")


def _samples_of(hidden_states: Tensor, keywords: Mapping[str, Any]) -> Samples | None:
    if SAMPLES in keywords or not has_boundaries(keywords):
        return keywords.get(SAMPLES)
    if not torch.compiler.is_compiling():
        warnings.warn(_NO_DECODER, stacklevel=1)
    return Samples(stated_starts(keywords, *hidden_states.shape[:2]))


def _can_convolve(layer: Any, convolution: Convolution, hidden_states: Tensor) -> bool:
    """Whether our convolution serves this call. A single token, as in generation, keeps the layer's own."""
    weights = getattr(layer, convolution.child).parameters()
    return _is_ordinary(layer, convolution) and are_plain(*weights) and hidden_states.shape[1] > 1


def _is_ordinary(layer: Any, convolution: Convolution) -> bool:
    """This leaves out the weights, which FSDP makes plain only for the call."""
    conv1d = getattr(layer, convolution.child)
    if convolution.stock is None and layer.causal_conv1d_fn is None and not can_skip_call(conv1d, nn.Conv1d):
        return False
    return getattr(layer, "activation", "silu") in SILU
