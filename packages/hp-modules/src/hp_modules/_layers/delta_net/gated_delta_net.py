import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from hp_modules._core.dependencies import depend_on
from hp_modules._core.errors import LeftAlone, NothingToReplace
from hp_modules._core.factory import Context, builtin
from hp_modules._core.forwards import call_stock
from hp_modules._core.function_copy import names_in, unwrap
from hp_modules._core.fusion import find_fusion, replace_children, replacement
from hp_modules._layers.delta_net.forget_gate import forget_gate_forward
from hp_modules._layers.delta_net.helpers import stock_rule_attribute, without_unused_rules
from hp_modules._layers.delta_net.layer import replace_layer
from hp_modules._layers.packing.leaks import reads_samples
from hp_modules._layers.packing.samples import SAMPLES, Samples, has_boundaries, restarts
from hp_modules._layers.rms_norm import replace_gated_norm
from hp_modules._parallel.split import SPLIT
from hp_modules._recognition.delta_nets import RULE_GLOBALS, RULES, SILU, may_be_delta_net, recognise_delta_net
from hp_modules._recognition.forget_gates import may_be_forget_gate, recognise_forget_gate
from hp_modules._recognition.hyper_connections import may_be_hyper_connection
from hp_modules._recognition.norms import may_be_norm
from hp_modules._recognition.source import given_keywords
from hp_modules._recognition.structure import children_of

_NOT_TOLD = "this model's code does not tell its gated delta nets where packed samples begin, so they are refused"


@dataclass(frozen=True)
class BlockSettings:
    """The block around a delta net only passes samples on, and has nothing to remember."""


def _may_be_block(module: nn.Module) -> bool:
    """Whether this is a decoder block that takes `position_ids`, in a model with delta nets."""
    forward = unwrap(type(module).forward)
    if not inspect.isfunction(forward) or "position_ids" not in forward.__code__.co_varnames:
        return False
    is_beside_one = "self_attn" in names_in(forward.__code__) and not RULE_GLOBALS.keys().isdisjoint(
        forward.__globals__
    )
    if not is_beside_one and not any(map(may_be_delta_net, module.children())):
        return False
    # A block with residual streams gets the forward of HyperConnections, and only its decoder looks for samples.
    return not any(map(may_be_hyper_connection, module.children()))


def _may_be_part(module: nn.Module) -> bool:
    return may_be_norm(module, 2) or may_be_forget_gate(module)


@builtin(
    claims=lambda module: may_be_delta_net(module) or _may_be_part(module) or _may_be_block(module),
    named="DeltaNet|DeltaAttention|NormGated",
    operators=[*RULES, "causal_conv1d", "gated_rms_norm"],
)
def GatedDeltaNet(*, module: nn.Module, module_fqn: str = "", context: Context = None) -> nn.Module:
    """A delta net, gated or Kimi's, with its convolution, rule, forget gate and norm fused; or that gate or norm.

    Given the decoder block around such a layer, it also passes on the packed samples that `position_ids` mark.
    """
    assert context is not None
    if may_be_delta_net(module):
        return _fused_layer(module, context)
    if may_be_forget_gate(module):
        form = recognise_forget_gate(module)
        return replacement(module, {**context, "backends": {}}, forget_gate_forward, settings=form)
    if may_be_norm(module, 2):
        return replace_gated_norm(module, context)
    return _fused_block(module, context)


def _fused_layer(layer: nn.Module, context: Mapping[str, Any]) -> nn.Module:
    depend_on(layer, "activation")
    activation = getattr(layer, "activation", "silu")
    if activation not in SILU:
        raise LeftAlone(f"its activation is {activation}, not silu")
    form = recognise_delta_net(layer, stock_rule_attribute(layer))
    notes = [] if form.reads_samples else [_NOT_TOLD]
    if form.convolution is None:
        notes = [f"{type(layer).__name__} keeps its own convolution, so packed samples are refused"]
    fused = replace_layer(layer, context, form, notes=notes)
    parts = [name for name, child in children_of(layer).items() if _may_be_part(child)]
    replace_children(fused, parts, GatedDeltaNet, context)
    return fused


def _fused_block(block: nn.Module, context: Mapping[str, Any]) -> nn.Module:
    layers = {name: child for name, child in children_of(block).items() if may_be_delta_net(child)}
    if not layers:
        raise NothingToReplace("a block of full attention needs no change itself")
    fused = replacement(block, without_unused_rules(context, block), _block_forward, settings=BlockSettings())
    for name, layer in layers.items():
        if find_fusion(layer) is None:
            try:
                setattr(fused, name, _fused_layer(layer, context))
            except LeftAlone as refusal:
                raise LeftAlone(f"its gated delta net cannot be fused: {refusal}") from refusal
        is_told = f"self.{name}" in given_keywords(type(block).forward)
        if not is_told or not reads_samples(fused.get_submodule(name)):
            raise LeftAlone(_NOT_TOLD)
    return fused


def _block_forward(block: nn.Module, hidden_states: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """The delta net never sees `position_ids`, so its block looks for samples in them, unless a fused decoder has."""
    positions = kwargs.get("position_ids")
    described = SAMPLES in kwargs or SPLIT in kwargs or has_boundaries(kwargs)
    described = described or kwargs.get("attention_mask") is not None
    if positions is not None and not described and positions.dim() == 2 and positions.shape[1] > 1:
        kwargs[SAMPLES] = Samples(restarts(positions).expand(hidden_states.shape[:2]))
    return call_stock(block, hidden_states, *args, **kwargs)
