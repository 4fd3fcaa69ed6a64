"""How an operator's folder describes its cases."""

import importlib
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from hp_ops import _ops
from hp_ops._core.host_matmul import beats_fp32_on_host


class Draw:
    """Seeded random arguments, in the dtype and on the device under test."""

    def __init__(self, dtype: torch.dtype, device: torch.device | str = "cpu", *, values: bool = True) -> None:
        """Without `values` the tensors are left unfilled, so that sizes cost nothing."""
        self.dtype, self.device, self._values = dtype, device, values
        self._generator = torch.Generator().manual_seed(0)

    def __call__(self, *shape: int, scale: float = 1.0, shift: float = 0.0, dtype: torch.dtype | None = None) -> Tensor:
        """Normal values."""
        if not self._values:
            return torch.empty(shape, dtype=dtype or self.dtype, device=self.device)
        return (torch.randn(shape, generator=self._generator) * scale + shift).to(self.device, dtype or self.dtype)

    def integers(self, low: int, high: int, *shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
        """Uniform in `[low, high)`."""
        if not self._values:
            return torch.full(shape, low, dtype=dtype, device=self.device)
        return torch.randint(low, high, shape, generator=self._generator).to(self.device, dtype)

    def exactly(self, values: Any, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=self.device)


Case = Callable[[Draw], dict[str, Any]]


@dataclass(frozen=True)
class Suite:
    """One operator's cases. Each builds keyword arguments; every floating tensor among them gets a gradient."""

    operator: str
    # Small. The first is the typical call, which also takes the checks on strides, autocast, compiling and so on.
    cases: Mapping[str, Case]
    empty: Mapping[str, Case]
    # What to replace in the first case to make it wrong, by "argument" or "argument: what is wrong".
    invalid: Mapping[str, Case]
    # One layer's call in a real model, on about a thousand tokens: within vendors' limits, and checkable on a host.
    realistic: Case | None = None
    # Real models' sizes. They are never filled: the compile check reads the launches that they cause.
    model_sizes: Mapping[str, Case] = field(default_factory=dict)
    # The same for a private function of the folder, whose launches the operator itself never makes.
    private_sizes: Mapping[str, tuple[Callable[..., Any], Case]] = field(default_factory=dict)
    # Beyond 2^31 elements, also unfilled. Only the addresses of the last tasks are checked.
    huge: Mapping[str, Case] = field(default_factory=dict)
    # Arguments whose gradients torch calls compute, which would really run over those sizes.
    frozen_when_huge: tuple[str, ...] = ()
    # Recurrences and attention have the looser tolerances.
    accumulates: bool = False
    # Where it is faster, its logits are a half-precision product, as attention's are, with attention's tolerance.
    rounds_logits: bool = False
    # Floating arguments that the operator documents as not differentiated.
    constants: tuple[str, ...] = ()
    # Under autocast the operands are cast as for a matrix product, so the result is as exact as that dtype.
    autocasts: bool = False

    @property
    def workload(self) -> Case:
        """The call that is timed, and that back-end choice is shown for."""
        return self.realistic or next(iter(self.cases.values()))

    def tolerance(self, dtype: torch.dtype, device_type: str = "cpu") -> float:
        """The relative norm error allowed against the reference in float64."""
        full, half = (1e-4, 2e-2) if self.accumulates else (1e-5, 1e-2)
        if self.rounds_logits and (device_type != "cpu" or beats_fp32_on_host(dtype)):
            half = 2e-2
        return half if dtype.itemsize == 2 else full

    @property
    def function(self) -> Callable[..., Any]:
        function: Callable[..., Any] = getattr(importlib.import_module("hp_ops"), self.operator)
        return function


def all_suites() -> list[Suite]:
    """The `SUITES` of every operator folder's `cases.py`."""
    folders = [folder.name for folder in pkgutil.iter_modules(_ops.__path__, f"{_ops.__name__}.")]
    return [suite for folder in folders for suite in importlib.import_module(f"{folder}.cases").SUITES]
