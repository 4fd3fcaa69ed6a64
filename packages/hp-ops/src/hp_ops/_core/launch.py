"""Starts Triton kernels. Every launch goes through here, so that a simulation can record or skip it."""

import importlib
import sys
from dataclasses import dataclass
from typing import Any

import torch

from hp_ops._core.simulation import current_simulation


@dataclass(slots=True)
class Launch:
    """One launch of the kernel `name` in `module`, on a one-dimensional grid of `programs`."""

    module: str
    name: str
    programs: int
    arguments: tuple[Any, ...]
    constants: dict[str, Any]
    warps: int

    @property
    def kernel(self) -> Any:
        return getattr(sys.modules.get(self.module) or importlib.import_module(self.module), self.name)

    def run(self) -> None:
        for tensor in self.arguments:
            if isinstance(tensor, torch.Tensor):
                break
        start = self.kernel[(self.programs,)]
        if tensor.is_cpu:
            start(*self.arguments, **self.constants)
            return
        options = {"num_warps": self.warps} if tensor.is_cuda else {}
        # Triton launches on the current device, which need not be the tensors'.
        with torch.get_device_module(tensor.device).device(tensor.device):
            start(*self.arguments, **self.constants, **options)


@dataclass(frozen=True)
class Launcher:
    """Starts the kernels of one module by name, so that launch code runs without importing Triton."""

    module: str

    def __call__(self, name: str, programs: int, *arguments: Any, warps: int = 4, **constants: Any) -> None:
        """Run `programs` copies of a kernel. Run-time arguments go by position, `tl.constexpr` ones by keyword."""
        if programs == 0:
            return
        launch = Launch(self.module, name, programs, arguments, constants, warps)
        simulation = current_simulation()
        if simulation is not None and simulation.on_launch is not None:
            simulation.on_launch(launch)
        elif simulation is not None and simulation.observer is not None:
            from hp_ops._costs.source import kernel_cost  # It needs numpy.

            simulation.observer.launch(f"{self.module.split('.')[-2]}.{name}", *kernel_cost(launch))
        elif simulation is None or not simulation.dry_run:
            launch.run()
