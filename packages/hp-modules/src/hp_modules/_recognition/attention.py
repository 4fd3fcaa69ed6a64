"""How an attention layer reaches its attention function, and where a decoder's masks go on their way to it."""

import ast
import functools
import inspect
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import hp_eager
from hp_modules._core.dependencies import depend_on
from hp_modules._core.errors import LeftAlone
from hp_modules._core.function_copy import unwrap, used_globals
from hp_modules._core.guards import block_class, unwrapped
from hp_modules._recognition.memo import remembered_in_fp32
from hp_modules._recognition.probe import Outcome, Watch, on_the_host, random, trial_copy
from hp_modules._recognition.source import Flow, given_keywords, is_transformers_code, syntax_of, undecorated
from hp_modules._recognition.structure import class_forward

MASK = "attention_mask"
EAGER = "eager_attention_forward"
# A MaskDescription can stand for the masks of these two functions. Those of Transformers' others stay tensors.
DESCRIBED_MASKS = ("create_causal_mask", "create_sliding_window_causal_mask")
# With any other argument, such as a model's own overlay for image tokens, the mask is Transformers' to build.
PLAIN_MASK_ARGUMENTS = frozenset(
    "config inputs_embeds input_embeds attention_mask cache past_key_values cache_position position_ids".split()  # noqa: SIM905
)


def interface_name(module: nn.Module) -> str | None:
    """The global under which the module's forward finds Transformers' registry of attention functions."""
    registry = getattr(sys.modules.get("transformers.modeling_utils"), "ALL_ATTENTION_FUNCTIONS", None)
    names = [name for name, value in used_globals(class_forward(module)).items() if value is registry is not None]
    return names[0] if names else None


def only_attends_with_mask(layer: nn.Module) -> bool:
    """Whether the layer does nothing with its mask but pass it to the function that it took from the registry."""
    return _only_attends_with_mask(type(layer).forward, interface_name(layer))


@functools.lru_cache(maxsize=64)
def _only_attends_with_mask(forward: Callable[..., Any], registry: str) -> bool:
    with suppress(LeftAlone):
        tree = syntax_of(forward)
        lookups = Flow(tree, is_source=lambda node: _names(getattr(node, "value", node)) == registry)
        uses = Flow(tree, MASK).uses
        return bool(uses) and all(use.call in lookups.source_calls and use.argument in (4, MASK) for use in uses)
    return False


# A keyword of the attention function, and the layer's attributes that its value is made from.
Option = tuple[str, tuple[str, ...]]


def options_given(layer: nn.Module, keywords: tuple[str, ...]) -> tuple[Option, ...]:
    """Those of `keywords` that the layer gives its attention function as something other than a literal."""
    return _options_given(type(layer).forward, interface_name(layer), keywords)


@functools.lru_cache(maxsize=64)
def _options_given(forward: Callable[..., Any], registry: str, keywords: tuple[str, ...]) -> tuple[Option, ...]:
    options = []
    with suppress(LeftAlone):
        lookups = Flow(syntax_of(forward), is_source=lambda node: _names(getattr(node, "value", node)) == registry)
        for given in (keyword for call in lookups.source_calls for keyword in call.keywords):
            if given.arg in keywords and not isinstance(given.value, ast.Constant):
                paths = re.findall(r"\bself\.([\w.]+)", ast.unparse(given.value))
                options.append((given.arg, tuple(path for path in paths if path != "training")))
    return tuple(options)


def _names(node: ast.AST) -> str | None:
    return node.id if isinstance(node, ast.Name) else None


def absent_sinks(layer: nn.Module) -> str | None:
    """The attribute that the layer gives its attention function as sinks, if that is None."""
    paths = [path for _, paths in options_given(layer, ("s_aux",)) for path in paths]
    return paths[0] if len(paths) == 1 and getattr(layer, paths[0], False) is None else None


@remembered_in_fp32
def recognise_sinks(layer: Any, eager: Callable[..., Any], absent: str | None = None) -> str:
    """The name of the layer's parameter that `eager` takes for attention sinks, in otherwise ordinary attention.

    In a model where only some layers have sinks, the others have None under that name, which `absent` gives.
    """
    weights = [absent] if absent else [name for name, _ in layer.named_parameters(recurse=False)]
    inner = undecorated(eager)
    extra = set(inspect.signature(inner).parameters) - {"scaling", "dropout", "kwargs"}
    if len(weights) != 1 or len(extra) != 5 or Flow(syntax_of(inner), "kwargs").uses:
        raise LeftAlone("it is not attention with sinks")
    (name,) = weights
    with on_the_host():
        # Subtracting a row's maximum is not smooth, but it leaves a softmax as it is.
        trial, watch = trial_copy(layer, children=()), Watch(also_allowed=("_softmax", "logsumexp", "max", "amax"))
        sinks, groups = getattr(trial, name), getattr(layer, "num_key_value_groups", 1)
        count = 2 * groups if sinks is None else len(sinks)
        inputs = [random(2, heads, 5, 8) for heads in (count, count // groups, count // groups)]
        visible = torch.rand(2, 1, 5, 5, dtype=torch.float32) < 0.7
        mask = torch.zeros(visible.shape, dtype=torch.float32).masked_fill(~visible, torch.finfo(torch.float32).min)
        outcome = Outcome(lambda: inner(trial, *inputs, mask, scaling=0.6, dropout=0.0)[0], inputs, trial, watch)

        def reference(name: str) -> Tensor:
            return hp_eager.attention(*inputs, scale=0.6, sinks=sinks, mask=visible).transpose(1, 2)

        names: list[str] = [] if watch.bounds else [name]
        return outcome.find(names, reference, "attention with sinks")


def require_shipped(name: str, function: Any) -> None:
    """Decline unless this is Transformers' function of that name, and the helpers in its file are Transformers' too.

    We do such a function's work without calling it, so a patch to any of them would be lost.
    """
    scope = getattr(unwrap(function), "__globals__", None)
    pending, seen = [(name, function)], {name}
    while pending:
        name, function = pending.pop()
        inner = unwrap(function)
        is_local = inspect.isfunction(inner) and inner.__globals__ is scope
        is_trusted = is_transformers_code(inner if hasattr(function, "cache_info") else function)
        # Release 4 picks `sdpa_mask` among functions whose names begin so.
        if not is_trusted or (is_local and not inner.__name__.startswith(name)):
            raise LeftAlone(f"something else has patched {name}")
        if is_local:
            helpers = {key: each for key, each in used_globals(inner).items() if key not in seen and _is_helper(each)}
            depend_on(sys.modules[inner.__module__], *helpers)
            pending += helpers.items()
            seen.update(helpers)


def _is_helper(value: object) -> bool:
    return callable(value) and not isinstance(value, type) and not inspect.isbuiltin(value)


def mask_functions(module: nn.Module) -> dict[str, Callable[..., Any]]:
    """The globals of the module's forward that are named as Transformers' mask functions are."""
    library = sys.modules.get("transformers.masking_utils")
    found = used_globals(type(module).forward)
    return {name: value for name, value in found.items() if name.startswith("create_") and hasattr(library, name)}


def makes_masks_for_blocks(module: nn.Module) -> bool:
    """Whether the module is a decoder, even one whose masks no factory can describe."""
    return bool(mask_functions(module)) and _stack_name(module) is not None


def may_be_decoder(module: nn.Module) -> bool:
    return any(name in DESCRIBED_MASKS for name in mask_functions(module)) and _stack_name(module) is not None


def decoder_given_masks(module: nn.Module) -> str | None:
    """The child that is a decoder and gets the module's keywords, if the module makes masks itself."""
    forward = class_forward(module)
    if not any(name.startswith("create_") and "mask" in name for name in used_globals(forward)):
        return None
    decoders = [name for name, child in module.named_children() if may_be_decoder(unwrapped(child))]
    return next((name for name in decoders if f"self.{name}" in given_keywords(forward)), None)


def overrides_decoder(module: nn.Module) -> bool:
    """Whether a base class of the module is a decoder, though the forward of its own class makes no masks."""
    forwards = [vars(kind)["forward"] for kind in type(module).__mro__ if "forward" in vars(kind)]
    inherits_masks = any(used_globals(forward).keys() & DESCRIBED_MASKS for forward in forwards[1:])
    return inherits_masks and not may_be_decoder(module)


def _stack_name(decoder: nn.Module) -> str | None:
    """The child that lists the decoder's blocks: its one ModuleList whose items take a mask."""
    names = [
        name
        for name, child in decoder._modules.items()
        if isinstance(child, nn.ModuleList) and any(map(_takes_mask, child.modules()))
    ]
    return names[0] if len(names) == 1 else None


def _takes_mask(module: nn.Module) -> bool:
    return MASK in getattr(getattr(inspect.unwrap(class_forward(module)), "__code__", None), "co_varnames", ())


class DecoderForm(NamedTuple):
    stack: str  # the child that lists the blocks
    arguments: tuple[str, ...]  # the names of the forward's positional arguments
    takes_step_mask: bool  # `attention_mask` goes to Transformers' mask functions and nowhere else
    masks_by_positions: bool  # those functions are given `position_ids`, in which they can find packed samples
    # For each forward of a block that only hands its mask on to children: that forward, and the names of those
    # children. It is empty if the decoder itself looks at the masks that it makes.
    routes: tuple[tuple[Callable[..., Any], tuple[str, ...]], ...]
    self_attention: tuple[str, ...]  # the names under which blocks hold the layers that those masks are for


def recognise_decoder(decoder: nn.Module) -> DecoderForm:
    functions, stack, forward = mask_functions(decoder), _stack_name(decoder), type(decoder).forward
    assert stack is not None
    for name, function in functions.items():
        require_shipped(name, function)
    require_shipped("eager_mask", sys.modules["transformers.masking_utils"].eager_mask)  # It reaches SDPA's too.
    for kind in dict.fromkeys(block_class(block) for block in getattr(decoder, stack)):
        depend_on(kind, "forward")
    tree = syntax_of(forward)
    making = Flow(tree, is_source=lambda node: _names(node) in functions).source_calls
    takes_step_mask = all(use.call in making and use.argument in (MASK, None) for use in Flow(tree, MASK).uses)
    masks_by_positions = any(
        use.call in making
        for use in Flow(tree, "position_ids", passes=lambda node: isinstance(node, ast.Subscript)).uses
    )
    uses = Flow(tree, is_source=lambda node: _names(node) in DESCRIBED_MASKS).uses
    is_block = [
        use.call is not None and isinstance(use.call.func, ast.Name) and use.callee not in used_globals(forward)
        for use in uses
    ]
    routes = []
    for kind in dict.fromkeys(block_class(block) for block in getattr(decoder, stack)) if all(is_block) else ():
        with suppress(LeftAlone):
            routes.append((kind.forward, _receivers(kind, {use.argument for use in uses})))
    layers = tuple(dict.fromkeys(["self_attn", *(name for _, names in routes for name in names)]))
    return DecoderForm(stack, positional_names(decoder), takes_step_mask, masks_by_positions, tuple(routes), layers)


def positional_names(module: nn.Module) -> tuple[str, ...]:
    parameters = list(inspect.signature(type(module).forward).parameters.values())[1:]
    return tuple(parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD)


def _receivers(block: Any, arguments: set[int | str | None]) -> tuple[str, ...]:
    """The children to which a class of block hands these of its arguments, as their mask."""
    tree = syntax_of(block.forward)
    names = [parameter.arg for parameter in tree.args.args[1:]]
    given = [
        names[argument] if isinstance(argument, int) and argument < len(names) else argument for argument in arguments
    ]
    uses = Flow(tree, *map(str, given)).uses
    if not set(given) <= set(names) or not all(use.argument == MASK and use.callee.count(".") == 1 for use in uses):
        raise LeftAlone("the block looks at its mask")
    return tuple(dict.fromkeys(use.callee.removeprefix("self.") for use in uses))
