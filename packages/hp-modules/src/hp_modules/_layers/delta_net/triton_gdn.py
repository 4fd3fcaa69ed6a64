import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from hp_modules._core.errors import UnknownModule
from hp_modules._core.factory import Context, builtin
from hp_modules._core.function_copy import used_globals
from hp_modules._core.fusion import replacement
from hp_modules._layers.delta_net import helpers as delta_net
from hp_modules._layers.packing.samples import SAMPLES
from hp_modules._recognition.classes import qualified_name


@builtin(
    claims=lambda module: False,
    takes_any=True,
    named="DeltaNet",
    operators=[delta_net.RULE, "causal_conv1d"],
    targets=["TritonGDN"],
)
def TritonGDN(*, module: nn.Module, module_fqn: str = "", context: Context = None) -> nn.Module:
    """Any gated delta net, with its chunk rule on our Triton kernels unless another back end is named.

    The module has a callable `chunk_gated_delta_rule` of its own, or its forward calls a global function of that name
    or of the name `torch_chunk_gated_delta_rule`.
    """
    assert context is not None
    backends = dict(context["backends"])
    if backends[delta_net.RULE] == "auto":
        backends[delta_net.RULE] = "triton"
    context = {**context, "backends": backends}

    if callable(vars(module).get(delta_net.RULE)):
        return replacement(module, context, attributes=delta_net.rule_attribute(module, backends))
    forward = type(module).forward
    if not inspect.isfunction(inspect.unwrap(forward)) or not used_globals(forward).keys() & delta_net.RULE_GLOBALS:
        raise UnknownModule(
            f"{qualified_name(type(module))} has no callable {delta_net.RULE} attribute of its own, and its forward "
            f"calls neither {' nor '.join(sorted(delta_net.RULE_GLOBALS))}"
        )
    if qualified_name(forward).removesuffix(".forward") not in delta_net.LAYERS:
        return replacement(module, context, overrides=delta_net.rule_globals)
    return replacement(
        module, context, _forward, overrides=(delta_net.rule_globals, delta_net.layer_globals), reads_samples=True
    )


def _forward(
    rule_only: Callable[..., Tensor],
    with_convolution: Callable[..., Tensor],
    layer: nn.Module,
    hidden_states: Tensor,
    /,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """Transformers' own convolution runs across the boundaries of packed samples, so for those ours steps in."""
    kwargs = delta_net.with_samples(hidden_states, kwargs)
    packed = kwargs.get(SAMPLES) is not None and delta_net.can_convolve(layer, hidden_states)
    return (with_convolution if packed else rule_only)(layer, hidden_states, *args, **kwargs)
