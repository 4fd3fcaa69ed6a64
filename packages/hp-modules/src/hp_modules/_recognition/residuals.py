"""How a module's attention residual maps onto the operator, and finding that out by running an unknown module."""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

import hp_ops
from hp_modules._core.errors import LeftAlone, UnknownModule
from hp_modules._recognition.dtypes import Mix, each_mix
from hp_modules._recognition.memo import remembered
from hp_modules._recognition.probe import is_close, on_the_host, set_training, trial_copy
from hp_modules._recognition.structure import shape_of

_LAYOUTS: dict[str, Callable[[list[Tensor]], Any]] = {
    "[..., N, H]": lambda blocks: torch.stack(blocks, -2),
    "[N, ..., H]": torch.stack,
    "list": list,
}
_RESULT_DTYPES: dict[str, Callable[[torch.dtype, torch.dtype], torch.dtype]] = {
    "promoted": torch.promote_types,
    "prefix": lambda prefix, history: prefix,
    "float32": lambda prefix, history: torch.float32,
}
# A forward raises one of these when it is given arguments that it was not written for.
_WRONG_ARGUMENT_ERRORS = (RuntimeError, TypeError, ValueError, IndexError, AttributeError, AssertionError)


class Form(NamedTuple):
    history_first: bool  # the order of the forward's two arguments
    layout: str  # how the history is stacked
    eps: float
    normalize_values: bool
    scaled: bool  # scores are divided by the root of H
    result_dtype: str = "promoted"
    unequal: tuple[Mix, ...] = ()  # the dtypes of the prefix, the history and the weights in which a trial differed

    def mix(self, arguments: Sequence[Any], queries: Sequence[Sequence[Tensor]], backend: str) -> list[Tensor]:
        """One result for each query, which is one weight of H values or the product of two."""
        prefix, history = arguments[::-1] if self.history_first else arguments
        *leading, width = prefix.shape
        if not isinstance(history, Tensor):
            history = torch.stack(list(history), -2) if history else prefix.new_empty(*leading, 0, width)
        elif self.layout != "[..., N, H]":
            history = history.movedim(0, -2)
        dtype = _RESULT_DTYPES[self.result_dtype](prefix.dtype, history.dtype)
        rows = prefix.reshape(-1, width).to(torch.promote_types(prefix.dtype, dtype))
        blocks = history.reshape(len(rows), *history.shape[-2:])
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
            results.append(mixed.view(prefix.shape).to(dtype))
        return results


def discover_form(module: nn.Module, norm_eps: float | None) -> Form:
    """The form that agrees with the module's own forward on random host tensors. Its weights are not read."""
    shapes = [shape_of(parameter) for parameter in module.parameters()]
    width = shapes[0].numel() if shapes else 0
    if len(shapes) not in (1, 2) or any(shape.numel() != width or width not in shape for shape in shapes):
        kind = UnknownModule if not shapes else LeftAlone
        raise kind(f"it must hold a query of H values and at most a norm weight, not {[list(s) for s in shapes]}")
    if next(module.buffers(), None) is not None:
        raise LeftAlone("it holds buffers, which the operator would not read")
    epsilons = [norm_eps] if norm_eps is not None else _epsilons(module)
    if not epsilons:
        raise LeftAlone("no attribute gives its norm's epsilon: pass the option norm_eps")
    return _try_forms(module, width, tuple(epsilons))


@remembered
def _try_forms(module: nn.Module, width: int, epsilons: tuple[float, ...]) -> Form:
    with on_the_host(), torch.no_grad():
        trial = trial_copy(module)
        for weight in trial.parameters():  # This gives scores of about 1, at which a wrong formula shows most.
            weight *= 2 * width**-0.25
        for form in _agreeing_forms(trial, width, epsilons):
            return _with_dtypes(trial, form, width)
    raise LeftAlone("on trial inputs its forward(prefix, history) is not block_attention_residuals")


def _epsilons(module: nn.Module) -> list[float]:
    attributes = [item for part in module.modules() for item in vars(part).items()]
    return sorted({value for name, value in attributes if "eps" in name and isinstance(value, float)})


def _arguments(form: Form, prefix: Tensor, blocks: list[Tensor]) -> tuple[Any, Any]:
    history = _LAYOUTS[form.layout](blocks)
    return (history, prefix) if form.history_first else (prefix, history)


def _stock_result(trial: nn.Module, arguments: tuple[Any, Any]) -> Tensor | None:
    before = [(id(tensor), tensor._version) for tensor in tree_leaves((arguments, [*trial.parameters()]))]
    try:
        result = trial.forward(*arguments)
    except _WRONG_ARGUMENT_ERRORS:
        return None
    if before != [(id(tensor), tensor._version) for tensor in tree_leaves((arguments, [*trial.parameters()]))]:
        raise LeftAlone("its forward changes its arguments or its weights")
    return result if isinstance(result, Tensor) else None


def _agreeing_forms(trial: nn.Module, width: int, epsilons: Sequence[float]) -> Iterator[Form]:
    """Every form that gives the module's results, on tokens shaped either `[T, H]` or `[B, S, H]`."""
    for leading, *choices in product([(6,), (2, 3)], (False, True), _LAYOUTS, epsilons, (False, True), (False, True)):
        form = Form(*choices)
        if all(_agrees(trial, form, leading, width, training) for training in (False, True)):
            yield form


def _agrees(trial: nn.Module, form: Form, leading: Any, width: int, training: bool) -> bool:
    set_training(trial, training)
    # Tokens range from so small that epsilon decides their norm to so large that a clamp would show.
    sizes = torch.logspace(-5, 3, 6, dtype=torch.float32).view(*leading, 1)
    prefix, *blocks = (torch.randn(*leading, width, dtype=torch.float32) * sizes for _ in range(5 if training else 2))
    arguments = _arguments(form, prefix, blocks)
    theirs = _stock_result(trial, arguments)
    if theirs is None or theirs.shape != prefix.shape:
        return False
    ours = form.mix(arguments, [list(trial.parameters())], "eager")[0]
    return bool(((theirs - ours).norm(dim=-1) <= 1e-4 * ours.norm(dim=-1)).all())


def _with_dtypes(trial: nn.Module, form: Form, width: int) -> Form:
    """The form with the first rule that gives the module's result dtype, and the mixes in which the two differ."""
    rules, found = dict(_RESULT_DTYPES), []
    for mix in each_mix(trial, 3):
        for leading in [(6,), (2, 3)]:
            prefix, block = (torch.randn(*leading, width, dtype=torch.float32).to(dtype) for dtype in mix[:2])
            arguments = _arguments(form, prefix, [block])
            result = _stock_result(trial, arguments)
            if result is None:
                continue
            if mix[2] == torch.promote_types(*mix[:2]) != torch.float64:
                rules = {name: rule for name, rule in rules.items() if rule(*mix[:2]) == result.dtype}
            ours = form.mix(arguments, [list(trial.parameters())], "eager")[0]
            found.append((mix, result.dtype if is_close(result, ours, 5e-2) else None))
    if not rules:
        raise LeftAlone("its result is neither fp32, nor of the prefix's dtype, nor of its inputs' promoted dtype")
    name, rule = next(iter(rules.items()))
    return form._replace(result_dtype=name, unequal=tuple(mix for mix, dtype in found if dtype != rule(*mix[:2])))
