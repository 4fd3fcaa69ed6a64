"""Most experts' forward looks up the function to run by a name in their config. Ours stands for that function.

Expert parallelism wraps the forward while the model loads, and so leaves no place for ours. Wrapped experts get a view
of their config instead, which is the config in every way but that it names our function.
"""

import copy
import inspect
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import hp_ops
from hp_modules._core.dependencies import note_reads, package_of
from hp_modules._core.errors import LeftAlone, NothingToReplace
from hp_modules._core.factory import Context, builtin
from hp_modules._core.forwards import call_stock, has_known_forward
from hp_modules._core.fusion import fusion_of, is_in_effect, is_training_call, replacement, set_partly, settings_of
from hp_modules._core.guards import are_plain, can_skip_children
from hp_modules._core.reads import Absent, Place, Read
from hp_modules._core.stock_calls import wants_stock
from hp_modules._layers.dense_routing import ROUTES, may_be_block, replace_block
from hp_modules._recognition.experts import ExpertsForm, may_be_experts, recognise_experts

# These implementations of Transformers' compute what the class's own code does. The others round to fp8 or use kernels.
_EQUAL_IMPLEMENTATIONS = (None, "eager", "auto", "batched_mm", "grouped_mm")
_IMPLEMENTATION = "_hp_fused"
_EVERY_TOKEN = "these experts run on every token, as in stock, so only their gate is fused"


@dataclass(frozen=True)
class _Settings:
    form: ExpertsForm
    implementation: str | None = None  # the one that ours stands for

    def takes(self, module: nn.Module, tokens: Tensor) -> bool:
        """Whether experts that run on every token would serve these. Their weights may not be gathered yet."""
        mix = tokens.dtype, getattr(module, self.form.gate_up_weight).dtype
        return mix in self.form.mixes and can_skip_children(module, self.form.skipped)


class _ConfigView:
    """Reads and writes go to the model's config. A pickle holds that config itself."""

    _experts_implementation = _IMPLEMENTATION
    _config: Any

    def __init__(self, config: object) -> None:
        vars(self)["_config"] = config

    def __getattr__(self, name: str) -> Any:
        return getattr(self._config, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._config, name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_ConfigView":
        return _ConfigView(copy.deepcopy(self._config, memo))

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self._config,), 0)


@builtin(
    claims=lambda module: may_be_experts(module) or may_be_block(module),
    named="Experts",
    operators=[
        "moe_experts",
        "moe_token_permute",
        "grouped_matmul",
        "swiglu",
        "weighted_swiglu",
        "moe_token_unpermute",
    ],
    targets=["replace_*_grouped_experts"],
)
def GroupedExperts(*, module: nn.Module, module_fqn: str = "", context: Context = None) -> nn.Module:
    """Gated experts that save, for each route, only the gate and up projections.

    It also takes Llama 4's block, whose experts then run only on their own tokens.
    """
    assert context is not None
    if may_be_block(module):
        return replace_block(module, context, _experts_of_block(module.get_submodule("experts"), context))
    if getattr(type(module).forward, "__globals__", {}).get("__name__") == "transformers.integrations.moe":
        return _replace_implementation(module, context)
    form = recognise_experts(module)
    if form.routed:
        return replacement(module, context, _routed_forward, settings=_Settings(form))
    return replacement(module, context, _batched_forward, partly=_EVERY_TOKEN, settings=_Settings(form))


def _experts_of_block(experts: nn.Module, context: Mapping[str, Any]) -> nn.Module:
    try:
        fused = GroupedExperts(module=experts, context=context)
    except LeftAlone as refusal:
        raise LeftAlone(f"its experts cannot be fused: {refusal.__cause__ or refusal}") from refusal
    if settings_of(fused, _Settings).form.routed:
        raise NothingToReplace("its experts are given routes already")
    fusion_of(fused).partly = None
    return fused


def _replace_implementation(module: nn.Module, context: Mapping[str, Any]) -> nn.Module:
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, ExpertsInterface

    config = _config_of(module)
    name, is_viewed = config._experts_implementation, config is not module.config or not has_known_forward(module)
    place = Place().then("attribute", "config")
    place = place.then("attribute", "_config") if is_viewed else place
    note_reads(module, [Read.of(place.then("attribute", "_experts_implementation"), name)])
    for table in (ALL_EXPERTS_FUNCTIONS._local_mapping, ALL_EXPERTS_FUNCTIONS._global_mapping):
        note_reads(None, [Read.of(Place.at(table).then("item", name), table.get(name, Absent))])
    if "after_change" in context and name != settings_of(module, _Settings).implementation:
        raise LeftAlone(f"it runs the implementation {name}")
    function = ALL_EXPERTS_FUNCTIONS.get(name)
    is_stock = function is None or (inspect.isfunction(function) and package_of(function) == "transformers")
    if name not in _EQUAL_IMPLEMENTATIONS or not is_stock:
        raise LeftAlone(f"it runs the implementation {name}, which may compute something else")
    settings = _Settings(recognise_experts(module), name)
    if not settings.form.routed:
        raise LeftAlone("its forward takes no routes")
    if not is_viewed:
        return replacement(module, context, _routed_forward, settings=settings)
    ExpertsInterface.register(_IMPLEMENTATION, _beneath_wrapper)
    notes = ["wrapped experts are fused only if the wrapper calls their forward"]
    return replacement(module, context, attributes={"config": _ConfigView(config)}, notes=notes, settings=settings)


def _config_of(module: Any) -> Any:
    return module.config._config if isinstance(module.config, _ConfigView) else module.config


def _beneath_wrapper(module: nn.Module, /, *args: Tensor, **kwargs: Tensor) -> Any:
    is_fused = not wants_stock() and is_in_effect(module)
    return (_routed_forward if is_fused else _stock_experts)(module, *args, **kwargs)


def _routed_forward(module: nn.Module, /, *args: Tensor, **kwargs: Tensor) -> Any:
    """Takes tokens `[T, H]`, and each token's experts and their weights, both `[T, K]`. Returns `[T, H]`."""
    form = settings_of(module, _Settings).form
    if len(args) + len(kwargs) != len(form.arguments):  # The trial did not show what further arguments do.
        return _stock_experts(module, *args, **kwargs)
    tokens, indices, probs = inputs = (*args, *[kwargs[name] for name in form.arguments[len(args) :]])
    gate_up, down, gate_up_bias, down_bias = weights = form.tensors(module)
    is_ordinary = are_plain(*inputs, *weights) and tokens.dim() == 2 and can_skip_children(module, form.skipped)
    if not is_ordinary or (tokens.dtype, probs.dtype, gate_up.dtype) not in form.mixes:
        return _stock_experts(module, *inputs)
    biases = {} if form.down_bias is None else {"gate_up_bias": gate_up_bias, "down_bias": down_bias}
    options: dict[str, Any] = {**biases, **form.gating.options(), "backend": fusion_of(module).backends["moe_experts"]}
    return hp_ops.moe_experts(tokens, indices, probs, gate_up, down, **options)


def _stock_experts(module: nn.Module, /, *args: Tensor, **kwargs: Tensor) -> Any:
    """Run the implementation that the model's own config names."""
    if not isinstance(module.__dict__.get("config"), _ConfigView):
        return call_stock(module, *args, **kwargs)
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    run = ALL_EXPERTS_FUNCTIONS.get(_config_of(module)._experts_implementation, inspect.unwrap(type(module).forward))
    return run(module, *args, **kwargs)


def _batched_forward(module: nn.Module, tokens: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """Takes and returns `[E * T, H]`: T rows for each expert in turn. A fused block gives any rows, and routes."""
    settings, routes = settings_of(module, _Settings), kwargs.pop(ROUTES, None)
    form = settings.form
    gate_up, down, *_ = form.tensors(module)
    if is_training_call(module):
        set_partly(module, _EVERY_TOKEN if routes is None else None)
    if routes is not None:
        options: dict[str, Any] = {**form.gating.options(), "backend": fusion_of(module).backends["moe_experts"]}
        return hp_ops.moe_experts(tokens, routes, tokens.new_ones(routes.shape), gate_up, down, **options)
    is_ordinary = not args and not kwargs and are_plain(tokens, gate_up, down) and tokens.dim() == 2
    if not is_ordinary or not settings.takes(module, tokens):
        return call_stock(module, tokens, *args, **kwargs)
    projected = torch.bmm(tokens.unflatten(0, (len(down), -1)), gate_up.mT)
    gated = hp_ops.swiglu(projected, **form.gating.options(), backend=fusion_of(module).backends["swiglu"])
    return torch.bmm(gated, down.mT).flatten(0, 1)
