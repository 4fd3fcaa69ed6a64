"""Experts keep their own forward, which looks up by name, in their config, the function to run.

A fused module gets a copy of the config that names ours. Other modules and models that share the config are as they
were, and a wrapper that holds on to the forward, as expert parallelism's does, still reaches the fused function.
"""

import copy
import inspect
import math
from typing import Any

from torch import Tensor, nn

from hp_modules._core.errors import LeftAlone
from hp_modules._core.factory import Context, builtin
from hp_modules._core.forwards import runs_class_forward
from hp_modules._core.fusion import fusion_of, replacement
from hp_modules._core.guards import are_plain, can_skip_call
from hp_modules._recognition.activation import require_silu
from hp_modules._recognition.classes import require_known, transformers_classes
from hp_ops import moe_experts

_IMPLEMENTATION = "_hp_fused"
_CLAMPED = transformers_classes("Experts", "deepseek_v4")
_CLASSES = [
    *transformers_classes("Experts", "qwen3_moe", "qwen3_next", "qwen3_5_moe", "mixtral", "deepseek_v3"),
    *_CLAMPED,
]
_LAYOUT = {"has_gate": True, "has_bias": False, "is_transposed": False}


@builtin(
    classes=_CLASSES,
    operators=["moe_token_permute", "grouped_matmul", "swiglu", "moe_token_unpermute"],
    targets=["GroupedExperts", "replace_qwen3_moe_grouped_experts", "replace_deepseek_v32_grouped_experts"],
)
def GroupedExperts(*, module: nn.Module, module_fqn: str = "", context: Context = None) -> nn.Module:
    """SwiGLU experts that save, for each route, only the gate and up projections."""
    clamped = require_known(module, _CLASSES) in _CLAMPED
    if any(getattr(module, name, None) != value for name, value in _LAYOUT.items()):
        raise LeftAlone("its weights are not packed gate and up projections behind Transformers' experts interface")
    activation = require_silu(module)
    if clamped and not (isinstance(module.limit, (int, float)) and 0 < module.limit < math.inf):
        raise LeftAlone(f"its SwiGLU limit is {module.limit}, not a positive number")
    from transformers.integrations.moe import ExpertsInterface

    ExpertsInterface.register(_IMPLEMENTATION, _experts)
    config: Any = copy.copy(module.config)
    # The public setter would write through to sub-configs, which the copy shares.
    config._experts_implementation_internal = _IMPLEMENTATION
    notes = [] if runs_class_forward(module) else ["wrapped experts are fused only if the wrapper calls their forward"]
    return replacement(
        module, context, attributes={"config": config}, notes=notes, activation=activation, clamped=clamped
    )


def _experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    fusion = fusion_of(module)
    # The weights are read only once, because LoRA on a parameter computes it again at each access.
    tensors = (hidden_states, top_k_index, top_k_weights, module.gate_up_proj, module.down_proj)
    if not are_plain(*tensors) or not can_skip_call(module.act_fn, fusion.settings["activation"]):
        return _stock_experts(module, hidden_states, top_k_index, top_k_weights)
    limit = module.limit if fusion.settings["clamped"] else None
    named = [backend for backend in fusion.backends.values() if backend != "auto"]
    return moe_experts(*tensors, limit=limit, backend=named[0] if named else "auto")


def _stock_experts(module: nn.Module, *arguments: Tensor) -> Tensor:
    """Run the implementation that the model's own config names."""
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    name = fusion_of(module).stock_attributes["config"]._experts_implementation
    out: Tensor = ALL_EXPERTS_FUNCTIONS.get(name, inspect.unwrap(type(module).forward))(module, *arguments)
    return out
