"""Helpers for the operators' tests."""

import functools
import os
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from hp_ops._conformance.cases import Draw, all_suites
from hp_ops._conformance.compare import errors, evaluate, expected_results, with_leaves
from hp_ops._core.chips import CHIPS
from hp_ops._core.kernel_op import ExpandKernelOps, find_kernel_op
from hp_ops._core.launch import Launch
from hp_ops._core.simulation import Simulation, chip_of, simulate
from tools.traffic import watch_accesses

INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETING else torch.accelerator.current_accelerator().type
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
SUITES = {suite.operator: suite for suite in all_suites()}


def draw_for(dtype=torch.float32):
    return Draw(dtype, DEVICE)


def on_backend(suite, backend):
    return functools.partial(suite.function, backend=backend)


def assert_close(actual, expected, tolerance):
    wrong = {name: error for name, error in errors(actual, expected).items() if not error <= tolerance}
    assert not wrong, f"relative errors over {tolerance}: {wrong}"


def assert_matches_reference(suite, backend, arguments, dtype=torch.float32, **options):
    """Output and every gradient, against hp_eager in float64. `options` are `evaluate`'s."""
    actual = evaluate(on_backend(suite, backend), arguments, **options)
    tolerance = suite.tolerance(dtype, chip_of(actual["output 0"]).device_type)
    assert_close(actual, expected_results(suite, arguments, **options), tolerance)
    return actual


def saved_beyond_inputs(function, arguments, frozen=()):
    """Bytes of the distinct storages that the graph holds, other than the arguments'."""
    leaves, held = with_leaves(arguments, frozen), {}

    def pack(tensor):
        held[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        function(**leaves)
    for value in leaves.values():
        if isinstance(value, torch.Tensor):
            held.pop(value.untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in held.values())


class RecordKernelOps(TorchDispatchMode):
    """`calls` lists our custom ops as they are called, with their arguments."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if find_kernel_op(func) is not None:
            self.calls.append((func, args))
        return func(*args, **(kwargs or {}))


def record_calls(run):
    """The operators that `run()` computes with, those inside our custom ops too, each with its arguments."""
    calls = []

    class Record(ExpandKernelOps):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.namespace == "aten" and func.has_kernel_for_dispatch_key(COMPOSITE):
                with self:
                    return func._op_dk(COMPOSITE, *args, **(kwargs or {}))
            computes = not func.is_view and not any(word in func.name() for word in ("empty", "set_", "_unsafe_view"))
            if func.namespace == "aten" and computes:
                calls.append((func.overloadpacket.__name__, args))
            return super().__torch_dispatch__(func, types, args, kwargs)

    with Record():
        run()
    return calls


def matmul_flops(calls, dtype=None):
    operands = [args[:2] if "add" not in name else args[1:3] for name, args in calls if name.rstrip("_").endswith("mm")]
    return sum(2 * left.numel() * right.shape[-1] for left, right in operands if dtype in (None, left.dtype))


@contextmanager
def guarded_memory():
    """Fail an interpreted kernel that reaches outside its arguments, or points a masked lane before their start.

    Ascend has been seen to touch the memory of masked lanes at negative offsets.
    """
    run, extents = Launch.run, []

    def run_guarded(launch):
        storages = [value.untyped_storage() for value in launch.arguments if isinstance(value, torch.Tensor)]
        extents[:] = [(storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in storages]
        run(launch)

    def check(access):
        active = access.addresses[access.active]
        if active.size:
            lowest, highest = int(access.addresses.min()), int(active.max()) + access.item_bytes
            assert any(start <= lowest and highest <= end for start, end in extents), "access outside every argument"

    with mock.patch.object(Launch, "run", run_guarded), watch_accesses(check):
        yield


@contextmanager
def only_last_tasks():
    """Give each task a program of its own, and interpret just the last program, which has the largest offsets."""
    from triton.runtime.interpreter import interpreter_builder as builder

    def run_last(launch):
        set_size, set_index = builder.set_grid_dim, builder.set_grid_idx
        with (
            mock.patch.object(builder, "set_grid_dim", lambda *_: set_size(launch.programs, 1, 1)),
            mock.patch.object(builder, "set_grid_idx", lambda *_: set_index(launch.programs - 1, 0, 0)),
        ):
            replace(launch, programs=1).run()

    with simulate(Simulation(replace(CHIPS["cpu"], vector_cores=2**30, cube_cores=2**30), on_launch=run_last)):
        yield
