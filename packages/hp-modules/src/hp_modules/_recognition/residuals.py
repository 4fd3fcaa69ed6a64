"""How a module's attention residual maps onto the operator, and finding that out by running an unknown module."""

import functools
from collections.abc import Callable, Mapping, Sequence
from itertools import islice, product, starmap
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

import hp_ops
from hp_modules._core.errors import LeftAlone, UnknownModule
from hp_modules._core.function_copy import names_in
from hp_modules._core.saved_tensors import require_unchanged
from hp_modules._recognition.dtypes import Mix, each_mix
from hp_modules._recognition.memo import reachable_functions, remembered
from hp_modules._recognition.probe import Outcome, TrialFailed, Watch, is_close, on_the_host, random, trial_copy
from hp_modules._recognition.structure import inputs_of, shape_of

# Each makes a history from the blocks. The prefix gives the shape of one that is empty.
_LAYOUTS: dict[str, Callable[[Tensor, list[Tensor]], Any]] = {
    "[..., N, H]": lambda prefix, blocks: torch.stack(blocks, -2) if blocks else prefix.unsqueeze(-2)[..., :0, :],
    "[N, ..., H]": lambda prefix, blocks: torch.stack(blocks) if blocks else prefix[None][:0],
    "list": lambda prefix, blocks: blocks,
}
_TOKENS = ((6,), (2, 3))
_OPERATORS = (
    "_softmax",
    "_safe_softmax",
    "_scaled_dot_product_flash_attention_for_cpu",
    "logsumexp",
    "amax",
    "max",
    "mv",
)
# Each length of the history gets a trial, so their cost grows with the square of this.
_LONGEST = 80
# No other axis of a trial has the size of this history, with or without the prefix.
_WATCHED_BLOCKS, _WATCHED_SIZES = 7, (7, 8)
_RESULT_DTYPES: dict[str, Callable[[torch.dtype, torch.dtype], torch.dtype]] = {
    "promoted": torch.promote_types,
    "prefix": lambda prefix, history: prefix,
    "float32": lambda prefix, history: torch.float32,
}
_CHANGED = (
    "a finished block or the result of a fused mixer of attention residuals has been modified by an inplace operation, "
    "and backward needs it. Write `x = x + y` for `x += y`, or leave the mixers alone with "
    "fuse(model, skip=['AttentionResiduals']) or hp-fuse --skip AttentionResiduals"
)


class Form(NamedTuple):
    history_first: bool  # the order of the forward's two arguments
    layout: str  # how the history is stacked
    eps: float
    normalize_values: bool
    scaled: bool  # scores are divided by the root of H
    result_dtype: str = "promoted"
    unequal: tuple[Mix, ...] = ()  # the dtypes of the prefix, the history and the weights in which a trial differed
    # The numbers of blocks that trials have shown, by whether the history is a list and by the number of token axes.
    tried: Mapping[tuple[bool, int], tuple[int, ...]] = {}

    def was_tried(self, arguments: Sequence[Any], weights: Sequence[Tensor]) -> bool:
        """Whether a trial has shown the form for a call with these ranks, this many blocks and these dtypes."""
        prefix, history = arguments[::-1] if self.history_first else arguments
        if not isinstance(prefix, Tensor):
            return False
        if isinstance(history, Tensor):
            shape, blocks = list(history.shape), [history]
            count = shape.pop(-2 if self.layout == "[..., N, H]" else 0) if len(shape) > 2 else None
            fits = shape == list(prefix.shape)
        else:
            count, blocks = len(history), history
            fits = all(isinstance(block, Tensor) and block.shape == prefix.shape for block in blocks)
        if not fits or count not in self.tried.get((not isinstance(history, Tensor), prefix.dim() - 1), ()):
            return False
        mixes = [(prefix.dtype, block.dtype, weight.dtype) for block in blocks or [prefix] for weight in weights]
        return not any(mix in self.unequal for mix in mixes)

    def mix(self, arguments: Sequence[Any], queries: Sequence[Sequence[Tensor]], backend: str) -> list[Tensor]:
        """One result for each query, which is one weight of H values or the product of two."""
        prefix, history = arguments[::-1] if self.history_first else arguments
        width = prefix.shape[-1]
        blocks: Tensor | list[Tensor]
        if isinstance(history, Tensor):
            history = history if self.layout == "[..., N, H]" else history.movedim(0, -2)
            blocks, history_dtype = history.reshape(prefix.shape[:-1].numel(), *history.shape[-2:]), history.dtype
        else:
            blocks = [block.reshape(-1, width) for block in history]
            history_dtype = functools.reduce(torch.promote_types, [block.dtype for block in history or [prefix]])
        dtype = _RESULT_DTYPES[self.result_dtype](prefix.dtype, history_dtype)
        rows = prefix.reshape(-1, width).to(torch.promote_types(prefix.dtype, dtype))
        scale, results = width**-0.5 if self.scaled else 1.0, []
        for projection, *others in queries:
            if not others:
                gain = rows.new_full((width,), scale, dtype=torch.float32)
            else:
                gain = others[0].flatten().float() * scale if self.scaled else others[0].flatten()
            mixed = hp_ops.block_attention_residuals(
                rows, blocks, projection.flatten(), gain,
                norm_eps=self.eps, normalize_values=self.normalize_values, backend=backend,
            )  # fmt: skip
            if backend != "eager":
                require_unchanged([mixed, *([blocks] if isinstance(blocks, Tensor) else blocks)], mixed, _CHANGED)
            results.append(mixed.view(prefix.shape).to(dtype))
        return results


def may_be_mixer(module: nn.Module) -> bool:
    """Whether the module takes two inputs, holds one or two vectors of one width, and has a softmax."""
    if _width(module) is None or inputs_of(module) != 2:
        return False
    names = {
        name for part in module.modules() for each in reachable_functions(part) for name in names_in(each.__code__)
    }
    return "softmax" in names or any(isinstance(part, nn.Softmax) for part in module.modules())


def _width(module: nn.Module) -> int | None:
    shapes = [shape_of(parameter) for parameter in islice(module.parameters(), 3)]
    width = shapes[0].numel() if shapes else 0
    are_vectors = all(shape.numel() == width and width in shape for shape in shapes)
    return width if len(shapes) in (1, 2) and are_vectors else None


def discover_form(module: nn.Module, norm_eps: float | None) -> Form:
    """The form that agrees with the module's own forward on random host tensors. Its weights are not read."""
    width = _width(module)
    if width is None:
        shapes = [list(shape_of(parameter)) for parameter in module.parameters()]
        kind = LeftAlone if shapes else UnknownModule
        raise kind(f"it must hold a query of H values and at most a norm weight, not {shapes}")
    if next(module.buffers(), None) is not None:
        raise LeftAlone("it holds buffers, which the operator would not read")
    return _try_forms(module, width, norm_eps)


@remembered
def _try_forms(module: nn.Module, width: int, norm_eps: float | None) -> Form:
    with on_the_host():
        trial = trial_copy(module)
        for weight in trial.parameters():  # This gives scores of about 1, at which a wrong formula shows most.
            weight.data *= 2 * width**-0.25
        found = []
        reasons: list[str] = []
        for call in starmap(_Call, product((False, True), _LAYOUTS, _TOKENS)):
            try:
                found.append((_form_for(trial, call, width, norm_eps), call))
            except TrialFailed:
                continue
            except LeftAlone as refusal:
                # A forward that is written for a list also runs on a tensor, where it is refused for a lesser reason.
                reasons.insert(0 if call.layout == "list" else len(reasons), f": {refusal}")
        if not found:
            raise LeftAlone(f"on trial inputs its forward is not block_attention_residuals{''.join(reasons[:1])}")
        form = found[0][0]
        calls = [call for other, call in found if other == form]
        with torch.no_grad():
            tried = {
                (call.layout == "list", len(call.tokens)): _block_counts(trial, form, call, width) for call in calls
            }
            for call in calls:
                if call.layout == "list":
                    _require_repeats_to_count(trial, form, call, width)
            return _with_dtypes(trial, form._replace(tried=tried), calls[0], width)


class _Call(NamedTuple):
    """One way to call a mixer."""

    history_first: bool
    layout: str
    tokens: tuple[int, ...]

    def draw(self, count: int, width: int) -> list[Tensor]:
        """A prefix and `count` blocks, with tokens from so small that epsilon decides their norm to very large."""
        sizes = torch.logspace(-5, 3, 6, dtype=torch.float32).view(*self.tokens, 1)
        return [random(*self.tokens, width, scale=sizes) for _ in range(count + 1)]

    def arguments(self, prefix: Tensor, *blocks: Tensor) -> tuple[Any, Any]:
        history = _LAYOUTS[self.layout](prefix, list(blocks))
        return (history, prefix) if self.history_first else (prefix, history)


def _run(trial: nn.Module, arguments: tuple[Any, Any]) -> Any:
    before = [(id(tensor), tensor._version) for tensor in tree_leaves(arguments)]
    result = trial.forward(*arguments)
    if before != [(id(tensor), tensor._version) for tensor in tree_leaves(arguments)]:
        raise LeftAlone("it changes its arguments")
    if not isinstance(result, Tensor):
        raise LeftAlone("it does not return one tensor")
    return result


def _reference(trial: nn.Module, form: Form, arguments: tuple[Any, Any]) -> Tensor:
    return form.mix(arguments, [list(trial.parameters())], "eager")[0]


def _form_for(trial: nn.Module, call: _Call, width: int, norm_eps: float | None) -> Form:
    """The form that gives the module's values and gradients when it is called in this way."""
    inputs, watch = call.draw(_WATCHED_BLOCKS, width), Watch(_OPERATORS, tried_sizes=_WATCHED_SIZES)
    with torch.enable_grad():
        arguments = call.arguments(*inputs)
    outcome = Outcome(lambda: _run(trial, arguments), inputs, trial, watch)
    if watch.bounds:
        raise LeftAlone("it clamps")
    epsilons = [number for number in sorted(watch.numbers) if 0 <= number < 1] if norm_eps is None else [norm_eps]
    # A list is iterated as a tensor's first axis is, and one forward often takes both.
    layout = "[N, ..., H]" if call.layout == "list" else call.layout
    forms = (Form(call.history_first, layout, *choice) for choice in product(epsilons, (False, True), (False, True)))
    return outcome.find(forms, lambda form: _reference(trial, form, arguments), "that mixture, or not its gradients")


def _block_counts(trial: nn.Module, form: Form, call: _Call, width: int) -> tuple[int, ...]:
    """The lengths of the history at which the form holds, since a forward may branch on that."""
    prefix, *blocks = call.draw(_LONGEST, width)
    return tuple(count for count in range(_LONGEST + 1) if _holds(trial, form, call.arguments(prefix, *blocks[:count])))


def _require_repeats_to_count(trial: nn.Module, form: Form, call: _Call, width: int) -> None:
    """At a block's edge the prefix is often in the list too, and a forward may test for that with `is`."""
    prefix, *blocks = call.draw(_WATCHED_BLOCKS, width)
    histories = [prefix, *blocks[1:]], [*blocks[1:], prefix], [blocks[-1], *blocks[1:]]
    if not all(_holds(trial, form, call.arguments(prefix, *each)) for each in histories):
        raise LeftAlone("it does not mix a block twice that it is given twice")


def _holds(trial: nn.Module, form: Form, arguments: tuple[Any, Any]) -> bool:
    try:
        return is_close(_run(trial, arguments), _reference(trial, form, arguments), 1e-4)
    except Exception:  # A forward may refuse a history in any way.
        return False


def _with_dtypes(trial: nn.Module, form: Form, call: _Call, width: int) -> Form:
    """The form with the first rule that gives the module's result dtype, and the mixes in which the two differ."""
    rules, found = dict(_RESULT_DTYPES), []
    for mix in each_mix(trial, 3):
        prefix, block = (torch.randn(*call.tokens, width, dtype=torch.float32).to(dtype) for dtype in mix[:2])
        arguments, watch = call.arguments(prefix, block), Watch(_OPERATORS, may_branch_on_sizes=True)
        try:
            result = watch.run(_run, trial, arguments)
        except TrialFailed:  # Such a mix runs only under autocast.
            continue
        if mix[2] == torch.promote_types(*mix[:2]) != torch.float64:
            rules = {name: rule for name, rule in rules.items() if rule(*mix[:2]) == result.dtype}
        # The epsilon of torch's norm may follow the dtype, which these inputs are too large to show.
        is_same = form.eps in (0, *watch.numbers) and is_close(result, _reference(trial, form, arguments), 5e-2)
        found.append((mix, result.dtype if is_same else None))
    if not rules:
        raise LeftAlone("its result is neither fp32, nor of the prefix's dtype, nor of its inputs' promoted dtype")
    name, rule = next(iter(rules.items()))
    return form._replace(result_dtype=name, unequal=tuple(mix for mix, dtype in found if dtype != rule(*mix[:2])))
