"""Back ends given by operator, as in "ascendc,rms_norm=torch", and the setting that gives such a text to `auto`."""

import functools
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import hp_eager
from hp_ops._core import backends
from hp_ops._core.compiling import constant_when_compiled

VARIABLE = "HP_OPS_BACKEND"
_OTHERS = ""  # This key holds the name that stands alone, which is for the operators that the text leaves out.
# The operators that each composite operator calls.
STEPS: dict[str, tuple[str, ...]] = {}
# The steps whose kernel may take the place of another step's backward, and that other step.
BACKWARD_OF: dict[str, str] = {}
# This is not a context variable, because autograd's device threads must see it too.
_overrides: list[str] = []


@constant_when_compiled
def name_fault(backend: str) -> str | None:
    if backend == "auto" or backend in backends.names():
        return None
    return f"unknown backend {backend!r}: expected auto, {', '.join(backends.names())}"


def check_backend_name(backend: str) -> None:
    """Raise ValueError unless this is "auto" or a back end's name. The back end need not be installed."""
    fault = name_fault(backend)
    if fault is not None:
        raise ValueError(fault)


def has_backend(operator: str, backend: str) -> bool:
    """Whether the operator of this name has kernels on `backend`, whatever the device. Every operator has "auto".

    An unknown name is a ValueError, and a plug-in that is absent or broken is an ImportError.
    """
    check_backend_name(backend)
    if operator not in backends.REGISTRY["eager"].kernels:
        raise ValueError(f"unknown operator {operator!r}")
    if backend == "auto":
        return True
    record = backends.REGISTRY.get(backend) or backends.find(backend)
    return any(name in record.kernels for name in (operator, *STEPS.get(operator, ())))


@functools.lru_cache(maxsize=64)
def _split(text: str) -> Mapping[str, str]:
    named: dict[str, str] = {}
    for entry in filter(str.strip, text.split(",")):
        operator, equals, backend = (part.strip() for part in entry.rpartition("="))
        if equals and operator not in backends.REGISTRY["eager"].kernels:
            raise ValueError(f"unknown operator {operator!r} in {text!r}: expected {', '.join(hp_eager.__all__)}")
        if named.setdefault(operator, backend) != backend:
            raise ValueError(f"{text!r} gives {operator or 'the other operators'} two back ends")
    return named


def check_backend_text(text: str) -> None:
    """Raise ValueError unless `text` is like "triton", "rms_norm=torch,swiglu=triton" or "ascendc,rms_norm=torch".

    A name that stands alone is for every other operator that has that back end. It need not be installed.
    """
    if not isinstance(text, str) or not _split(text):
        raise ValueError(f"unknown backend {text!r}: expected auto, {', '.join(backends.names())}")
    for operator, backend in _split(text).items():
        check_backend_name(backend)
        if operator != _OTHERS and backend in backends.REGISTRY and not has_backend(operator, backend):
            raise ValueError(f"{operator} has no {backend} back end, which {text!r} gives it")


def backend_for(operator: str, text: str) -> str:
    """What to pass as this operator's `backend` so that it follows `text`: "auto" if the text gives it none.

    The result is a name, or the text itself for `moe_experts` if the text names one of its steps.
    """
    check_backend_text(text)
    named = _split(text)
    if any(step in named for step in STEPS.get(operator, ())):
        return text
    backend = named.get(operator, named.get(_OTHERS, "auto"))
    return backend if has_backend(operator, backend) else "auto"


def backend_for_step(step: str, composite: str, text: str) -> str:
    """The back end that `text` gives to one step of a composite operator. An entry for the step itself comes first."""
    named = _split(text)
    if step not in named and BACKWARD_OF.get(step) in named:
        # Whoever names a step's back end means its backward too, and "torch" leaves that backward in place.
        backend = named[BACKWARD_OF[step]]
        return backend if has_backend(step, backend) else "torch"
    if step in named or composite not in named:
        return backend_for(step, text)
    return backend_for(step, named[composite])


@contextmanager
def override_auto(text: str) -> Iterator[None]:
    """Inside the block, on every thread, `text` takes the place of the environment variable HP_OPS_BACKEND."""
    check_backend_text(text)
    _overrides.append(text)
    try:
        yield
    finally:
        _overrides.pop()


def auto_setting() -> str | None:
    """The text that `auto` follows now, if there is one."""
    return _overrides[-1] if _overrides else os.environ.get(VARIABLE)


@constant_when_compiled
def backend_for_auto(operator: str, composite: str | None = None) -> str:
    """The back end that the user has set for this operator, or "auto". It may be a step of `composite`."""
    text = auto_setting()
    if text is None or not text.strip():
        return "auto"
    try:
        return backend_for(operator, text) if composite is None else backend_for_step(operator, composite, text)
    except ValueError as error:
        raise ValueError(f"{VARIABLE}: {error}") from error
