"""The `npu_contracts` block, which installs the stand-ins on entry and removes them on exit."""

import contextlib
import sys
from collections.abc import Collection, Iterator
from typing import Any

import torch

from hp_census._contracts import stand_ins
from hp_census._contracts.module_state import ModuleState
from hp_census._contracts.pinning import pin_operators
from hp_census._contracts.registry import LIBRARIES, NAMESPACES, TORCH_NPU, Installation, contracted
from hp_census._contracts.releases import release_of
from hp_census._contracts.stand_ins import STAND_INS, originals


def npu_contracts(cann: str | None = None) -> contextlib.AbstractContextManager[Any]:
    """Have contracts stand in for `torch_npu`, `cann_ops_transformer` and Omni. Yields the stand-in for `torch_npu`.

    `cann` is the CANN release to follow; the default is the installed one, else 9.0.0. The block holds for the whole
    process, and on leaving it everything is as before.
    """
    return standing_in(cann, LIBRARIES)


@contextlib.contextmanager
def standing_in(cann: str | None, libraries: Collection[str]) -> Iterator[Any]:
    """Like `npu_contracts`, but only for these libraries and for the kernels that come with the CANN release."""
    installation, state = Installation(release_of(cann), libraries), ModuleState()
    namespaces = [name for name, library in NAMESPACES.items() if installation.has(library) and name not in originals]
    with contextlib.ExitStack() as stack:
        stand_ins.installations.append(installation)
        stack.callback(stand_ins.installations.pop)
        stack.callback(_forget_availability)
        replacements: dict[int, object] = {}
        for namespace in namespaces:
            replacements |= _replacements(namespace, stack.enter_context(_installed(namespace)))
        stack.callback(state.restore, stand_ins_stay=not namespaces)
        if replacements:
            state.rebind(replacements)
        yield STAND_INS[TORCH_NPU]


@contextlib.contextmanager
def _installed(namespace: str) -> Iterator[Any]:
    """Put one stand-in into `sys.modules` or `torch.ops`. Yields the real module that it replaces, or None."""
    table: dict[str, Any] = sys.modules
    key = namespace.removeprefix("torch.ops.")
    if key != namespace:
        getattr(torch.ops, key)  # torch creates a namespace on first access.
        pin_operators(key, contracted(NAMESPACES[namespace]))
        table = vars(torch.ops)
    before = {key: table[key]} if key in table else {}
    originals[namespace], table[key] = table.get(key), STAND_INS[namespace]
    try:
        yield originals[namespace]
    finally:
        del originals[namespace]
        table.pop(key, None)
        table.update(before)


def _replacements(namespace: str, real: Any) -> dict[int, object]:
    """Map the id of a vendor's module, and of each kernel that others may have imported from it, to its stand-in."""
    if real is None:
        return {}
    kernels = {
        id(value): stand_ins.kernel(namespace, name)
        for name, value in vars(real).items()
        if value is not None
        and stand_ins.is_kernel(namespace, name, value)
        and not _is_imported(namespace, name, value)
    }
    return {id(real): STAND_INS[namespace], **kernels}


def _is_imported(namespace: str, name: str, value: object) -> bool:
    """Whether the vendor's module only imported this function, as with `functools.wraps`, which must stay real."""
    return not name.startswith(("npu_", "_npu_")) and not str(getattr(value, "__module__", "")).startswith(namespace)


def _forget_availability() -> None:
    """Clear Transformers' cached answer to whether there is an NPU, which the stand-in may have given."""
    probe = getattr(sys.modules.get("transformers.utils.import_utils"), "is_torch_npu_available", None)
    if probe is not None and hasattr(probe, "cache_clear"):
        probe.cache_clear()
