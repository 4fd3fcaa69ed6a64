"""Llama 4's block gives every token to every expert, scaled by a score that is zero for all but its `top_k` experts.

Experts without biases turn zeros into zeros. So the fused block gives them only the other routes.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from hp_modules._core.errors import LeftAlone
from hp_modules._core.forwards import call_stock, has_known_forward, runs_fused_forward
from hp_modules._core.fusion import is_in_effect, is_training_call, replacement, set_partly, settings_of
from hp_modules._core.guards import are_plain, belongs_to_fsdp, has_hooks, hooks_of, own_class
from hp_modules._core.zero3 import is_zero3_hook
from hp_modules._recognition.experts import may_be_experts
from hp_modules._recognition.versions import require_tested

# The keyword under which the fused block tells its experts each row's expert.
ROUTES = "hp_routes"
_UNUSUAL = "every token goes to every expert while those or their router are hooked, wrapped, quantised or split"


@dataclass(frozen=True)
class _BlockSettings:
    router: type


def may_be_block(module: nn.Module) -> bool:
    children: Any = module._modules
    return children.keys() == {"experts", "router", "shared_expert"} and may_be_experts(children["experts"])


def replace_block(block: Any, context: Mapping[str, Any], experts: nn.Module) -> nn.Module:
    """`experts` is the replacement of the block's own."""
    router = own_class(block.router)
    if not issubclass(router, nn.Linear):
        raise LeftAlone("its router is adapted or wrapped")
    require_tested("GroupedExperts.dense_routing", type(block).forward, router.forward)
    fused = replacement(block, context, _forward, settings=_BlockSettings(router))
    fused.experts = experts
    return fused


def _forward(block: Any, hidden_states: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """Takes `[B, S, H]`. Returns `[B * S, H]`, and the router's logits."""
    can_route = not args and not kwargs and are_plain(hidden_states) and _can_route(block, hidden_states)
    if is_training_call(block):
        set_partly(block, None if can_route else _UNUSUAL)
    if not can_route:
        return call_stock(block, hidden_states, *args, **kwargs)
    tokens = hidden_states.reshape(-1, block.hidden_dim)
    scores, logits = block.router(tokens)
    weights, routes = scores.topk(block.router.top_k)
    routed = block.experts((tokens[:, None] * weights[..., None]).flatten(0, 1), **{ROUTES: routes.reshape(-1, 1)})
    shared = block.shared_expert(tokens)  # Under autocast its dtype is not the tokens'.
    return shared + routed.view(*routes.shape, block.hidden_dim).sum(1).to(shared.dtype), logits


def _can_route(block: Any, hidden_states: Tensor) -> bool:
    """A hook could change the scores, or expect a row for every token and expert."""
    router, experts = block.router, block.experts
    return (
        own_class(router) is settings_of(block, _BlockSettings).router
        and has_known_forward(router)
        and all(_gathers(hook) or _records(hook) for hook in hooks_of(router))
        and all(map(_gathers, hooks_of(experts)))
        and (has_hooks(experts) or are_plain(*experts.parameters()))  # Those hooks have yet to gather the weights.
        and runs_fused_forward(experts)
        and is_in_effect(experts)
        and experts._hp_fusion.settings.takes(experts, hidden_states)
    )


def _gathers(hook: object) -> bool:
    return belongs_to_fsdp(hook) or is_zero3_hook(hook)


def _records(hook: object) -> bool:
    """Transformers hooks the router for good once any call has asked for hidden states or the router's logits."""
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"
