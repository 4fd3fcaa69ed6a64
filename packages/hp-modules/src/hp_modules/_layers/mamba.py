"""A Mamba-2 mixer runs its own forward, which finds our scan and our convolution in place of its helpers."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import hp_ops
from hp_modules._core.factory import Context, builtin
from hp_modules._core.forwards import call_stock
from hp_modules._core.function_copy import with_globals
from hp_modules._core.fusion import is_training_call, replace_children, replacement, set_partly, settings_of
from hp_modules._core.guards import are_plain
from hp_modules._core.recompute import recomputing
from hp_modules._layers.delta_net.fragments import refuse_fragments
from hp_modules._layers.delta_net.helpers import LayerGlobals
from hp_modules._layers.packing.samples import SAMPLES, UNREAD, has_boundaries, refuse
from hp_modules._layers.packing.settings import MixerSettings
from hp_modules._layers.rms_norm import RMSNorm
from hp_modules._parallel.splittable import Splittable
from hp_modules._recognition.mamba import (
    CALLER,
    SCAN,
    SHORTCUT,
    MambaForm,
    may_be_mamba,
    may_be_mamba_decoder,
    recognise_mamba,
    scan_operands,
)
from hp_modules._recognition.norms import may_be_norm
from hp_modules._recognition.structure import children_of

_OPERATOR = "mamba_chunk_scan"
_SHARDED = "a Mamba-2 mixer runs stock while its input or its weights are sharded, or are of a subclass"


@dataclass(frozen=True)
class MambaSettings(MixerSettings, Splittable):
    convolution: str  # the child

    def why_not_split(self, layer: nn.Module) -> str | None:
        return "its scan does not carry a state from rank to rank"


@builtin(
    claims=lambda module: may_be_mamba(module) or may_be_mamba_decoder(module),
    named="Mamba2?(Mixer|Layer)$",
    operators=[_OPERATOR, "causal_conv1d"],
)
def Mamba2(*, module: nn.Module, module_fqn: str = "", context: Context = None) -> nn.Module:
    """A Mamba-2 mixer with its convolution, scan and gated norm fused. It saves no matrix of decays, and no state.

    It also takes a decoder that has no attention, which then tells its mixers where packed samples begin.
    """
    if may_be_mamba_decoder(module):
        from hp_modules._layers.attention.decoder import replace_decoder  # It imports Transformers, and this file.

        return replace_decoder(module, context)
    form = recognise_mamba(module)
    settings = MambaSettings(form.convolution.child, reads_samples=form.reads_samples)
    fused = replacement(module, context, _forward, overrides=_Globals(form), settings=settings)
    norms = [name for name, child in children_of(module).items() if may_be_norm(child, 2)]
    replace_children(fused, norms, RMSNorm, context)
    return fused


@dataclass(frozen=True)
class _Globals:
    form: MambaForm

    def __call__(self, backends: Mapping[str, str]) -> dict[str, object]:
        ours: dict[str, object] = {SCAN: functools.partial(_scan, backends[_OPERATOR])}
        if self.form.caller is not None:
            ours[CALLER] = with_globals(self.form.caller, ours)
        return ours | {SHORTCUT: _no_shortcut} | LayerGlobals(self.form.convolution)(backends)


def _forward(own: Callable[..., Any], layer: nn.Module, hidden_states: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """Only a fused decoder can promise that attention keeps samples apart too. Any other boundaries go to stock."""
    refuse_fragments(layer, kwargs, advice="Train this model without context parallelism.")
    settings, is_unread = settings_of(layer, MambaSettings), kwargs.pop(UNREAD, False)
    is_told = settings.reads_samples and SAMPLES in kwargs and not is_unread
    convolution = layer.get_submodule(settings.convolution)
    is_plain = are_plain(hidden_states, *layer._parameters.values(), *convolution.parameters())
    if is_training_call(layer):
        set_partly(layer, None if is_plain else _SHARDED)
    if is_plain and is_told:
        kwargs.update(cu_seq_lens_q=None, seq_idx=None)
    elif not is_plain or has_boundaries(kwargs):
        samples = kwargs.pop(SAMPLES, None)
        if samples is not None and is_told:
            refuse(samples, _SHARDED)
        return call_stock(layer, hidden_states, *args, **kwargs)
    with recomputing(layer, hidden_states):
        return own(layer, hidden_states, *args, **kwargs)


def _scan(backend: str, /, *args: Any, **options: Any) -> Any:
    """Our scan, with the arguments of Transformers' function."""
    operands = scan_operands(*args, **options)
    if operands["x"].dtype == torch.float16:  # Until it is normalised, the result may be beyond fp16's range.
        operands["x"] = operands["x"].float()
    if operands["initial_state"] is not None and torch.is_grad_enabled():  # The cache overwrites it before backward.
        operands["initial_state"] = operands["initial_state"].clone()
    if (samples := options.get(SAMPLES)) is not None:
        # A decay to zero starts the state afresh. With speculative decoding the last few tokens come separately.
        g = operands["g"]
        operands["g"] = g.masked_fill(samples.starts[:, : g.shape[1], None].to(g.device), -math.inf)
    out, state = hp_ops.mamba_chunk_scan(**operands, backend=backend)
    return out if state is None else (out, state)


def _no_shortcut(*args: Any, **kwargs: Any) -> None:
    """A hub kernel for the whole layer would not know where packed samples begin."""
