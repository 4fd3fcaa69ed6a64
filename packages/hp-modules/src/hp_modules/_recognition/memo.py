"""Recognising only pure code, and each kind of it once, though a model holds a hundred modules of that kind."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, TypeVar

from torch import nn

from hp_modules._core.dependencies import beneath_kernel, note_reads
from hp_modules._core.errors import LeftAlone
from hp_modules._core.function_copy import names_in
from hp_modules._core.reads import Same, is_constant
from hp_modules._recognition.purity import Purity
from hp_modules._recognition.structure import children_of, weight_shapes

_Result = TypeVar("_Result")
_Recogniser = Callable[..., _Result]
_MAX_REMEMBERED = 512


def reachable_functions(root: object) -> list[FunctionType]:
    """The methods of a module, or a function, and every function outside torch that those can call by name."""
    found: dict[FunctionType, None] = {}
    pending = list(_functions_of(root))
    while pending:
        function = pending.pop()
        scope = function.__globals__
        if function in found or str(scope.get("__name__")).startswith(("torch.", "transformers.utils")):
            pending += [] if function in found else _functions_of(getattr(function, "__wrapped__", None))
            continue
        found[function] = None
        held = [cell.cell_contents for cell in function.__closure__ or ()]
        for value in (*held, *(scope.get(name) for name in sorted(names_in(function.__code__)))):
            pending += _functions_of(value)
    return list(found)


def _functions_of(value: object) -> Iterator[FunctionType]:
    if isinstance(value, nn.Module):
        for kind in type(value).__mro__[:-2]:
            yield from (item for name, item in vars(kind).items() if inspect.isfunction(item) and name != "__init__")
    elif isinstance(value, FunctionType):
        yield value


def _is_module(subject: object) -> bool:
    return isinstance(beneath_kernel(subject), nn.Module)


def _analyse_subjects(purity: Purity, *subjects: Any) -> None:
    functions = [subject for subject in subjects if callable(subject) and not _is_module(subject)]
    for function in functions:
        purity.function(function)
    if not functions:
        purity.method("forward")


def remembered(recognise: _Recogniser[_Result]) -> _Recogniser[_Result]:
    """`remembered_after` for a recogniser of a module's forward, or of a function that may take a module first."""
    return remembered_after(_analyse_subjects)(recognise)


def remembered_in_fp32(recognise: _Recogniser[_Result]) -> _Recogniser[_Result]:
    """`remembered`, for an operator that computes in fp32 even under autocast. The code may then turn autocast off."""

    def analyse(purity: Purity, *subjects: Any) -> None:
        purity.computes_in_fp32 = True
        _analyse_subjects(purity, *subjects)

    return remembered_after(analyse)(recognise)


def remembered_after(analyse: Callable[..., None]) -> Callable[[_Recogniser[_Result]], _Recogniser[_Result]]:
    """Run a recogniser only once `analyse(purity, *subjects)` has shown the code to be pure, and guard what it reads.

    Pure code that reads equal values computes the same. So the result, or the refusal, is cached by those reads and
    by the classes and the shapes of the weights.
    """

    def decorate(recognise: _Recogniser[_Result]) -> _Recogniser[_Result]:
        results: dict[object, tuple[Any, str | None]] = {}

        @functools.wraps(recognise)
        def cached(*subjects: Any) -> _Result:
            module = next(filter(_is_module, subjects), None)
            purity = Purity(module)
            try:
                analyse(purity, *subjects)
            finally:
                note_reads(module, purity.reads)
            key = tuple(purity.reads), *(_key(subject, purity) for subject in subjects)
            if key not in results:
                if len(results) >= _MAX_REMEMBERED:
                    results.clear()
                try:
                    results[key] = recognise(*subjects), None
                except LeftAlone as refusal:
                    results[key] = None, str(refusal)
            result, reason = results[key]
            if reason is not None:
                raise LeftAlone(reason)
            # With dynamic shapes torch.compile fails if two checkpointed layers read a float from one object.
            return copy.deepcopy(result)  # type: ignore[no-any-return]

        return cached

    return decorate


def _key(subject: Any, purity: Purity) -> object:
    if _is_module(subject):
        called = purity.called if subject is purity.module.value else {}
        children = [(name, called.get(name) or _key(child, purity)) for name, child in children_of(subject).items()]
        return type(subject), tuple(weight_shapes(subject).items()), tuple(children)
    return subject if is_constant(subject) or isinstance(subject, tuple) else Same(subject)
