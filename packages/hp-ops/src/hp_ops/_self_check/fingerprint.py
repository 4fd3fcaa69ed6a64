"""Everything on this machine that a verdict depends on: the chip, the versions and the kernel's source."""

import contextlib
import functools
import hashlib
import importlib.metadata
import inspect
import os
import sys
from types import FunctionType
from typing import Any

import torch

import hp_eager
from hp_ops._core.backends import Backend
from hp_ops._core.cann import cann_in_force
from hp_ops._core.chips import Chip

_LARGEST_READ = 1 << 20


def fingerprint(backend: Backend, operator: str, chip: Chip, device: torch.device) -> str | None:
    """None if a change to the kernel would go unseen: its code is in no file, or its library is not installed."""
    versions = {name: _version(name) for name in backend.distributions}
    if versions and not any(versions.values()):
        return None
    try:
        sources = _sources((backend.kernels[operator].run, getattr(hp_eager, operator)), set())
        return repr((machine_fingerprint(chip, device), backend.name, versions, sources))
    except OSError:
        return None


def machine_fingerprint(chip: Chip, device: torch.device) -> str:
    """The part that is the same for every back end. It includes hp-ops' own source, and raises OSError without it."""
    model = "" if device.type == "cpu" else torch.get_device_module(device).get_device_name(device)
    return repr((chip, device.type, model, torch.__version__, cann_in_force(), _digest_of_module(__name__)))


@functools.cache
def _version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def _sources(value: Any, seen: set[int]) -> list[str]:
    """The digests of the code that a callable is made of, and the constants that it was made with."""
    if value is None or isinstance(value, (bool, int, float, str)):
        return [repr(value)]
    if id(value) in seen:
        return []
    seen.add(id(value))
    if isinstance(value, tuple):
        return [source for part in value for source in _sources(part, seen)]
    if isinstance(value, functools.partial):
        parts = [value.func, *value.args, *value.keywords.values()]
    elif inspect.ismethod(value):
        parts = [value.__func__, value.__self__]
    elif inspect.isfunction(value):
        parts = [value.__qualname__, _digest_of_module(value.__module__), *_inputs_of(value)]
    elif inspect.ismodule(value):
        parts = [str(getattr(value, "__version__", "")) or _digest_of_module(value.__name__)]
    elif callable(value):
        owner = value if inspect.isclass(value) else type(value)
        parts = [getattr(value, "__name__", None), _digest_of_module(owner.__module__)]
        parts += [] if inspect.isclass(value) else getattr(value, "__dict__", {}).values()
    else:
        parts = []
    return [source for part in parts for source in _sources(part, seen)]


def _inputs_of(function: FunctionType) -> list[Any]:
    """Its defaults and closure. A file outside any package may import its kernels, so its globals count too."""
    inputs = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable is not bound yet.
            inputs.append(cell.cell_contents)
    if not function.__globals__.get("__package__"):
        inputs += [function.__globals__.get(name) for name in function.__code__.co_names]
    return inputs


def _digest_of_module(name: str) -> str:
    """A kernel may call any file of its package, so the digest is of them all."""
    top = str(name).partition(".")[0]
    if top == "torch" or top in sys.stdlib_module_names:
        return top
    module = sys.modules.get(top)
    places = getattr(module, "__path__", None) or [getattr(module, "__file__", None) or ""]
    return "".join(map(_digest, places))


@functools.cache
def _digest(place: str) -> str:
    """Raises OSError unless `place` is a file or a folder."""
    if not os.path.isdir(place):
        return _digest_of_file(place)
    digests = []
    for entry in sorted(os.scandir(place), key=lambda entry: entry.name):
        if entry.is_dir(follow_symlinks=False):
            digests.append("" if entry.name == "__pycache__" else _digest(entry.path))
        elif entry.name.endswith(".py") or entry.stat().st_size <= _LARGEST_READ:
            digests.append(_digest_of_file(entry.path))
        else:  # A compiled library may be too large to read at every start.
            digests.append(f"{entry.stat().st_size} {entry.stat().st_mtime_ns}")
    return hashlib.sha256(" ".join(filter(None, digests)).encode()).hexdigest()


def _digest_of_file(path: str) -> str:
    with open(path, "rb", buffering=0) as file:
        return hashlib.sha256(file.read()).hexdigest()
