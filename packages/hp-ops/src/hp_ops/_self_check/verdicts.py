"""Whether `auto` may give a call to a back end. Each kind of call is judged once."""

import warnings
from typing import Any

import torch

from hp_ops._core.backends import REGISTRY
from hp_ops._core.chips import Chip, detect_chip
from hp_ops._core.compiling import constant_when_compiled
from hp_ops._core.simulation import current_simulation
from hp_ops._core.text import one_line
from hp_ops._core.tuning import tuned_chip
from hp_ops._self_check.cache import Entry
from hp_ops._self_check.call import Description, describe, show_to_compiler, traced_description
from hp_ops._self_check.fingerprint import fingerprint
from hp_ops._self_check.kind import Kind, kind_of
from hp_ops._self_check.operand import Operand

_MAX_CAUSE = 600  # characters; a compiler's error can run to pages
_faults: dict[object, str | None] = {}
_warned: set[object] = set()


def self_check_fault(
    folder: str, operator: str, backend: str, arguments: dict[str, Any], device: torch.device, may_run: bool
) -> str | None:
    """Why this back end is not trusted with the call, or None. Without `may_run`, only earlier verdicts count."""
    if not _kernels_run(device):
        return None
    if torch.compiler.is_dynamo_compiling():
        show_to_compiler(arguments)
        return _traced_fault(folder, operator, backend, device, may_run)
    return _fault(folder, operator, backend, describe(arguments), device, may_run)


@constant_when_compiled
def _kernels_run(device: torch.device) -> bool:
    simulation = current_simulation()
    if simulation is not None and (simulation.dry_run or simulation.on_launch is not None):
        return False
    return device.type != "meta"


@constant_when_compiled
def _traced_fault(folder: str, operator: str, backend: str, device: torch.device, may_run: bool) -> str | None:
    return _fault(folder, operator, backend, traced_description(), device, may_run)


def _deterministic_mode() -> str:
    if not torch.are_deterministic_algorithms_enabled():
        return "off"
    return "warn only" if torch.is_deterministic_algorithms_warn_only_enabled() else "on"


def _fault(
    folder: str, operator: str, backend: str, call: Description, device: torch.device, may_run: bool
) -> str | None:
    main = call[0][1]
    if isinstance(main, Operand) and 0 in main.shape:  # No kernel runs on an empty main tensor.
        return None
    autocast = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
    kind, simulation = kind_of(folder, operator, call, autocast, _deterministic_mode()), current_simulation()
    # A simulation may come with stand-ins for vendors' libraries, so what it finds is forgotten with it.
    faults = _faults if simulation is None else simulation.faults
    kernel, chip = REGISTRY[backend].kernels[operator], detect_chip(device) if simulation is None else simulation.chip
    if backend == "triton":  # Another tiling compiles to another kernel, which needs a verdict of its own.
        chip = tuned_chip(folder, device) or chip
    if (kernel, kind, device, chip) not in faults:
        is_known, fault = _look_up_or_try(kind, backend, device, chip, may_run)
        if not is_known:
            return None
        faults[kernel, kind, device, chip] = fault
    fault = faults[kernel, kind, device, chip]
    if fault is not None and may_run and (operator, kernel) not in _warned:
        _warned.add((operator, kernel))
        warnings.warn(f"auto passes over {backend} for {operator}: {fault}", RuntimeWarning, stacklevel=1)
    return fault


def _look_up_or_try(
    kind: Kind, backend: str, device: torch.device, chip: Chip, may_run: bool
) -> tuple[bool, str | None]:
    """Whether there is a verdict, and its fault."""
    machine = fingerprint(REGISTRY[backend], kind.operator, chip, device)
    entry = None if machine is None else Entry(kind.text, machine)
    verdict = None if entry is None else entry.verdict()
    if verdict is None:
        if not may_run:
            return False, None
        from hp_ops._self_check.trial import run_trial  # It imports every operator's cases.

        def trial() -> Any:
            return run_trial(kind, backend, device)

        verdict = trial() if entry is None else entry.settle(trial)
    if verdict.fault is None:
        return True, None
    cause = one_line(verdict.fault)
    if len(cause) > _MAX_CAUSE:
        cause = f"{cause[: _MAX_CAUSE // 2]} ... {cause[-_MAX_CAUSE // 2 :]}"
    retry = f" To check again, delete {entry.path}" if entry is not None and verdict.lasts else ""
    return True, f"it failed its check against the reference on this machine: {cause}.{retry}"
