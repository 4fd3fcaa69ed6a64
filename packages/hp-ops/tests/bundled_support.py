"""Builds and runs the Ascend C kernels on the host, with cann_stand_in/ for CANN and a fake `torch_npu.npu`."""

import ctypes
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

from hp_ops._bundled import launch
from hp_ops._core.chips import CHIPS
from hp_ops._core.simulation import Simulation, is_dry_run, simulate

CANN = Path(__file__).with_name("cann_stand_in")
_START = launch.Launcher.__call__


class KernelFault(Exception):
    """A kernel broke one of the chip's rules."""


class Report(ctypes.Structure):
    """machine.h's."""

    _fields_ = (
        ("extents", ctypes.POINTER(ctypes.c_uint64)),
        ("arguments", ctypes.c_uint64),
        ("only_last_core", ctypes.c_uint64),
        ("bytes_read", ctypes.c_uint64),
        ("bytes_written", ctypes.c_uint64),
        ("fault", ctypes.c_char_p),
    )


class FakeNpu:
    def __init__(self, name="Ascend910B3"):
        self.get_device_properties = lambda device: SimpleNamespace(name=name)
        self.is_available = lambda: True
        self.current_device = lambda: 0
        self.device = nullcontext
        self.current_stream = lambda device: SimpleNamespace(npu_stream=0x7F0012345678)


@contextmanager
def installed(cache, npu=None, cann=CANN):
    """As in a new process on a machine with this CANN and NPU."""
    launch._library.cache_clear()
    npu = npu or FakeNpu()
    with (
        mock.patch.dict("os.environ", ASCEND_HOME_PATH=str(cann), XDG_CACHE_HOME=str(cache)),
        mock.patch.object(launch, "_npu", lambda: npu),
    ):
        yield
    launch._library.cache_clear()


def _extent(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


@contextmanager
def on_stand_in(cores=3, only_last_core=False):
    """CPU tensors count as a 910B3's. Yields a list that gets each launch's Report; a broken rule raises."""
    reports = []

    def start_watched(launcher, name, core_count, *arguments):
        if is_dry_run():
            return _START(launcher, name, core_count, *arguments)
        tensors = [value for value in arguments if isinstance(value, torch.Tensor) and value.numel()]
        assert all(tensor.dim() <= 3 and (tensor.shape[-1] == 1 or tensor.stride(-1) == 1) for tensor in tensors)
        assert core_count <= cores
        edges = [edge for tensor in tensors for edge in _extent(tensor)]
        report = Report((ctypes.c_uint64 * len(edges))(*edges), len(tensors), only_last_core)
        launch._library(launcher.folder).stand_in_report_to(ctypes.byref(report))
        _START(launcher, name, core_count, *arguments)
        if report.fault:
            raise KernelFault(report.fault.decode())
        return reports.append(report)

    with (
        simulate(Simulation(replace(CHIPS["910b3"], vector_cores=cores))),
        mock.patch.object(launch.Launcher, "__call__", start_watched),
    ):
        yield reports
