"""What the selections and the indexer's loss ask of a device, read from dry runs."""

from unittest import mock

import pytest
import torch
from ops_support import SUITES, on_backend
from torch._subclasses.fake_tensor import FakeTensorMode

from hp_ops._conformance.cases import Draw
from hp_ops._conformance.compare import evaluate
from hp_ops._core import tiling
from hp_ops._core.chips import CHIPS
from hp_ops._core.kernel_op import ExpandKernelOps, find_kernel_op
from hp_ops._core.simulation import Simulation, simulate

operators = pytest.mark.parametrize(
    "operator", [name for name in SUITES if name.startswith(("compressed_", "indexer_"))]
)


class _TorchCalls(ExpandKernelOps):
    """`calls` has the name and the result's dtype of each torch call that does work on the device."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(func, types, args, kwargs)
        name, first = func.overloadpacket.__name__, result[0] if isinstance(result, tuple) else result
        if find_kernel_op(func) is None and torch.is_tensor(first) and "empty" not in name:
            inputs = [argument.untyped_storage() for argument in args if torch.is_tensor(argument)]
            if name.endswith("_") or not any(first.untyped_storage() is storage for storage in inputs):
                self.calls.append((name, first.dtype))
        return result


def dry_run(operator, case, chip, backend):
    """The back ends that ran, their Triton launches and their torch calls, forward and backward."""
    launches = []
    with simulate(Simulation(CHIPS[chip], dry_run=True, on_launch=launches.append)) as simulation, FakeTensorMode():
        arguments = case(Draw(torch.bfloat16, values=False))
        with mock.patch.object(tiling, "is_dry_run", lambda: False), _TorchCalls() as record:
            evaluate(on_backend(SUITES[operator], backend), arguments, gradient=torch.ones_like)
    return simulation.choices[operator], launches, record.calls


@operators
@pytest.mark.parametrize("chip", ["910b3", "cuda"])
def test_deepseek_v4_gets_few_launches_and_only_half_precision_products(operator, chip):
    backends, launches, calls = dry_run(operator, SUITES[operator].model_sizes["DeepSeek-V4"], chip, "auto")
    assert backends == {"triton"}
    assert len(launches) + len(calls) <= 60
    assert not {name for name, _ in calls} & {"mm", "bmm", "matmul"}
    assert {launch.arguments[0].dtype for launch in launches if "COLUMNS" in launch.constants} == {torch.bfloat16}


@operators
@pytest.mark.parametrize("backend", ["eager", "torch", "triton"])
def test_nothing_runs_on_ascends_ai_cpu(operator, backend):
    calls = set(dry_run(operator, SUITES[operator].cases["typical"], "910b3", backend)[2])
    assert calls
    assert not {name for name, _ in calls} & {"searchsorted", "cummax"}
    assert not calls & {(name, torch.int64) for name in ("cumsum", "sort", "floor_divide", "div")}
    assert ("sort", torch.int32) not in calls
