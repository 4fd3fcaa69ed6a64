"""An operator: its checks, its back ends, and the choice among them."""

import functools
import importlib
import importlib.util
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch

from hp_eager.checks import argument_check
from hp_ops._core import backends
from hp_ops._core.backend_text import (
    STEPS,
    VARIABLE,
    backend_for,
    backend_for_auto,
    backend_for_step,
    check_backend_name,
    check_backend_text,
)
from hp_ops._core.backends import OWN_BACKENDS, Kernel
from hp_ops._core.chips import Chip, detect_chip
from hp_ops._core.compiling import constant_when_compiled
from hp_ops._core.first_order import refuse_create_graph
from hp_ops._core.libraries import require_triton
from hp_ops._core.recording import record
from hp_ops._core.routes import call_signature
from hp_ops._core.simulation import current_simulation, is_dry_run
from hp_ops._core.tuning import tuning_of
from hp_ops._self_check.verdicts import self_check_fault

_Result = TypeVar("_Result")

OPERATORS: dict[str, "Operator[Any]"] = {}
# Lengths may change with every batch, so an operator forgets its choices when it has this many.
_REMEMBERED_CALLS = 256


@dataclass(frozen=True)
class BackendChoice:
    """The back end that a call gets, and the reason for each one that was not taken."""

    backend: str
    passed_over: dict[str, str]


class Operator(Generic[_Result]):
    """One operator: it checks a call's arguments, chooses a back end and runs it.

    `reference` is the operator in hp_eager. `fused(backend, **arguments)` runs our own back ends through the
    operator's custom ops. Arguments always go by keyword, and the first is called the main tensor.

    The built-in back ends are the files `<backend>_backend.py` in the folder that defines `fused`. Such a file imports
    no optional library at its top. It may define `load()`, `refuse_<operator>` and `avoid_<operator>`, and a vendor's
    file defines `<operator>` itself. `Kernel` and `Backend` describe these functions.
    """

    steps: tuple[str, ...] = ()  # The operators that a `CompositeOperator` calls.

    def __init__(self, reference: Callable[..., _Result], fused: Callable[..., _Result]) -> None:
        self.name = name = reference.__name__
        self.reference, self.check, self._fused = reference, argument_check(reference), fused
        self.folder = fused.__module__.rpartition(".")[0]
        self._loaders: dict[str, Callable[[], object] | None] = {}
        self._known_missing: dict[tuple[str, str], str] = {}
        self._resolved: dict[object, str] = {}
        backends.REGISTRY["eager"].kernels[name] = Kernel(reference)
        for backend in backends.BUILT_IN:
            path = f"{self.folder}.{backend.name}_backend"
            if importlib.util.find_spec(path) is not None:
                defined = vars(importlib.import_module(path))
                run = functools.partial(fused, backend.name) if backend.name in OWN_BACKENDS else defined.get(name)
                if run is not None:
                    backend.kernels[name] = Kernel(run, defined.get(f"refuse_{name}"), defined.get(f"avoid_{name}"))
                    self._loaders[backend.name] = defined.get("load")
        self.backends = ("eager", *self._loaders)  # Those that hp-ops itself has, whether or not they can run here.
        OPERATORS[name] = self

    def has_backend(self, backend: str) -> bool:
        """Whether hp-ops or an installed plug-in has a kernel for this operator."""
        return backend in _names() and backend in backends.REGISTRY and self.name in backends.REGISTRY[backend].kernels

    def has_kernels_on(self, backend: str) -> bool:
        """Whether this back end is a file of the operator's folder, and so neither the reference nor a plug-in."""
        return backend in self._loaders

    def __call__(self, backend: str, **arguments: Any) -> _Result:
        return self.run(self.resolve(backend, arguments), arguments)

    def resolve(self, backend: str, arguments: dict[str, Any]) -> str:
        """Check the arguments and return the back end to run. Both are done once for each `call_signature`."""
        signature = call_signature(backend, arguments)
        chosen = None if signature is None else self._resolved.get(signature)
        if chosen is None:
            self.check(**arguments)
            chosen = self.choose(backend, arguments).backend
            # A plug-in is asked again each time, because hp-ops cannot know what its answer depends on.
            if signature is not None and chosen in self.backends:
                if len(self._resolved) >= _REMEMBERED_CALLS:
                    self._resolved.clear()
                self._resolved[signature] = chosen
        return chosen

    def record(self, backend: str) -> None:
        """Tell the current simulation and `record_backends` that this back end ran."""
        record(self.name, backend)

    def run(self, backend: str, arguments: dict[str, Any]) -> _Result:
        """Run a back end that `choose` gave for these checked arguments."""
        record(self.name, backend)
        if backend in OWN_BACKENDS:
            return self._fused(backend, **arguments)
        if backend != "eager" and _main_tensor(arguments).numel() == 0:  # Vendors' kernels reject empty inputs.
            return self._fused("torch", **arguments)
        result: _Result = backends.REGISTRY[backend].kernels[self.name].run(**arguments)
        if backend == "ascendc" and not torch.compiler.is_compiling():  # torch.compile refuses by itself.
            refuse_create_graph(result)
        return result

    def choose(self, backend: str, arguments: dict[str, Any], *, may_run: bool = True) -> BackendChoice:
        """Resolve "auto" for these checked arguments, or raise if a named back end cannot take them.

        With `may_run`, a back end that has no verdict for this kind of call gets its self-check now.
        """
        check_backend_name(backend)
        device = _main_tensor(arguments).device
        if backend == "auto":
            backend = backend_for_auto(self.name)
        if backend != "auto":
            if _missing(self.name, backend, device, False) is not None:
                self.load(backend, device)  # This raises the ImportError again, with its cause.
            reason = self._objection(backend, arguments, False)
            if reason is not None:
                raise backends.Refused(f"backend {backend!r} cannot run {self.name} here: {reason}")
            return BackendChoice(backend, {})
        passed_over: dict[str, str] = {}
        for candidate in order_for_auto(self.name, device):
            reason = self.reason_to_pass_over(candidate, arguments, may_run)
            if reason is None:
                return BackendChoice(candidate, passed_over)
            passed_over[candidate] = reason
        raise ValueError(f"no backend can run {self.name} here: {passed_over}")

    def reason_to_pass_over(self, backend: str, arguments: dict[str, Any], may_run: bool) -> str | None:
        """Why `auto` would not give these checked arguments to this back end, or None."""
        device = _main_tensor(arguments).device
        reason = _missing(self.name, backend, device, True) or self._objection(backend, arguments, True)
        if reason is None and backend != "torch":
            return self_check_fault(self.folder, self.name, backend, arguments, device, may_run)
        return reason

    def load(self, backend: str, device: torch.device) -> None:
        """Import the libraries that this operator needs on a back end, or raise ImportError."""
        found = backends.find(backend)
        if self.name in found.kernels:
            if backend == "triton" and not is_dry_run():
                require_triton(device.type)
            load = self._loaders.get(backend) or found.load
            if load is not None:
                load()

    def missing(self, backend: str, device: torch.device, automatic: bool) -> str | None:
        """Why `load` fails, or None. `auto` remembers a failure, because a failing import is slow."""
        remember = automatic and current_simulation() is None
        if remember and (backend, device.type) in self._known_missing:
            return self._known_missing[backend, device.type]
        try:
            self.load(backend, device)
        except Exception as error:
            if not automatic and not isinstance(error, ImportError):
                raise
            if remember:
                self._known_missing[backend, device.type] = str(error)
            return str(error)
        return None

    def _objection(self, backend: str, arguments: dict[str, Any], automatic: bool) -> str | None:
        """Why a loaded back end should not take this call, or None."""
        if backend == "eager":
            return None
        kernel, main = backends.REGISTRY[backend].kernels.get(self.name), _main_tensor(arguments)
        if kernel is None:
            return f"{self.name} has no {backend} kernel"
        reason = backends.forward_mode_refusal(arguments.values())
        if reason is None and backend == "triton":
            reason = _triton_device_refusal(main.device.type)
        if reason is None and backend != "torch":
            reason = backends.float64_refusal(arguments.values())
        if reason is None and kernel.refuse is not None and main.numel() > 0:
            reason = kernel.refuse(Chip(*_chip_facts(main.device)), **arguments)
        if reason is None and kernel.avoid is not None and automatic:
            reason = kernel.avoid(**arguments)
        return reason


class CompositeOperator(Operator[_Result]):
    """An operator made of others, its `steps`, each of which chooses its own back end.

    `fused(backends, **arguments)` gets the back end to ask of each step. The operator's own choice is that of its
    first step, whose arguments `first_step(**arguments)` imitates.
    """

    def __init__(
        self, reference: Callable[..., _Result], fused: Callable[..., _Result], steps: tuple[str, ...],
        first_step: Callable[..., dict[str, Any]],
    ) -> None:  # fmt: skip
        super().__init__(reference, fused)
        self.steps, self._first_step = steps, first_step
        STEPS[self.name] = steps

    def __call__(self, backend: str, **arguments: Any) -> _Result:
        self.check(**arguments)
        asked = self._ask_of_steps(backend)
        if any(chosen != "eager" for chosen in asked.values()):
            return self._fused(asked, **arguments)
        for step in self.steps:
            OPERATORS[step].record("eager")
        return self.reference(**arguments)

    def choose(self, backend: str, arguments: dict[str, Any], *, may_run: bool = True) -> BackendChoice:
        first = self.steps[0]
        asked = self._ask_of_steps(backend)[first]
        return OPERATORS[first].choose(asked, self._first_step(**arguments), may_run=may_run)

    def _ask_of_steps(self, backend: str) -> dict[str, str]:
        fault = _composite_fault(self.name, backend)
        if fault is not None:
            raise ValueError(fault)
        return {step: _step_backend(step, self.name, backend) for step in self.steps}


@constant_when_compiled
def _composite_fault(composite: str, text: str) -> str | None:
    try:
        check_backend_text(text)
    except ValueError as error:
        return str(error)
    if "=" not in text and backend_for(composite, text) != text:
        return f"backend {text!r} cannot run {composite} here: none of its steps has a kernel"
    return None


@constant_when_compiled
def _step_backend(step: str, composite: str, text: str) -> str:
    backend = backend_for_step(step, composite, text)
    return backend_for_auto(step, composite) if backend == "auto" else backend


def _main_tensor(arguments: dict[str, Any]) -> torch.Tensor:
    tensor: torch.Tensor = next(iter(arguments.values()))
    return tensor


# torch.compile cannot trace imports or device queries, so the choice of a back end reaches them through these.
_names = constant_when_compiled(backends.names)
_triton_device_refusal = constant_when_compiled(backends.triton_device_refusal)


@constant_when_compiled
def order_for_auto(operator: str, device: torch.device) -> tuple[str, ...]:
    """The back ends that `auto` tries. The one that `hp-ops tune` found fastest comes first, if it is still there."""
    order, fastest = backends.auto_order(_chip_facts(device)[1]), tuning_of(device).backends.get(operator)
    if fastest is None or fastest not in tuple(backends.REGISTRY):
        return order
    return tuple(dict.fromkeys((fastest, *order)))


@constant_when_compiled
def _missing(operator: str, backend: str, device: torch.device, automatic: bool) -> str | None:
    return OPERATORS[operator].missing(backend, device, automatic)


@constant_when_compiled
def _chip_facts(device: torch.device) -> tuple[str, str, str, int, int, int]:
    """The fields of the device's `Chip`, as a tuple, which torch.compile can hold as a constant."""
    simulation = current_simulation()
    chip = detect_chip(device) if simulation is None else simulation.chip
    return chip.name, chip.device_type, chip.generation, chip.vector_cores, chip.cube_cores, chip.buffer_bytes


def explain_backend(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> BackendChoice:
    """Say which back end `function(*args, **kwargs)` would run, and why no other. Nothing is computed.

    `function` is one of hp_ops' operators. A call that would be refused raises the same error here. A back end
    that has not had its self-check for this kind of call is taken to pass it.
    """
    operator = OPERATORS.get(getattr(function, "__name__", ""))
    if operator is None or "backend" not in inspect.signature(function).parameters:
        raise TypeError(f"function must be one of hp_ops' operators, not {function!r}")
    call = inspect.signature(function).bind(*args, **kwargs)
    call.apply_defaults()
    requested = call.arguments.pop("backend")
    operator.check(**call.arguments)
    choice = operator.choose(requested, call.arguments, may_run=False)
    device = _main_tensor(call.arguments).device
    device_type = _chip_facts(device)[1]
    reasons = dict(choice.passed_over)
    for backend in backends.names():
        if backend == choice.backend or backend in reasons:
            continue
        if requested != "auto":
            reasons[backend] = f"{requested} was named"
        elif backend_for_auto(operator.name) != "auto":
            reasons[backend] = f"{VARIABLE} names {choice.backend}"
        elif backend not in backends.REGISTRY:
            reasons[backend] = str(operator.missing(backend, torch.device("cpu"), False))
        elif (
            backend in backends.auto_order(device_type)
            and tuning_of(device).backends.get(operator.name) == choice.backend
        ):
            reasons[backend] = f"hp-ops tune found {choice.backend} faster"
        elif backend in backends.auto_order(device_type):
            reasons[backend] = f"auto prefers {choice.backend} on {device_type}"
        else:
            reasons[backend] = f"auto never takes it on {device_type}"
    return BackendChoice(choice.backend, reasons)
