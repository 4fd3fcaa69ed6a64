"""The objects that replace a vendor's modules and kernels inside an `npu_contracts` block.

Each name has one stand-in for the life of the process, which looks up its contract whenever it is used. A stand-in that
some code keeps therefore follows the CANN release of a later block. Outside any block it forwards to the vendor's
library, so a real run never gets a contract's zeros.
"""

import functools
import importlib
import importlib.machinery
import operator
from types import ModuleType
from typing import Any

import torch

from hp_census._contracts.registry import NAMESPACES, TORCH_NPU, Installation, find_contract, is_registered
from hp_census._contracts.releases import TORCH_NPU_VERSIONS

# These are globals and not context variables, because autograd may recompute a checkpoint on another thread.
installations: list[Installation] = []  # What each open block imitates, the innermost last.
originals: dict[str, Any] = {}  # The real module behind each installed stand-in, or None if there is none.


def on_plain_contract(kernel: str) -> None:
    """Is called before a contract that is a plain function. Counting replaces this, as it cannot see such a kernel."""


def _vendor_attribute(namespace: str, name: str) -> Any:
    """Look a dotted name up in the vendor's own library, for a stand-in that is used outside any block."""
    if namespace.startswith("torch.ops."):
        return operator.attrgetter(f"{namespace.removeprefix('torch.')}.{name}")(torch)
    return operator.attrgetter(name)(importlib.import_module(namespace))


class KernelStandIn:
    """Replaces one function of a vendor's library, such as `torch_npu.npu_rms_norm`."""

    def __init__(self, namespace: str, name: str) -> None:
        self._namespace, self.__name__ = namespace, name

    def __repr__(self) -> str:
        return f"<stand-in for {self._namespace}.{self.__name__}>"

    def _target(self) -> Any:
        if self._namespace not in originals:
            return _vendor_attribute(self._namespace, self.__name__)
        return find_contract(self._namespace, self.__name__, installations[-1])

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        target = self._target()
        name = f"{self._namespace}.{self.__name__}"
        if target is None:
            raise NotImplementedError(f'{name} has no contract; give it one with hp_census.register_contract("{name}")')
        if is_registered(target):
            on_plain_contract(name)
        return target(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """Resolve an overload such as `default`, or the next part of a name such as `torch_npu.npu.synchronize`."""
        if name.startswith("_"):
            raise AttributeError(name)
        target = self._target()
        if target is None:
            real = getattr(originals[self._namespace], self.__name__, None)
            return getattr(real, name) if hasattr(real, name) else kernel(self._namespace, f"{self.__name__}.{name}")
        return self if name == "default" and not hasattr(target, name) else getattr(target, name)

    def original(self) -> Any:
        return getattr(originals.get(self._namespace), self.__name__, None)


@functools.cache
def kernel(namespace: str, name: str) -> KernelStandIn:
    return KernelStandIn(namespace, name)


def is_kernel(namespace: str, name: str, value: object) -> bool:
    """Whether an attribute of a vendor's module is a kernel. `value` is None if the real module lacks the attribute.

    Other libraries use `torch.ops.custom` too, so there only the names that start with `npu_` are the vendor's.
    """
    if name.startswith(("npu_", "_npu_")):
        return value is None or callable(value)
    if name.startswith("_") or namespace == "torch.ops.custom":
        return False
    return value is None or (callable(value) and not isinstance(value, type))


class ModuleStandIn(ModuleType):
    """Replaces a vendor's module or `torch.ops` namespace. Attributes other than kernels come from the real one."""

    def __init__(self, namespace: str) -> None:
        super().__init__(namespace, f"hp-census's contracts for {namespace}.")
        # importlib.util.find_spec raises an error for a loaded module that has no spec.
        self.__spec__ = importlib.machinery.ModuleSpec(namespace, None, origin="hp-census")

    def __getattr__(self, name: str) -> Any:
        namespace = self.__name__
        if name == "__version__" and namespace == TORCH_NPU and namespace in originals:
            return TORCH_NPU_VERSIONS[installations[-1].release]
        if name.startswith("__"):
            raise AttributeError(f"the stand-in for {namespace} has no {name}")
        if namespace not in originals:
            return _vendor_attribute(namespace, name)
        real = originals[namespace]
        if find_contract(namespace, name, installations[-1]):
            return kernel(namespace, name)
        if f"{namespace}.{name}" in STAND_INS:
            return STAND_INS[f"{namespace}.{name}"]
        if is_kernel(namespace, name, getattr(real, name, None)):
            return kernel(namespace, name)
        if real is None:
            raise AttributeError(f"the stand-in for {namespace} has no {name}")
        return getattr(real, name)


STAND_INS = {namespace: ModuleStandIn(namespace) for namespace in NAMESPACES}


def original_of(value: object) -> Any:
    """The real kernel or module that a stand-in replaces, or None."""
    return value.original() if isinstance(value, KernelStandIn) else originals.get(getattr(value, "__name__", ""))
