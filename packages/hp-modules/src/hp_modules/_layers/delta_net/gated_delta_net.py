from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

import hp_ops
from hp_modules._core.errors import LeftAlone, NothingToReplace, UnknownModule
from hp_modules._core.factory import Context, builtin
from hp_modules._core.forwards import call_stock
from hp_modules._core.fusion import find_fusion, fusion_of, replace_children, replacement
from hp_modules._core.guards import are_plain
from hp_modules._layers.delta_net import helpers as delta_net
from hp_modules._layers.packing.samples import SAMPLES, Samples, has_boundaries, restarts
from hp_modules._recognition.classes import is_one_of, require_known, require_stock_globals, transformers_classes

_NORMS = transformers_classes("RMSNormGated", *delta_net.FAMILIES)
_BLOCKS = transformers_classes("DecoderLayer", *delta_net.FAMILIES)
_CLASSES = [*delta_net.LAYERS, *_NORMS, *_BLOCKS]
_OLD_RELEASE = (
    "this release of Transformers does not tell gated delta nets where packed samples begin, and they keep their own "
    "convolution: for packing use 5.17 or later"
)


@builtin(
    claims=is_one_of(_CLASSES),
    named="DeltaNet|NormGated",
    operators=[delta_net.RULE, "causal_conv1d", "gated_rms_norm"],
)
def GatedDeltaNet(*, module: nn.Module, module_fqn: str = "", context: Context = None) -> nn.Module:
    """A gated delta net with its convolution, rule and gated norm fused, or that norm alone.

    Given the decoder block around such a layer, it also passes on the packed samples that `position_ids` mark.
    """
    assert context is not None
    known = require_known(module, _CLASSES)
    if known in _NORMS:
        _require_silu(module)
        return replacement(module, context, _norm_forward)
    return _fused_block(module, context) if known in _BLOCKS else _fused_layer(module, context)


def _require_silu(module: nn.Module) -> None:
    activation = getattr(module, "activation", "silu")
    if activation not in delta_net.SILU:
        raise LeftAlone(f"its activation is {activation}, not silu")


def _norm_forward(norm: Any, x: Tensor, gate: Tensor) -> Tensor:
    if not are_plain(x, gate, norm.weight):
        return call_stock(norm, x, gate)  # type: ignore[no-any-return]
    backend = fusion_of(norm).backends["gated_rms_norm"]
    return hp_ops.gated_rms_norm(x, gate, norm.weight, norm.variance_epsilon, backend=backend)


def _fused_layer(layer: nn.Module, context: Mapping[str, Any]) -> nn.Module:
    if delta_net.RULE in vars(layer):
        rule = delta_net.rule_attribute(layer, context["backends"])
        fused = replacement(layer, context, _old_layer_forward, attributes=rule, notes=[_OLD_RELEASE])
    else:
        _require_silu(layer)
        require_stock_globals(layer, delta_net.layer_globals(context["backends"]))
        fused = replacement(layer, context, _layer_forward, overrides=delta_net.layer_globals, reads_samples=True)
    replace_children(fused, ["norm"], GatedDeltaNet, context)
    return fused


def _layer_forward(
    fused: Callable[..., Tensor], layer: nn.Module, hidden_states: Tensor, /, *args: Any, **kwargs: Any
) -> Tensor:
    if not delta_net.can_convolve(layer, hidden_states):
        return call_stock(layer, hidden_states, *args, **kwargs)  # type: ignore[no-any-return]
    return fused(layer, hidden_states, *args, **delta_net.with_samples(hidden_states, kwargs))


def _old_layer_forward(layer: nn.Module, hidden_states: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """Older releases of Transformers mask padding only in a batch of several rows, so this masks it in a single row."""
    mask = kwargs.get("attention_mask")
    if mask is not None and mask.shape == (1, hidden_states.shape[1]):
        hidden_states = hidden_states.masked_fill(mask[..., None] == 0, 0)
    return call_stock(layer, hidden_states, *args, **kwargs)


def _fused_block(block: nn.Module, context: Mapping[str, Any]) -> nn.Module:
    layer = block._modules.get("linear_attn")
    if layer is None:
        raise NothingToReplace("a block of full attention needs no change itself")
    if delta_net.RULE in vars(layer):
        raise LeftAlone(_OLD_RELEASE)
    fused = replacement(block, context, _block_forward)
    if find_fusion(layer) is None:
        try:
            require_known(layer, delta_net.LAYERS)
            fused.linear_attn = _fused_layer(layer, context)
        except (LeftAlone, UnknownModule) as refusal:
            raise LeftAlone(f"its gated delta net cannot be fused: {refusal}") from refusal
    return fused


def _block_forward(block: nn.Module, hidden_states: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """The delta net never sees `position_ids`, so its block looks for samples in them, unless a fused decoder has."""
    positions = kwargs.get("position_ids")
    described = SAMPLES in kwargs or has_boundaries(kwargs) or kwargs.get("attention_mask") is not None
    if positions is not None and not described and positions.dim() == 2 and positions.shape[1] > 1:
        kwargs[SAMPLES] = Samples(restarts(positions).expand(hidden_states.shape[:2]))
    return call_stock(block, hidden_states, *args, **kwargs)
