"""What the forward of a delta net finds in place of its chunk rule and its convolution."""

import copy
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

import hp_ops
from hp_modules._core.function_copy import with_globals
from hp_modules._core.recompute import note_result
from hp_modules._core.stock_calls import wants_stock
from hp_modules._layers.delta_net.forget_gate import forgetting_at
from hp_modules._layers.delta_net.split import split_convolution, split_rule
from hp_modules._layers.packing.samples import SAMPLES, Samples, padded_cu_seqlens, refuse, stated_starts
from hp_modules._parallel.split import SPLIT
from hp_modules._recognition.delta_nets import (
    CONVOLUTION,
    RULE,
    RULE_GLOBALS,
    RULE_OPERANDS,
    RULE_OPTIONS,
    RULES,
    SHORT_NAMES,
    SILU,
    Convolution,
    rules_of,
)

# The rule ignores unknown keywords, since layers pass on all of theirs. These options of FLA's would change its result.
_REFUSED_OPTIONS = (
    "use_gate_in_kernel",
    "use_beta_sigmoid_in_kernel",
    "allow_neg_eigval",
    "state_v_first",
    "transpose_state_layout",
    "head_first",
    "cp_context",
    "return_intermediate_states",
)


@dataclass(frozen=True)
class RuleAttribute:
    """Our chunk rule, for a module that keeps its rule in an attribute. A pickle holds the stock rule instead."""

    backend: str
    stock: Callable[..., Any]

    def __call__(self, *operands: Tensor, **options: Any) -> tuple[Tensor, Tensor | None]:
        rule: Callable[..., tuple[Tensor, Tensor | None]] = (
            self.stock if wants_stock() else functools.partial(_rule, RULE, self.backend)
        )
        return rule(*operands, **options)

    def __deepcopy__(self, memo: object) -> "RuleAttribute":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return copy.copy, (self.stock,)


def stock_rule_attribute(module: nn.Module) -> Any:
    rule = vars(module).get(RULE)
    return rule.stock if isinstance(rule, RuleAttribute) else rule if callable(rule) else None


def rule_attribute(module: nn.Module, backends: Mapping[str, str]) -> dict[str, RuleAttribute]:
    stock = stock_rule_attribute(module)
    return {} if stock is None else {RULE: RuleAttribute(backends[RULE], stock)}


def without_unused_rules(context: Mapping[str, Any], module: nn.Module) -> dict[str, Any]:
    """A factory's context with back ends only for the rules that this module calls, so that no report names another."""
    unused = set(RULES) - rules_of(module)
    return {**context, "backends": {name: each for name, each in context["backends"].items() if name not in unused}}


def rule_globals(backends: Mapping[str, str]) -> dict[str, object]:
    used = {name: operator for name, operator in RULE_GLOBALS.items() if operator in backends}
    return {name: functools.partial(_rule, operator, backends[operator]) for name, operator in used.items()}


@dataclass(frozen=True)
class LayerGlobals:
    """The rule and the convolution, for one class of layer."""

    convolution: Convolution

    def __call__(self, backends: Mapping[str, str]) -> dict[str, object]:
        stock, caller = self.convolution.stock, self.convolution.caller
        ours: dict[str, object] = {CONVOLUTION: functools.partial(_convolve_or_call, stock, backends["causal_conv1d"])}
        return rule_globals(backends) | (ours if caller is None else {caller[0]: with_globals(caller[1], ours)})


class WithHelpers:
    """A layer that keeps its rule or its convolution in an attribute, as its forward should see it for one call.

    The layer itself keeps its own, which its stock forward needs and its user may replace.
    """

    def __init__(self, layer: nn.Module, backends: Mapping[str, str], convolves: bool) -> None:
        object.__setattr__(self, "_layer", layer)
        if RULE in backends:
            object.__setattr__(self, RULE, functools.partial(_rule, RULE, backends[RULE]))
        if convolves:
            ours = functools.partial(_convolve_or_call, getattr(layer, CONVOLUTION), backends["causal_conv1d"])
            object.__setattr__(self, CONVOLUTION, ours)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._layer, name, value)


def _samples_in(options: Mapping[str, Any], x: Tensor) -> Samples | None:
    """A user's own layer may pass `seq_idx` straight to the rule. `x` has the batch on its first axis."""
    for name in ("seq_idx", "cu_seqlens"):
        if isinstance(samples := options.get(name), Samples):
            return samples
    if options.get("seq_idx") is not None:
        return Samples(stated_starts({"seq_idx": options["seq_idx"]}, len(x), options["seq_idx"].shape[-1]))
    return options.get(SAMPLES)


def _rule(operator: str, backend: str, /, *operands: Tensor, **options: Any) -> tuple[Tensor, Tensor | None]:
    """Our chunk rule, with the arguments of either Transformers' function or FLA's."""
    if len(operands) > len(RULE_OPERANDS):  # The sixth is chunk_size in Transformers, but scale in FLA.
        raise TypeError(f"{operator} takes its arguments after beta by keyword")
    for name in _REFUSED_OPTIONS:
        if options.get(name):
            raise ValueError(f"{operator} has no {name} option here")
    named = {SHORT_NAMES.get(name, name): value for name, value in options.items()}
    arguments: dict[str, Any] = {RULE_OPERANDS[index]: operand for index, operand in enumerate(operands)}
    arguments.update({name: named[name] for name in (*RULE_OPERANDS, *RULE_OPTIONS) if name in named})
    if (split := options.get(SPLIT)) is not None:
        return split_rule(split, operator, backend, arguments)
    if (samples := _samples_in(options, arguments["g"])) is not None:
        # With speculative decoding the last few tokens come separately.
        arguments["g"] = forgetting_at(samples.starts[:, : arguments["g"].shape[1]], arguments["g"])
        if isinstance(arguments.get("cu_seqlens"), Samples):
            del arguments["cu_seqlens"]
    results: tuple[Tensor, Tensor | None] = getattr(hp_ops, operator)(**arguments, backend=backend)
    return results


def _convolve_or_call(stock: Any, backend: str, /, *args: Tensor, **options: Any) -> Any:
    """Our convolution, unless the call asks for something that only the layer's own does."""
    if options.get("activation") in SILU and options.get("dilation", 1) == 1:
        return _convolve(backend, *args, **options)
    if options.get(SPLIT) is not None:
        raise ValueError("context parallelism cannot split a convolution that is dilated, or not followed by silu")
    if (samples := _samples_in(options, args[0] if args else options["x"])) is not None:
        refuse(samples, "a recurrent layer's convolution is dilated, or its activation is not silu")
    return stock(*args, **options)


def _convolve(backend: str, /, x: Tensor, weight: Tensor, bias: Tensor | None = None, **options: Any) -> Tensor:
    """x is `[B, H, S]`, perhaps with a cache's last tokens before it; weight is `[H, K]`."""
    if (split := options.get(SPLIT)) is not None:
        return split_convolution(split, backend, x, weight, bias)
    tokens, cu_seqlens = x.mT, None
    if (samples := _samples_in(options, x)) is not None:
        cached = x.shape[2] - samples.starts.shape[1]
        cu_seqlens = samples.cu_seqlens
        if cu_seqlens is None or cached:
            cu_seqlens = padded_cu_seqlens(nn.functional.pad(samples.starts, (cached, 0)))
        tokens, cu_seqlens = tokens.flatten(0, 1)[None], cu_seqlens.to(x.device)
    operands = tokens, weight.T, bias, cu_seqlens
    out = _filter(backend, *operands)
    note_result(out, functools.partial(_filter, backend), *operands)
    return out.reshape(x.mT.shape).mT


def _filter(backend: str, x: Tensor, weight: Tensor, bias: Tensor | None, cu_seqlens: Tensor | None) -> Tensor:
    return hp_ops.causal_conv1d(x, weight, bias, activation="silu", cu_seqlens=cu_seqlens, backend=backend)
