"""Delta nets, gated or Kimi's: which helpers of a layer's forward are the chunk rule and the causal convolution.

A fused layer runs its own forward, so only those two need recognising. Each is tried with the arguments that the
forward's source gives it.
"""

import ast
import functools
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

import hp_eager
from hp_modules._core.dependencies import depend_on
from hp_modules._core.errors import LeftAlone
from hp_modules._core.function_copy import names_in, used_globals
from hp_modules._recognition.memo import remembered, remembered_after
from hp_modules._recognition.probe import Outcome, Watch, on_the_host, random
from hp_modules._recognition.source import is_written_in, syntax_of, undecorated
from hp_modules._recognition.structure import children_of, class_forward

RULE = "chunk_gated_delta_rule"
KIMI_RULE = "chunk_kimi_delta_attention"  # the same rule with a decay for each key feature
RULES = (RULE, KIMI_RULE)
# The names under which a forward may find a rule, and the operator that each must then be shown to equal.
RULE_GLOBALS = {RULE: RULE, f"torch_{RULE}": RULE, KIMI_RULE: KIMI_RULE, "chunk_kda": KIMI_RULE}
CONVOLUTION = "causal_conv1d_fn"
SILU = ("silu", "swish")
RULE_OPERANDS = ("q", "k", "v", "g", "beta")
RULE_OPTIONS = ("scale", "initial_state", "output_final_state", "use_qk_l2norm_in_kernel", "cu_seqlens")
SHORT_NAMES = {"query": "q", "key": "k", "value": "v"}

_RULE_OPERATORS = ("cumsum", "tril", "triu", "linalg_solve_triangular", "select_scatter", "slice_scatter", "new_ones")
_CONV1D_SETTINGS = ("groups", "kernel_size", "padding", "padding_mode", "stride", "dilation")
# Without the causal_conv1d package, older releases call their Conv1d. Both branches must say the same thing.
_EITHER_CONVOLUTION = re.compile(
    r"if self\.causal_conv1d_fn is not None:\s+(\w+) = self\.causal_conv1d_fn\(x=\1, "
    r"weight=self\.conv1d\.weight\.squeeze\(1\), bias=self\.conv1d\.bias, activation=self\.activation, seq_idx=.*\)\s+"
    r"else:\s+\1 = F\.silu\(self\.conv1d\(\1\)\[:, :, :(seq_len|\1\.shape\[-1\])\]\)\n"
)


class Convolution(NamedTuple):
    child: str  # the layer's Conv1d
    stock: Callable[..., Any] | None  # the global `causal_conv1d_fn`, or None if that is an attribute of the layer
    # A helper that stands between the forward and that global, and keeps the cache: its name, and its own code.
    caller: tuple[str, Callable[..., Any]] | None
    gets_boundaries: bool


class DeltaNetForm(NamedTuple):
    convolution: Convolution | None  # None leaves the layer's own
    reads_samples: bool  # the layer's keywords reach both the rule and the convolution


class _Call(NamedTuple):
    positional: int
    keywords: tuple[str, ...]
    handed_on: tuple[str, ...]  # `**` if it gets the caller's `**kwargs`, and `a=b` if `a` is its caller's keyword `b`


def may_be_delta_net(module: nn.Module) -> bool:
    return bool(rules_of(module))


def rules_of(module: nn.Module) -> set[str]:
    """The operators whose names the module's forward uses, or which it holds in an attribute."""
    named = {RULE_GLOBALS[name] for name in used_globals(class_forward(module)) if name in RULE_GLOBALS}
    return named | {RULE} if callable(vars(module).get(RULE)) else named


def recognise_delta_net(layer: nn.Module, rule_attribute: object) -> DeltaNetForm:
    """`rule_attribute` is the stock value of the layer's attribute `chunk_gated_delta_rule`, if it has one."""
    forward = type(layer).forward
    rules = {name: rule for name, rule in used_globals(forward).items() if name in RULE_GLOBALS}
    rules |= {f"self.{RULE}": rule_attribute} if rule_attribute is not None else {}
    calls = [(name, call) for name in rules for call in calls_of(forward, name)]
    if not calls:
        raise LeftAlone(f"its forward does not call {' or '.join(sorted(rules_of(layer)))} itself")
    if rule_attribute is not None and _calls_super(forward):
        raise LeftAlone("it keeps its rule in an attribute, and its forward calls super")
    for name, call in calls:
        keywords = {SHORT_NAMES.get(keyword, keyword) for keyword in call.keywords}
        unknown = sorted(keywords - {*RULE_OPERANDS, *RULE_OPTIONS})
        if unknown or call.positional > len(RULE_OPERANDS):
            raise LeftAlone(
                f"it gives its rule {', '.join(unknown) or 'options by position'}, which ours does not take"
            )
        if not is_written_in(rules[name], ("fla", "hp_eager", "hp_ops")):
            _try_helper(_try_rule, name, rules[name], call, RULE_GLOBALS[name.removeprefix("self.")])
    convolution = convolution_of(layer, forward)
    is_told = all({"**", "cu_seqlens=cu_seq_lens_q"} & {*call.handed_on} for _, call in calls)
    return DeltaNetForm(convolution, is_told and convolution is not None and convolution.gets_boundaries)


@functools.lru_cache(maxsize=64)
def calls_of(function: Callable[..., Any], callee: str) -> tuple[_Call, ...]:
    """How the function's source calls `callee`."""
    tree = syntax_of(function)
    own = tree.args.kwarg.arg if tree.args.kwarg else ""
    calls = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and ast.unparse(node.func) == callee:
            given = {keyword.arg: ast.unparse(keyword.value) for keyword in node.keywords}
            spread = [ast.unparse(keyword.value) for keyword in node.keywords if keyword.arg is None]
            if spread not in ([], [own]) or any(isinstance(argument, ast.Starred) for argument in node.args):
                raise LeftAlone(f"its source does not show which arguments {callee} gets")
            lookups = {name: re.fullmatch(rf"{own}\.(?:get|pop)\('(\w+)'(, None)?\)", given[name]) for name in given}
            handed_on = [f"{name}={found[1]}" for name, found in lookups.items() if found] + ["**"] * len(spread)
            calls.append(_Call(len(node.args), tuple(name for name in given if name), tuple(handed_on)))
    return tuple(calls)


def _try_helper(attempt: Callable[..., None], name: str, helper: object, *details: object) -> None:
    try:
        attempt(undecorated(helper), *details)  # Transformers' decorator would log that it has no fast kernel.
    except LeftAlone as refusal:
        raise LeftAlone(f"its {name.removeprefix('self.')} is not one that we know: {refusal}") from refusal


@remembered
def _try_rule(rule: Callable[..., Any], call: _Call, operator: str) -> None:
    # Small chunks let seven tokens cross a chunk's edge. The rule's result does not depend on their size.
    chunks = {"chunk_size": 4} if "chunk_size" in inspect.signature(rule).parameters else {}
    shapes = {"q": [6], "k": [6], "v": [5], "g": [6] if operator == KIMI_RULE else [], "beta": []}
    with on_the_host():
        for is_on in (True, False):
            leaves = {name: random(2, 7 if chunks else 70, 3, *shape, scale=0.2) for name, shape in shapes.items()}
            state = random(2, 3, 6, 5)
            options = {"scale": 0.3, "initial_state": state if is_on else None, "cu_seqlens": None}
            options |= {"output_final_state": is_on, "use_qk_l2norm_in_kernel": is_on}

            def run(function: Callable[..., Any], renamed: Mapping[str, str], **extra: int) -> list[Tensor]:
                values = {**leaves, "g": -leaves["g"].square(), "beta": 2 * leaves["beta"].sigmoid(), **options}  # noqa: B023
                keywords = {renamed.get(name, name): values[SHORT_NAMES.get(name, name)] for name in call.keywords}
                results = function(*(values[name] for name in RULE_OPERANDS[: call.positional]), **keywords, **extra)
                return [result for result in results if result is not None]

            watch = Watch(_RULE_OPERATORS, may_branch_on_sizes=True)
            outcome = Outcome(lambda: run(rule, {}, **chunks), [*leaves.values(), state], nn.Module(), watch)
            if watch.bounds or not outcome.matches(lambda: run(getattr(hp_eager, operator), SHORT_NAMES)):
                formula = "Kimi delta attention" if operator == KIMI_RULE else "the gated delta rule"
                raise LeftAlone(f"it does not compute {formula}")


def convolution_of(layer: nn.Module, forward: Callable[..., Any]) -> Convolution | None:
    """The layer's one convolution, if its forward reaches that through `causal_conv1d_fn`."""
    children = [name for name, child in children_of(layer).items() if _holds_conv1d(child)]
    found = used_globals(forward)
    if len(children) != 1:
        return None
    if CONVOLUTION in vars(layer):
        return _convolution_in_attribute(layer, forward, children[0])
    callers = [(name, helper) for name, helper in found.items() if name != CONVOLUTION and _calls_convolution(helper)]
    if len(callers) + (CONVOLUTION in found) != 1:
        return None
    caller = (callers[0][0], undecorated(callers[0][1])) if callers else None
    function = forward if caller is None else caller[1]
    stock, calls = used_globals(function)[CONVOLUTION], calls_of(function, CONVOLUTION)
    _require_convolution(stock, calls)
    on_the_way = [*calls, *(calls_of(forward, caller[0]) if caller else ())]
    return Convolution(children[0], stock, caller, all("**" in call.handed_on for call in on_the_way))


def _holds_conv1d(module: nn.Module) -> bool:
    return any(isinstance(part, nn.Conv1d) for part in module.modules())


def _calls_convolution(helper: object) -> bool:
    try:
        return CONVOLUTION in used_globals(undecorated(helper))
    except LeftAlone:
        return False


def _calls_super(forward: Callable[..., Any]) -> bool:
    """Such a forward cannot take the stand-in for `self` through which we replace attributes."""
    return "super" in names_in(undecorated(forward).__code__)


def _convolution_in_attribute(layer: Any, forward: Callable[..., Any], child: str) -> Convolution | None:
    calls, conv1d = calls_of(forward, f"self.{CONVOLUTION}"), getattr(layer, child)
    if _calls_super(forward):
        return None
    depend_on(layer, *(f"{child}.{name}" for name in _CONV1D_SETTINGS))
    if layer.causal_conv1d_fn is not None:
        _require_convolution(layer.causal_conv1d_fn, calls)
    elif len(calls) != 1 or not _has_either_convolution(forward) or not _is_causal_and_depthwise(conv1d):
        return None
    return Convolution(child, None, None, all("seq_idx=seq_idx" in call.handed_on for call in calls))


@functools.lru_cache(maxsize=64)
def _has_either_convolution(forward: Callable[..., Any]) -> bool:
    branches = (node for node in ast.walk(syntax_of(forward)) if isinstance(node, ast.If))
    return any(_EITHER_CONVOLUTION.fullmatch(f"{ast.unparse(node)}\n") for node in branches)


def _is_causal_and_depthwise(conv1d: nn.Module) -> bool:
    return (
        isinstance(conv1d, nn.Conv1d)
        and conv1d.groups == conv1d.in_channels == conv1d.out_channels
        and (conv1d.padding, conv1d.padding_mode) == ((conv1d.kernel_size[0] - 1,), "zeros")
        and conv1d.stride == conv1d.dilation == (1,)
    )


def _require_convolution(helper: object, calls: tuple[_Call, ...]) -> None:
    known = {"x", "weight", "bias", "activation", "seq_idx"}
    if not calls or any(call.positional > 3 or not {"activation"} <= {*call.keywords} <= known for call in calls):
        raise LeftAlone(f"it gives {CONVOLUTION} arguments that ours does not take")
    for call in () if is_written_in(helper, ("causal_conv1d",)) else calls:
        _try_helper(_try_convolution, CONVOLUTION, helper, call)


@remembered_after(lambda purity, convolve, call: purity.function(convolve, {"activation": "silu"}))
def _try_convolution(convolve: Callable[..., Any], call: _Call) -> None:
    with on_the_host():
        leaves = {"x": random(2, 6, 9), "weight": random(6, 4), "bias": random(6)}
        values = {**leaves, "activation": "silu", "seq_idx": None}
        arguments, keywords = [*leaves.values()][: call.positional], {name: values[name] for name in call.keywords}
        bias = leaves["bias"] if call.positional == 3 or "bias" in keywords else None
        watch = Watch(["convolution"], may_branch_on_sizes=True)
        outcome = Outcome(lambda: convolve(*arguments, **keywords), [*leaves.values()], nn.Module(), watch)
        x, weight = leaves["x"], leaves["weight"]
        is_same = outcome.matches(lambda: hp_eager.causal_conv1d(x.mT, weight.T, bias, activation="silu").mT)
    if watch.bounds or not is_same:
        raise LeftAlone("it does not compute a causal convolution")
