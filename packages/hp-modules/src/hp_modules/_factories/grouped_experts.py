"""Experts keep their own forward, which looks up by name, in their config, the function to run.

A fused module gets a copy of the config that names ours. Other modules and models that share the config are as they
were, and a wrapper that holds on to the forward, as expert parallelism's does, still reaches the fused function.
"""

import copy
import inspect
import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from hp_modules._activation import require_silu
from hp_modules._factory import Context, builtin
from hp_modules._fusion import find_fusion, fusion_of, replacement
from hp_modules._guards import are_plain, can_skip_call
from hp_modules._stock import (
    LeftAlone,
    require_known,
    runs_class_forward,
    transformers_classes,
)
from hp_ops._ops.grouped_matmul.experts.layer import EXPERT_OPERATORS, swiglu_experts

_IMPLEMENTATION = "_hp_fused"
_CLAMPED = transformers_classes("Experts", "deepseek_v4")
_CLASSES = [
    *transformers_classes("Experts", "qwen3_moe", "qwen3_next", "qwen3_5_moe", "mixtral", "deepseek_v3"),
    *_CLAMPED,
]
_LAYOUT = {"has_gate": True, "has_bias": False, "is_transposed": False}


@builtin(
    classes=_CLASSES,
    operators=EXPERT_OPERATORS,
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
    earlier = find_fusion(module)
    config: Any = module.config if earlier is None else earlier.settings["config"]
    notes = [] if runs_class_forward(module) else ["wrapped experts are fused only if the wrapper calls their forward"]
    fused = replacement(
        module, context, notes=notes, activation=activation, clamped=clamped, config=config, registration=_register()
    )
    own_config = copy.copy(config)
    # The public setter would write through to sub-configs, which the copy shares.
    own_config._experts_implementation_internal = _IMPLEMENTATION
    fused.config = own_config
    return fused


@dataclass(frozen=True)
class _Registration:
    """Travels with a pickled model, and registers our function in the process that loads it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _register, ()


def _register() -> _Registration:
    from transformers.integrations.moe import ExpertsInterface

    ExpertsInterface.register(_IMPLEMENTATION, _experts)
    return _Registration()


def _experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    fusion = fusion_of(module)
    # Read once: LoRA on these parameters computes them at each access.
    tensors = (hidden_states, top_k_index, top_k_weights, module.gate_up_proj, module.down_proj)
    if not are_plain(*tensors) or not can_skip_call(module.act_fn, fusion.settings["activation"]):
        return _stock_experts(module, hidden_states, top_k_index, top_k_weights)
    limit = module.limit if fusion.settings["clamped"] else None
    return swiglu_experts(*tensors, limit=limit, backends=fusion.backends)


def _stock_experts(module: nn.Module, *arguments: Tensor) -> Tensor:
    """Whichever implementation the model's own config names."""
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    name = fusion_of(module).settings["config"]._experts_implementation
    out: Tensor = ALL_EXPERTS_FUNCTIONS.get(name, inspect.unwrap(type(module).forward))(module, *arguments)
    return out
