"""Helpers that apply rotary position embeddings to queries and keys. Families share their names, not their formulas."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import hp_eager
from hp_modules._core.autocast import is_autocasting
from hp_modules._core.dependencies import beneath_kernel
from hp_modules._core.errors import LeftAlone
from hp_modules._core.function_copy import used_globals
from hp_modules._recognition.dtypes import Mix, mixes, result_dtypes
from hp_modules._recognition.memo import remembered
from hp_modules._recognition.probe import Outcome, TrialFailed, Watch, on_the_host, random

_WIDTH = 24


class RopeForm(NamedTuple):
    parameters: tuple[str, ...]  # the helper's, of which the first `tensors` are rotated
    tensors: int
    axis: int  # of the heads, unless the call gives `unsqueeze_dim`
    mode: str = "half"  # `rotary_mul`'s
    tables: str = "whole"  # or "first half", of which each value serves a pair; "pairs", one value a pair; "complex"
    unzips: bool = False  # even features move before odd ones, which makes neighbours into halves
    mixes: tuple[Mix, ...] = ()  # the dtypes of heads and tables for which it returns the heads' dtype, as ours does
    widening: tuple[Mix, ...] = ()  # those for which it returns the tables' dtype

    def serves(self, x: Tensor, table: Tensor) -> bool:
        """Whether ours can stand for the helper. Under autocast, attention would narrow a wider result again."""
        mix = x.dtype, torch.float32 if table.dtype == torch.complex64 else table.dtype
        return mix in self.mixes or (mix in self.widening and is_autocasting(x))

    def prepare(self, call: dict[str, Any]) -> tuple[list[Tensor], Tensor, Tensor]:
        """From the helper's arguments by name, the tensors to rotate and the tables as `rotary_mul` takes them."""
        heads = [call[name] for name in self.parameters[: self.tensors]]
        if self.tables == "complex":
            tables = list(torch.view_as_real(call[self.parameters[self.tensors]].to(heads[0].device)).unbind(-1))
        else:
            tables = [call["cos"], call["sin"]]
        if "mrope_section" in call:  # The tables are [3, B, S, R], and each section of R takes one of the three.
            parts = [table.split(list(call["mrope_section"]) * 2, -1) for table in tables]
            tables = [torch.cat([part[index % 3] for index, part in enumerate(table)], -1) for table in parts]
        if self.tables == "first half":
            tables = [table[..., : table.shape[-1] // 2] for table in tables]
        if self.tables != "whole":
            tables = [torch.stack((table, table), -2 if self.mode == "half" else -1).flatten(-2) for table in tables]
        if self.unzips:
            heads = [x.unflatten(-1, (-1, 2)).mT.flatten(-2) for x in heads]
        cos, sin = (table.unsqueeze(call.get("unsqueeze_dim", self.axis)) for table in tables)
        return heads, cos, sin


def _signature(helper: Any) -> inspect.Signature:
    return inspect.signature(helper.forward if isinstance(helper, nn.Module) else helper)


def rope_helpers(module: nn.Module) -> dict[str, Callable[..., Any]]:
    """The globals of the module's forward that take `cos` and `sin`, or two tensors and a table of frequencies."""
    helpers: dict[str, Callable[..., Any]] = {}
    for name, value in used_globals(type(module).forward).items():
        if inspect.isfunction(value) or isinstance(value, nn.Module):
            names = list(_signature(value).parameters)
            if {"cos", "sin"} <= set(names) or (len(names) == 3 and names[2].startswith("freqs")):
                helpers[name] = value
    return helpers


@remembered
def recognise_rope(helper: Callable[..., Any]) -> RopeForm:
    parameters = _signature(helper).parameters
    names, is_complex = tuple(parameters), "cos" not in parameters
    count = 2 if is_complex else names.index("cos")
    if count not in (1, 2):
        raise LeftAlone("it rotates more than a query and a key")
    axis = parameters["unsqueeze_dim"].default if "unsqueeze_dim" in parameters else None
    forms = [
        RopeForm(names, count, each, mode, tables, unzips)
        for each in ((1, 2) if axis is None else (axis,))
        for tables in (["complex"] if is_complex else ["whole", "first half", "pairs"])
        for mode, unzips in (("half", False), ("interleave", False), ("half", True))
    ]
    helper, tried = beneath_kernel(helper), None
    with on_the_host():
        for call, leaves in _trial_calls(names, count, is_complex):
            watch = Watch()
            try:
                outcome = Outcome(lambda: helper(**call), leaves, nn.Module(), watch)  # noqa: B023
            except TrialFailed:  # The helper does not take tables of this width, so no model gives it any.
                continue
            matching = [form for form in forms if outcome.matches(lambda: _reference(form, call))]  # noqa: B023
            tried, forms = call, [] if watch.bounds else matching
        if tried is None or not forms:
            raise LeftAlone("it is not a rotary embedding that we know")
        found = {mix: _result_dtype(helper, forms[0], tried, mix) for mix in mixes(2)}
    same = tuple(mix for mix, dtype in found.items() if dtype == mix[0])
    return forms[0]._replace(mixes=same, widening=tuple(mix for mix in found if found[mix] == mix[1] != mix[0]))


def _result_dtype(helper: Callable[..., Any], form: RopeForm, call: dict[str, Any], mix: Mix) -> torch.dtype | None:
    """What the helper returns for heads and tables of these dtypes, or None if it is not the form then."""
    dtypes = dict.fromkeys(form.parameters[: form.tensors], mix[0]) | {"cos": mix[1], "sin": mix[1]}
    cast = {name: value.detach().to(dtypes[name]) if name in dtypes else value for name, value in call.items()}
    watch, inputs = Watch(), [value for value in cast.values() if isinstance(value, Tensor)]
    try:
        found = result_dtypes(watch, lambda *_: helper(**cast), lambda *_: _reference(form, call), inputs, mix)
    except LeftAlone:
        return None
    return found[0] if found and len({*found}) == 1 and not watch.bounds else None


def _trial_calls(names: Sequence[str], count: int, is_complex: bool) -> Iterator[tuple[dict[str, Any], list[Tensor]]]:
    """There are as many heads as tokens, so that the tables fit either axis. No two values of a table are related."""
    for width, axis in product((_WIDTH, _WIDTH // 2, _WIDTH // 4), (1, 2) if "unsqueeze_dim" in names else [None]):
        heads = [random(2, 3, 3, _WIDTH) for _ in range(count)]
        call: dict[str, Any] = dict(zip(names, heads, strict=False))
        cos, sin = (torch.randn(*[3] * ("mrope_section" in names), 2, 3, width, dtype=torch.float32) for _ in range(2))
        call |= {names[2]: torch.complex(cos, sin)} if is_complex else {"cos": cos, "sin": sin}
        if "mrope_section" in names:
            call["mrope_section"] = [1, 1, width // 2 - 2]
        yield call if axis is None else call | {"unsqueeze_dim": axis}, heads


def _reference(form: RopeForm, call: dict[str, Any]) -> list[Tensor]:
    heads, cos, sin = form.prepare(call)
    return [hp_eager.rotary_mul(x, cos, sin, form.mode) for x in heads]
