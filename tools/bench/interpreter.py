"""Running kernels that were written for a GPU in Triton's interpreter."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest import mock

from hp_ops._core.chips import CHIPS
from hp_ops._core.simulation import Simulation, simulate

# Functions that a device takes from its maths library, and that the interpreter has under `tl`.
_LIBDEVICE = ("rsqrt", "exp", "exp2", "log", "log2")


def _largest_tiles(tuner: Any, _: Any) -> list[Any]:
    """Nothing can be timed here, and larger tiles read less twice."""
    return [max(tuner.configs, key=lambda config: math.prod(filter(None, config.kwargs.values())))]


@contextmanager
def interpreting(chip_name: str) -> Iterator[None]:
    """Peers find one multiprocessor on a host. Our launch code gets one too, or one of Ascend's AI cores."""
    import triton.language as tl
    from triton.language.extra import libdevice
    from triton.runtime.autotuner import Autotuner

    chip = CHIPS[chip_name]
    functions = {name: lambda values, name=name: getattr(tl, name)(values) for name in _LIBDEVICE}
    with (
        simulate(Simulation(replace(chip, vector_cores=chip.vector_cores // chip.cube_cores, cube_cores=1))),
        mock.patch.object(Autotuner, "prune_configs", _largest_tiles),
        mock.patch.multiple(libdevice, **functions),
    ):
        yield


@contextmanager
def launches_skipped() -> Iterator[None]:
    """Everything is allocated and saved as on a device, and no kernel runs."""
    from triton.runtime.interpreter import GridExecutor

    with mock.patch.object(GridExecutor, "__call__", lambda *args, **kwargs: None):
        yield
