"""Most experts' forward looks up the function to run by a name in their config.

Those keep their forward, and get a copy of the config that names ours. Other modules and models that share the config
are as they were, and a wrapper that holds the forward, as expert parallelism's does, still reaches the fused function.
"""

import copy
import inspect
from typing import Any

import torch
from torch import Tensor, nn

import hp_ops
from hp_modules._core.factory import Context, builtin
from hp_modules._core.forwards import call_stock, runs_class_forward
from hp_modules._core.fusion import fusion_of, replacement
from hp_modules._core.guards import are_plain, can_skip_children
from hp_modules._recognition.experts import ExpertsForm, may_be_experts, recognise_experts

_IMPLEMENTATION = "_hp_fused"


@builtin(
    claims=may_be_experts,
    named="Experts",
    operators=["moe_experts", "moe_token_permute", "grouped_matmul", "swiglu", "moe_token_unpermute"],
    targets=["GroupedExperts", "replace_qwen3_moe_grouped_experts", "replace_deepseek_v32_grouped_experts"],
)
def GroupedExperts(*, module: nn.Module, module_fqn: str = "", context: Context = None) -> nn.Module:
    """Gated experts that save, for each route, only the gate and up projections."""
    form = recognise_experts(module)
    if not form.routed:
        notes = ["these experts run on every token, as in stock, so only their gate is fused"]
        return replacement(module, context, _batched_forward, notes=notes, form=form)
    if getattr(type(module).forward, "__globals__", {}).get("__name__") != "transformers.integrations.moe":
        return replacement(module, context, _routed_forward, form=form)
    from transformers.integrations.moe import ExpertsInterface

    ExpertsInterface.register(_IMPLEMENTATION, _routed_forward)
    config: Any = copy.copy(module.config)
    # The public setter would write through to sub-configs, which the copy shares.
    config._experts_implementation_internal = _IMPLEMENTATION
    notes = [] if runs_class_forward(module) else ["wrapped experts are fused only if the wrapper calls their forward"]
    return replacement(module, context, attributes={"config": config}, notes=notes, form=form)


def _routed_forward(module: nn.Module, /, *args: Tensor, **kwargs: Tensor) -> Tensor:
    """Takes tokens `[T, H]`, and each token's experts and their weights, both `[T, K]`. Returns `[T, H]`."""
    fusion = fusion_of(module)
    form: ExpertsForm = fusion.settings["form"]
    if len(args) + len(kwargs) != len(form.arguments):  # The trial did not show what further arguments do.
        return _stock_experts(module, *args, **kwargs)
    tokens, indices, probs = inputs = (*args, *[kwargs[name] for name in form.arguments[len(args) :]])
    gate_up, down, gate_up_bias, down_bias = weights = form.tensors(module)
    if not are_plain(*inputs, *weights) or tokens.dim() != 2 or not can_skip_children(module, form.skipped):
        return _stock_experts(module, *inputs)
    biases = {} if form.down_bias is None else {"gate_up_bias": gate_up_bias, "down_bias": down_bias}
    options: dict[str, Any] = {**biases, **form.gating.options(module)}
    return hp_ops.moe_experts(tokens, indices, probs, gate_up, down, **options, backend=fusion.backends["moe_experts"])


def _stock_experts(module: nn.Module, /, *args: Tensor, **kwargs: Tensor) -> Tensor:
    """Run the implementation that the model's own config names."""
    config = fusion_of(module).stock_attributes.get("config")
    if config is None:
        return call_stock(module, *args, **kwargs)  # type: ignore[no-any-return]
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    run = ALL_EXPERTS_FUNCTIONS.get(config._experts_implementation, inspect.unwrap(type(module).forward))
    return run(module, *args, **kwargs)  # type: ignore[no-any-return]


def _batched_forward(module: nn.Module, tokens: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """Takes and returns `[E * T, H]`: T rows for each expert in turn."""
    fusion = fusion_of(module)
    form: ExpertsForm = fusion.settings["form"]
    gate_up, down, *_ = form.tensors(module)
    is_ordinary = not args and not kwargs and are_plain(tokens, gate_up, down) and tokens.dim() == 2
    if not is_ordinary or not can_skip_children(module, form.skipped):
        return call_stock(module, tokens, *args, **kwargs)
    projected = torch.bmm(tokens.unflatten(0, (len(down), -1)), gate_up.mT)
    gated = hp_ops.swiglu(projected, **form.gating.options(module), backend=fusion.backends["swiglu"])
    return torch.bmm(gated, down.mT).flatten(0, 1)
