"""The registry of back ends, `auto`'s order among them, and the refusals that apply to every operator."""

import functools
import importlib.metadata
import inspect
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch.autograd import forward_ad

import hp_eager
from hp_ops._core.libraries import triton_is_interpreting
from hp_ops._core.simulation import is_dry_run


class Refused(ValueError):
    """A named back end cannot take a call."""


@dataclass(frozen=True, eq=False)
class Kernel:
    """One operator on one back end. Each function gets the operator's checked arguments, all by keyword.

    `run(**arguments)` returns the operator's result and brings its own autograd. It never gets an empty main tensor
    or a float64 one. `refuse(chip, **arguments)` returns why it cannot run a call, or None. `avoid(**arguments)`
    returns why `auto` should pass over a call that would work if the back end were named, or None.

    Operators gain options from release to release. One that `run` does not declare is passed to none of the three, and
    a call that sets it is refused. A `**kwargs` of `run` declares only the options that hp-ops 0.4 had.

    Both answers may depend on the tensors' shapes, strides, dtypes, devices and `requires_grad`, on the other
    arguments, and on the grad, autocast and deterministic modes. When a built-in back end takes a call, hp-ops
    remembers that for calls which agree in all of these.
    """

    run: Callable[..., Any]
    refuse: Callable[..., str | None] | None = None
    avoid: Callable[..., str | None] | None = None


@dataclass(frozen=True)
class Backend:
    """A back end: the name that `backend=` takes, and its kernels by the operator's name.

    `priority` gives its place in `auto`'s order by device type, highest first: `ascendc` has 30 on "npu", `triton` 10
    on "npu" and "cuda", and `torch` comes last everywhere. On any other device type it runs only when it is named.
    `load()` is called before its kernels are used, and raises an ImportError that says what to install.
    `distributions` names the installed packages that its kernels come from: a new version has them checked again.
    """

    name: str
    kernels: dict[str, Kernel] = field(default_factory=dict)
    priority: dict[str, int] = field(default_factory=dict)
    load: Callable[[], object] | None = None
    distributions: tuple[str, ...] = ()


# Each operator adds its own kernels to these records when it is defined.
BUILT_IN = (
    Backend("eager"),
    Backend("torch"),
    Backend("triton", priority={"npu": 10, "cuda": 10}, distributions=("triton", "triton-ascend")),
    Backend("ascendc", priority={"npu": 30}, distributions=("torch-npu", "cann-ops-transformer")),
    Backend("ascendc_bundled"),
    Backend("fla", distributions=("fla-core", "flash-linear-attention", "triton", "triton-ascend")),
)
# These back ends fill the outputs of our custom ops. The others bring their own autograd.
OWN_BACKENDS = ("torch", "triton", "ascendc_bundled")
REGISTRY = {backend.name: backend for backend in BUILT_IN}
REGISTRATIONS: list[str] = []  # It only grows, so its length tells whether a remembered choice may be out of date.
# A kernel must name these to get them. An earlier one with `**kwargs` would ignore them or fail on them.
_LATER_OPTIONS = {"rms_norm": ("group_size",), "gated_rms_norm": ("activation", "group_size", "norm_before_gate")}


def register(backend: Backend) -> None:
    """Add a back end to this process. A name that is taken, or a kernel for an unknown operator, is a ValueError."""
    if backend.name == "auto" or backend.name in REGISTRY:
        raise ValueError(f"the backend name {backend.name!r} is taken")
    if unknown := sorted(set(backend.kernels) - set(hp_eager.__all__)):
        raise ValueError(f"backend {backend.name!r} has kernels for unknown operators: {', '.join(unknown)}")
    kernels = {operator: _with_declared_options(operator, kernel) for operator, kernel in backend.kernels.items()}
    REGISTRY[backend.name] = replace(backend, kernels=kernels)
    REGISTRATIONS.append(backend.name)


def unregister(name: str) -> None:
    """Remove a back end that `register` added. Any other name is a ValueError."""
    if name not in REGISTRY or any(name == backend.name for backend in BUILT_IN):
        raise ValueError(f"{name!r} is no backend that was added with register")
    del REGISTRY[name]


def _with_declared_options(operator: str, kernel: Kernel) -> Kernel:
    declared = inspect.signature(kernel.run).parameters
    offered = inspect.signature(getattr(hp_eager, operator)).parameters
    defaults = {name: parameter.default for name, parameter in offered.items() if name not in declared}
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in declared.values()):
        defaults = {name: default for name, default in defaults.items() if name in _LATER_OPTIONS.get(operator, ())}
    if not defaults:
        return kernel
    if required := [name for name, default in defaults.items() if default is inspect.Parameter.empty]:
        raise ValueError(f"the kernel for {operator} must take {', '.join(required)}")

    def narrowed(function: Callable[..., Any] | None) -> Callable[..., Any]:
        def call(*chip: object, **arguments: Any) -> Any:
            known = {name: value for name, value in arguments.items() if name not in defaults}
            return None if function is None else function(*chip, **known)

        return call

    def refuse(chip: object, **arguments: Any) -> Any:
        for name, default in defaults.items():
            if isinstance(arguments[name], torch.Tensor) or arguments[name] != default:
                return f"its kernel has no option {name}"
        return narrowed(kernel.refuse)(chip, **arguments)

    return Kernel(narrowed(kernel.run), refuse, narrowed(kernel.avoid))


@functools.cache
def _load_plugins() -> dict[str, tuple[str, Exception | None]]:
    """Import the installed plug-ins. Returns the message and the cause to report for a name that none registered."""
    # Published plug-ins are listed, so that a plan which names one still loads where it is not installed.
    packages = json.loads(Path(__file__).with_name("plugin_packages.json").read_text())
    failures: dict[str, tuple[str, Exception | None]] = {}
    for name, package in packages.items():
        failures[name] = f"backend {name!r} comes with {package}: install that package", None
    for entry in importlib.metadata.entry_points(group="hp_ops.backends"):
        try:
            entry.load()
            if entry.name not in REGISTRY:
                raise ImportError("it did not call hp_ops.backends.register")
        except Exception as error:  # A broken plug-in must not stop the other back ends.
            failures[entry.name] = f"backend {entry.name!r} could not be loaded from {entry.value}: {error}", error
    return failures


def names() -> tuple[str, ...]:
    """The name of every back end, including plug-ins that are absent or broken."""
    failures = _load_plugins()
    return tuple({**REGISTRY, **failures})


def find(name: str) -> Backend:
    """The record for one of `names()`. Raises ImportError for a plug-in that is absent or broken."""
    failures = _load_plugins()
    if name not in REGISTRY:
        raise ImportError(failures[name][0]) from failures[name][1]
    return REGISTRY[name]


def auto_order(device_type: str) -> tuple[str, ...]:
    """The back ends that `auto` tries on this kind of device, best first."""
    _load_plugins()
    ranked = {name: each.priority[device_type] for name, each in REGISTRY.items() if device_type in each.priority}
    return (*sorted(ranked, key=lambda name: -ranked[name]), "torch")


def triton_device_refusal(device_type: str) -> str | None:
    if device_type in ("npu", "cuda", "meta") or is_dry_run():
        return None
    if device_type != "cpu":
        return f"Triton kernels do not run on {device_type} tensors"
    if not triton_is_interpreting():
        return (
            "CPU tensors need Triton's interpreter: set TRITON_INTERPRET=1 in the environment before Triton is "
            "imported (importing Transformers may import it)"
        )
    return None


def forward_mode_refusal(arguments: Iterable[object]) -> str | None:
    """Refuse forward-mode differentiation, because a custom op would silently drop the tangent."""
    if forward_ad._current_level >= 0:
        for argument in arguments:
            # Under torch.vmap only the tensor that holds the whole batch has the tangent.
            while isinstance(argument, torch.Tensor) and torch._C._functorch.is_batchedtensor(argument):
                argument = torch._C._functorch.get_unwrapped(argument)
            if isinstance(argument, torch.Tensor) and forward_ad.unpack_dual(argument).tangent is not None:
                return 'it has no forward-mode derivative; backend="eager" has'
    return None


def float64_refusal(arguments: Iterable[object]) -> str | None:
    for argument in arguments:
        if isinstance(argument, torch.Tensor) and argument.dtype == torch.float64:
            return "its kernels compute in fp32 and take no float64"
    return None
