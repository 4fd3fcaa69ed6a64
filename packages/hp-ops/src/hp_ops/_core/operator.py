"""An operator: its checks, its back ends, and the choice among them."""

import contextlib
import importlib
import importlib.util
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch

from hp_ops._core import backends
from hp_ops._core.chips import Chip, detect_chip
from hp_ops._core.simulation import current_simulation

_Result = TypeVar("_Result")
_Function = TypeVar("_Function", bound=Callable[..., Any])

OPERATORS: dict[str, "Operator[Any]"] = {}


@dataclass(frozen=True)
class BackendChoice:
    """The back end that a call gets, and the reason for each one that was not taken."""

    backend: str
    passed_over: dict[str, str]


class Operator(Generic[_Result]):
    """Joins a reference, its argument check and the back ends in the folder that defines `fused`.

    All of them take the operator's arguments by keyword, the main tensor first. `fused(backend, ...)` serves our own
    back ends. Each back end is a file `<backend>_backend.py` that imports no optional library at its top, and may
    define `load()`, which raises ImportError, and `refuse_<operator>(chip, ...)`, which returns a reason or None.
    `avoid_<operator>(...)` does the same for `auto` alone, where a call would work but another back end is cheaper.
    A vendor's back end also defines `<operator>(...)`, which it differentiates itself.
    """

    def __init__(
        self, reference: Callable[..., _Result], check: Callable[..., None], fused: Callable[..., _Result]
    ) -> None:
        self.name = reference.__name__
        self.reference, self.check, self._fused = reference, check, fused
        self._modules: dict[str, Any] = {}
        for backend in backends.BACKENDS:
            path = f"{fused.__module__.rpartition('.')[0]}.{backend}_backend"
            if importlib.util.find_spec(path) is not None:
                module = importlib.import_module(path)
                if backend in backends.OWN_BACKENDS or hasattr(module, self.name):
                    self._modules[backend] = module
        self._known_missing: dict[tuple[str, str], str] = {}
        OPERATORS[self.name] = self

    @property
    def backends(self) -> tuple[str, ...]:
        """Those that hp-ops itself has for this operator, installed or not."""
        return ("eager", *self._modules)

    def has_backend(self, backend: str) -> bool:
        """Counting one that another installed package adds."""
        if backend == "omni":
            with contextlib.suppress(ImportError):
                return hasattr(backends.load_plugin(backend), self.name)
        return backend in self.backends

    def __call__(self, backend: str, **arguments: Any) -> _Result:
        self.check(**arguments)
        return self.run(self.choose(backend, arguments).backend, arguments)

    def record(self, backend: str) -> None:
        simulation = current_simulation()
        if simulation is not None:
            simulation.choices.setdefault(self.name, set()).add(backend)

    def run(self, backend: str, arguments: dict[str, Any]) -> _Result:
        """Run a back end that `choose` gave for these checked arguments."""
        self.record(backend)
        if backend == "eager":
            return self.reference(**arguments)
        if backend in backends.OWN_BACKENDS:
            return self._fused(backend, **arguments)
        if _main_tensor(arguments).numel() == 0:  # vendor kernels reject empty inputs; ours launch nothing
            return self._fused("torch", **arguments)
        result: _Result = getattr(self._modules.get(backend) or _plugins[backend], self.name)(**arguments)
        return result

    def choose(self, backend: str, arguments: dict[str, Any]) -> BackendChoice:
        backends.check_backend_name(backend)
        device = _main_tensor(arguments).device
        if backend != "auto":
            if _missing(self.name, backend, device, False) is not None:
                self.load(backend, device)  # raises, with the cause chained
            reason = self._refusal(backend, arguments)
            if reason is not None:
                raise ValueError(f"backend {backend!r} cannot run {self.name} here: {reason}")
            return BackendChoice(backend, {})
        passed_over: dict[str, str] = {}
        for candidate in backends.auto_order(_chip_facts(device)[1]):
            reason = (
                _missing(self.name, candidate, device, True)
                or self._refusal(candidate, arguments)
                or self._drawback(candidate, arguments)
            )
            if reason is None:
                return BackendChoice(candidate, passed_over)
            passed_over[candidate] = reason
        raise ValueError(f"no backend can run {self.name} here: {passed_over}")

    def load(self, backend: str, device: torch.device) -> None:
        if backend == "omni":
            _plugins[backend] = backends.load_plugin(backend)
        module = self._module(backend)
        if module is not None and backend == "triton":
            backends.load_triton(device.type)
        if hasattr(module, "load"):
            module.load()

    def missing(self, backend: str, device: torch.device, automatic: bool) -> str | None:
        """Why a back end's library is of no use. `auto` remembers, because a failing import is slow."""
        remember = automatic and current_simulation() is None
        if remember and (backend, device.type) in self._known_missing:
            return self._known_missing[backend, device.type]
        try:
            self.load(backend, device)
        except ImportError as error:
            if remember:
                self._known_missing[backend, device.type] = str(error)
            return str(error)
        # A stand-in for a vendor's library serves when it is named, and is never a reason to prefer the back end.
        stand_in = getattr(self._module(backend), "stand_in", None) if automatic else None
        return stand_in() if stand_in is not None else None

    def _module(self, backend: str) -> Any:
        plugin = _plugins.get(backend)
        return plugin if hasattr(plugin, self.name) else self._modules.get(backend)

    def _drawback(self, backend: str, arguments: dict[str, Any]) -> str | None:
        avoid = getattr(self._module(backend), f"avoid_{self.name}", None)
        return None if avoid is None else avoid(**arguments)

    def _refusal(self, backend: str, arguments: dict[str, Any]) -> str | None:
        if backend == "eager":
            return None
        module, main = self._module(backend), _main_tensor(arguments)
        if module is None:
            return f"{self.name} has no {backend} kernel"
        reason = backends.forward_mode_refusal(arguments.values())
        if reason is None and backend == "triton":
            reason = _triton_device_refusal(main.device.type)
        if reason is None and backend != "torch":
            reason = backends.float64_refusal(arguments.values())
        refuse = getattr(module, f"refuse_{self.name}", None)
        if reason is None and refuse is not None and main.numel() > 0:
            reason = refuse(Chip(*_chip_facts(main.device)), **arguments)
        return reason


_plugins: dict[str, Any] = {}


def _main_tensor(arguments: dict[str, Any]) -> torch.Tensor:
    tensor: torch.Tensor = next(iter(arguments.values()))
    return tensor


def constant_when_compiled(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, which itself would import Dynamo, and with it Triton."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_when_compiled
def _missing(operator: str, backend: str, device: torch.device, automatic: bool) -> str | None:
    return OPERATORS[operator].missing(backend, device, automatic)


@constant_when_compiled
def _triton_device_refusal(device_type: str) -> str | None:
    return backends.triton_device_refusal(device_type)


@constant_when_compiled
def _chip_facts(device: torch.device) -> tuple[str, str, str, int, int, int]:
    simulation = current_simulation()
    chip = detect_chip(device) if simulation is None else simulation.chip
    return chip.name, chip.device_type, chip.generation, chip.vector_cores, chip.cube_cores, chip.buffer_bytes


def explain_backend(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> BackendChoice:
    """Say which back end `function(*args, **kwargs)` would run, and why no other. Nothing is computed.

    `function` is one of hp_ops' operators. A call that would be refused raises the same error here.
    """
    operator = OPERATORS.get(getattr(function, "__name__", ""))
    if operator is None or "backend" not in inspect.signature(function).parameters:
        raise TypeError(f"function must be one of hp_ops' operators, not {function!r}")
    call = inspect.signature(function).bind(*args, **kwargs)
    call.apply_defaults()
    requested = call.arguments.pop("backend")
    operator.check(**call.arguments)
    choice = operator.choose(requested, call.arguments)
    device_type = _chip_facts(_main_tensor(call.arguments).device)[1]
    reasons = dict(choice.passed_over)
    for backend in backends.BACKENDS:
        if backend == choice.backend or backend in reasons:
            continue
        if requested != "auto":
            reasons[backend] = f"{requested} was named"
        elif backend in backends.auto_order(device_type):
            reasons[backend] = f"auto prefers {choice.backend} on {device_type}"
        else:
            reasons[backend] = f"auto never takes it on {device_type}"
    return BackendChoice(choice.backend, reasons)
