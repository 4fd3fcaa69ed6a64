"""Putting the stand-ins in place, and taking them away again."""

import contextlib
import sys
from collections.abc import Collection, Iterator
from typing import Any

import torch

from hp_census._contracts import stand_ins
from hp_census._contracts.module_state import ModuleState
from hp_census._contracts.pinning import pin_operators
from hp_census._contracts.registry import LIBRARIES, PLACES, TORCH_NPU, contracted
from hp_census._contracts.releases import release_of
from hp_census._contracts.stand_ins import STAND_INS, displaced


def npu_contracts(cann: str | None = None) -> contextlib.AbstractContextManager[Any]:
    """Have contracts stand in for `torch_npu`, `cann_ops_transformer` and Omni. Yields the stand-in for `torch_npu`.

    `cann` is the CANN release to follow; the default is the installed one, else 9.0.0. The block holds for the whole
    process, and on leaving it everything is as before.
    """
    return standing_in(cann, LIBRARIES)


@contextlib.contextmanager
def standing_in(cann: str | None, libraries: Collection[str]) -> Iterator[Any]:
    """`npu_contracts` for some of the libraries, so that the others are found only if they are installed."""
    release, state = release_of(cann), ModuleState()
    places = [place for place, library in PLACES.items() if library in libraries and place not in displaced]
    with contextlib.ExitStack() as stack:
        stand_ins.releases.append(release)
        stack.callback(stand_ins.releases.pop)
        stack.callback(_forget_availability)
        replacements: dict[int, object] = {}
        for place in places:
            replacements |= _replacements(place, stack.enter_context(_displacing(place)))
        stack.callback(state.restore, stand_ins_stay=not places)
        if replacements:
            state.rebind(replacements)
        yield STAND_INS[TORCH_NPU]


@contextlib.contextmanager
def _displacing(place: str) -> Iterator[Any]:
    table: dict[str, Any] = sys.modules
    key = place.removeprefix("torch.ops.")
    if key != place:
        getattr(torch.ops, key)  # torch makes a namespace when it is first asked for
        pin_operators(key, contracted(PLACES[place]))
        table = vars(torch.ops)
    before = {key: table[key]} if key in table else {}
    displaced[place], table[key] = table.get(key), STAND_INS[place]
    try:
        yield displaced[place]
    finally:
        del displaced[place]
        table.pop(key, None)
        table.update(before)


def _replacements(place: str, real: Any) -> dict[int, object]:
    """By id, the stand-in for a vendor's module and for each kernel that may have been imported from it."""
    if real is None:
        return {}
    kernels = {
        id(value): stand_ins.kernel(place, name)
        for name, value in vars(real).items()
        if value is not None and stand_ins.is_kernel(place, name, value) and not _is_borrowed(place, name, value)
    }
    return {id(real): STAND_INS[place], **kernels}


def _is_borrowed(place: str, name: str, value: object) -> bool:
    """A helper that the vendor's module imported, such as `functools.wraps`, is other modules' too."""
    return not name.startswith(("npu_", "_npu_")) and not str(getattr(value, "__module__", "")).startswith(place)


def _forget_availability() -> None:
    """Transformers remembers whether there is an NPU, and inside the block it may have asked the stand-in."""
    probe = getattr(sys.modules.get("transformers.utils.import_utils"), "is_torch_npu_available", None)
    if probe is not None and hasattr(probe, "cache_clear"):
        probe.cache_clear()
