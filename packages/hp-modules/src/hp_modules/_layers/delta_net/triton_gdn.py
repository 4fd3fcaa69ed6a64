from contextlib import suppress

from torch import nn

from hp_modules._core.errors import LeftAlone, UnknownModule
from hp_modules._core.factory import Context, builtin
from hp_modules._core.fusion import replacement
from hp_modules._layers.delta_net.helpers import (
    rule_attribute,
    rule_globals,
    stock_rule_attribute,
    without_unused_rules,
)
from hp_modules._layers.delta_net.layer import DeltaNetSettings, replace_layer
from hp_modules._recognition.delta_nets import RULE, RULE_GLOBALS, RULES, may_be_delta_net, recognise_delta_net
from hp_modules._recognition.structure import qualified_name


@builtin(
    claims=lambda module: False,
    takes_any=True,
    named="DeltaNet",
    operators=[*RULES, "causal_conv1d"],
    targets=["TritonGDN", "replace_*_gdn", "replace_*_gated_delta_net"],
)
def TritonGDN(*, module: nn.Module, module_fqn: str = "", context: Context = None) -> nn.Module:
    """Any delta net, gated or Kimi's, with its chunk rule on our Triton kernels unless another back end is named.

    The module has a callable `chunk_gated_delta_rule` of its own, or its forward calls a global function of that name,
    or `torch_chunk_gated_delta_rule`, `chunk_kimi_delta_attention` or `chunk_kda`.
    """
    assert context is not None
    if not may_be_delta_net(module):
        raise UnknownModule(
            f"{qualified_name(type(module))} has no callable {RULE} attribute of its own, and its forward "
            f"calls neither {' nor '.join(sorted(RULE_GLOBALS))}"
        )
    context = without_unused_rules(context, module)
    backends = context["backends"]
    backends.update({rule: "triton" for rule in RULES if backends.get(rule) == "auto"})
    # The layer's own convolution runs across the boundaries of packed samples, so for those ours steps in if it can.
    with suppress(LeftAlone):
        form = recognise_delta_net(module, stock_rule_attribute(module))
        if form.reads_samples:
            return replace_layer(module, context, form, convolves_only_packed=True)
    attributes = rule_attribute(module, backends)
    overrides, settings = () if attributes else rule_globals, DeltaNetSettings(reads_samples=False)
    return replacement(module, context, attributes=attributes, overrides=overrides, settings=settings)
