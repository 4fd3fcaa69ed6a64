"""Starts Triton kernels. Every launch goes through here, so that a simulation can record or skip it."""

import functools
import importlib
import sys
from dataclasses import dataclass
from typing import Any, TypedDict

import torch

from hp_ops._core.chips import Chip
from hp_ops._core.simulation import Observer, current_simulation


class AscendOptions(TypedDict, total=False):
    """Options for Huawei's compiler, by triton-ascend's names. Every release of it that we pin accepts these.

    triton-ascend 3.2.0 prints a warning at each compilation for the last two, though it obeys them.
    """

    multibuffer: bool
    limit_auto_multi_buffer_only_for_local_buffer: bool
    set_workspace_multibuffer: int
    enable_auto_bind_sub_block: bool


# For kernels that mix products with atomics, and for those that mix fp32 products with vector work. With double
# buffering, CANN 9.1's compiler indexes the former's workspace past its end, and the latter are reported to race.
SINGLE_BUFFERED: AscendOptions = {"multibuffer": False}
_DEFAULTS: AscendOptions = {}


@functools.cache  # Reading a device's type takes longer than this look-up.
def _runtime_of(device: torch.device) -> tuple[Any, bool]:
    """torch's module for a device, and whether that is an NPU. After `transfer_to_npu`, `is_cuda` cannot tell."""
    return torch.get_device_module(device), device.type == "npu"


@dataclass(slots=True)
class Launch:
    """One launch of the kernel `name` in `module`, on a one-dimensional grid of `programs`.

    Only NVIDIA's compiler gets `warps`, and only Huawei's gets `ascend`.
    """

    module: str
    name: str
    programs: int
    arguments: tuple[Any, ...]
    constants: dict[str, Any]
    warps: int
    ascend: AscendOptions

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
        device = tensor.device
        runtime, is_npu = _runtime_of(device)
        options = self.ascend if is_npu else {"num_warps": self.warps}
        # Triton launches on the current device, which need not be the tensors'.
        with runtime.device(device):
            start(*self.arguments, **self.constants, **options)


def _report(launch: Launch, observer: Observer, chip: Chip) -> None:
    from hp_ops._costs.planned import core_work
    from hp_ops._costs.source import kernel_cost  # It needs numpy.

    cost = kernel_cost(launch)
    observer.launch(f"{launch.module.split('.')[-2]}.{launch.name}", cost.matmul_flops, cost.bytes_moved, cost.written)
    if chip.generation in ("A2", "A3") and hasattr(observer, "core_work") and (work := core_work(cost.extent)):
        observer.core_work(*work)


@dataclass(frozen=True)
class Launcher:
    """Starts the kernels of one module by name, so that launch code runs without importing Triton."""

    module: str

    def __call__(
        self,
        name: str,
        programs: int,
        *arguments: Any,
        warps: int = 4,
        ascend: Any = _DEFAULTS,  # These are AscendOptions, but under that type mypy would refuse `**` of tile sizes.
        **constants: Any,
    ) -> None:
        """Run `programs` copies of a kernel. Run-time arguments go by position, `tl.constexpr` ones by keyword."""
        if programs == 0:
            return
        launch = Launch(self.module, name, programs, arguments, constants, warps, ascend)
        simulation = current_simulation()
        if simulation is not None and simulation.on_launch is not None:
            simulation.on_launch(launch)
        elif simulation is not None and simulation.observer is not None:
            _report(launch, simulation.observer, simulation.chip)
        elif simulation is None or not simulation.dry_run:
            launch.run()
