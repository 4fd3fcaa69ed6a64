"""The Triton launches that a call makes, read without running any."""

from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from hp_ops._conformance.cases import Case, Draw, Suite
from hp_ops._conformance.compare import evaluate
from hp_ops._core.chips import Chip
from hp_ops._core.kernel_op import ExpandKernelOps
from hp_ops._core.launch import Launch
from hp_ops._core.simulation import Observer, Simulation, simulate


def planned_launches(
    suite: Suite, case: Case, chip: Chip, dtype: torch.dtype, function: Callable[..., Any] | None = None,
    cann: str | None = None, observer: Observer | None = None,
) -> list[Launch]:  # fmt: skip
    """Forward and backward on fake tensors, as the launch code configures them for `chip` and `cann`."""
    launches: list[Launch] = []
    simulation = Simulation(chip, dry_run=True, cann=cann, on_launch=launches.append, observer=observer)
    with simulate(simulation), FakeTensorMode(), ExpandKernelOps():
        arguments: dict[str, Any] = {**case(Draw(dtype, values=False)), "backend": "triton"}
        evaluate(function or suite.function, arguments, gradient=lambda output: output.new_empty(output.shape))
    return launches
