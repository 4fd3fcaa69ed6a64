"""The objects that take the place of a vendor's modules and kernels.

There is one for each name, for good, and it looks its contract up when it is used. So one that somebody keeps follows
the release of a later block, and outside any block it leads to the vendor's own library: it never answers with zeros.
"""

import functools
import importlib
import importlib.machinery
import operator
from types import ModuleType
from typing import Any

import torch

from hp_census._contracts.registry import PLACES, TORCH_NPU, find_contract
from hp_census._contracts.releases import TORCH_NPU_VERSIONS, Release

# Not context variables: autograd's threads recompute checkpoints.
releases: list[Release] = []  # of the open blocks
displaced: dict[str, Any] = {}  # by place, what a stand-in has taken the place of; None if nothing


def _outside(place: str, name: str) -> Any:
    if place.startswith("torch.ops."):
        return operator.attrgetter(f"{place.removeprefix('torch.')}.{name}")(torch)
    return operator.attrgetter(name)(importlib.import_module(place))


class Kernel:
    def __init__(self, place: str, name: str) -> None:
        self._place, self.__name__ = place, name

    def __repr__(self) -> str:
        return f"<stand-in for {self._place}.{self.__name__}>"

    def _target(self) -> Any:
        if self._place not in displaced:
            return _outside(self._place, self.__name__)
        return find_contract(PLACES[self._place], self.__name__, releases[-1])

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        target = self._target()
        if target is None:
            name = f"{self._place}.{self.__name__}"
            raise NotImplementedError(f'{name} has no contract; give it one with hp_census.register_contract("{name}")')
        return target(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """An overload such as `default`, or what follows in a longer name such as `torch_npu.npu.synchronize`."""
        if name.startswith("_"):
            raise AttributeError(name)
        target = self._target()
        if target is None:
            real = getattr(displaced[self._place], self.__name__, None)
            return getattr(real, name) if hasattr(real, name) else kernel(self._place, f"{self.__name__}.{name}")
        return self if name == "default" and not hasattr(target, name) else getattr(target, name)

    def _real(self) -> Any:
        return getattr(displaced.get(self._place), self.__name__, None)


@functools.cache
def kernel(place: str, name: str) -> Kernel:
    return Kernel(place, name)


def is_kernel(place: str, name: str, value: object) -> bool:
    """Whether this attribute of a vendor's module is one. Other libraries use `torch.ops.custom` too."""
    if name.startswith(("npu_", "_npu_")):
        return value is None or callable(value)
    if name.startswith("_") or place == "torch.ops.custom":
        return False
    return value is None or (callable(value) and not isinstance(value, type))


class StandIn(ModuleType):
    def __init__(self, place: str) -> None:
        super().__init__(place, f"hp-census's contracts for {place}.")
        # importlib.util.find_spec raises an error for a loaded module that has no spec.
        self.__spec__ = importlib.machinery.ModuleSpec(place, None, origin="hp-census")

    def __getattr__(self, name: str) -> Any:
        place = self.__name__
        if name == "__version__" and place == TORCH_NPU and place in displaced:
            return TORCH_NPU_VERSIONS[releases[-1]]
        if name.startswith("__"):
            raise AttributeError(f"the stand-in for {place} has no {name}")
        if place not in displaced:
            return _outside(place, name)
        real = displaced[place]
        if find_contract(PLACES[place], name, releases[-1]) or is_kernel(place, name, getattr(real, name, None)):
            return kernel(place, name)
        if real is None:
            raise AttributeError(f"the stand-in for {place} has no {name}")
        return getattr(real, name)


STAND_INS = {place: StandIn(place) for place in PLACES}


def real_one(value: object) -> Any:
    """What a stand-in has taken the place of, or None."""
    return value._real() if isinstance(value, Kernel) else displaced.get(getattr(value, "__name__", ""))
