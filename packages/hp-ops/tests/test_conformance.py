from unittest import mock

import pytest
import torch
from conformance import Conformance, CustomOpConformance, typical
from ops_support import DEVICE, INTERPRETING, SUITES, assert_close, guarded_memory, on_backend, only_last_tasks
from torch._subclasses.fake_tensor import FakeTensorMode

import hp_ops
from hp_ops._conformance.cases import Draw
from hp_ops._conformance.compare import evaluate, expected_results, is_floating
from hp_ops._conformance.launches import planned_launches
from hp_ops._core import tiling
from hp_ops._core.chips import CHIPS
from hp_ops._core.kernel_op import ExpandKernelOps
from hp_ops._core.operator import OPERATORS
from hp_ops._core.simulation import Simulation, simulate


def test_every_public_operator_has_a_suite():
    assert set(SUITES) == set(OPERATORS) == set(hp_ops.__all__) - {"BackendChoice", "explain_backend"}


class TestEager(Conformance):
    backend = "eager"
    exhaustive = ("test_a_second_derivative_is_right_or_an_error",)


class TestTorch(CustomOpConformance):
    backend = "torch"
    test_saves_what_the_torch_back_end_saves = None

    def test_float64_stays_float64(self, suite):
        arguments = {name: value.double() if is_floating(value) else value for name, value in typical(suite).items()}
        assert_close(evaluate(on_backend(suite, "torch"), arguments), expected_results(suite, arguments), 1e-10)

    def test_tiles_of_a_few_elements(self, suite):
        with mock.patch.multiple(tiling, _HOST_TILE=100, _ACCELERATOR_TILE=100):
            self.check(suite, typical(suite))

    @pytest.mark.parametrize("chip", [pytest.param("cpu", marks=pytest.mark.exhaustive), "910b3"])
    def test_a_dry_run_reads_no_value(self, suite, chip):
        """As the census runs it."""
        for case in suite.cases.values():
            with simulate(Simulation(CHIPS[chip], dry_run=True)), FakeTensorMode(), ExpandKernelOps():
                arguments = case(Draw(torch.bfloat16, values=False))
                assert evaluate(on_backend(suite, "torch"), arguments, gradient=torch.ones_like)


class TestThroughTheDispatcher(Conformance):
    """The classes beside this one make plain calls, which bypass the custom ops."""

    backend = "torch"
    # These never reach an op.
    test_invalid_arguments_are_named_before_any_launch = None
    test_a_tensor_on_another_device_is_named = None
    test_takes_the_arguments_of_the_reference = None

    @pytest.fixture(autouse=True)
    def _no_plain_calls(self, monkeypatch):
        monkeypatch.setattr("hp_ops._core.kernel_op.is_plain_call", lambda tensors: False)


class TestTriton(CustomOpConformance):
    backend = "triton"
    # These test mostly the code around the kernels, which TestTorch runs too.
    exhaustive = (
        "test_autocast",
        "test_both_routes_give_and_save_the_same",
        "test_compiles_to_one_graph",
        "test_opcheck",
        "test_selective_checkpointing_can_keep_our_outputs",
    )

    @pytest.fixture(autouse=True)
    def _guard(self):
        with guarded_memory():
            yield

    def test_float64_is_refused(self, suite):
        with pytest.raises(ValueError, match="float64"):
            suite.function(**typical(suite, torch.float64), backend="triton")

    @pytest.mark.parametrize("chip", ["950", "cuda"] if DEVICE == "cpu" else ["cpu"])
    def test_tiles_of_other_chips(self, suite, chip):
        with simulate(Simulation(CHIPS[chip])):
            self.check(suite, typical(suite))

    def test_model_sizes_launch_at_most_one_program_a_core(self, suite):
        chip = CHIPS["910b3"]
        grids = [
            launch.programs
            for case in suite.model_sizes.values()
            for launch in planned_launches(suite, case, chip, torch.bfloat16)
        ]
        assert 0 < max(grids) <= chip.vector_cores

    @pytest.mark.skipif(not INTERPRETING, reason="addresses are watched in the interpreter")
    @pytest.mark.filterwarnings("ignore::RuntimeWarning")  # arithmetic on unfilled memory
    def test_offsets_beyond_32_bits(self, suite, huge):
        """An offset that wrapped around lands before its tensor, where the guard stops it."""
        torch._C._set_deterministic_algorithms(False)  # unfilled pages are never mapped
        arguments = suite.huge[huge](Draw(torch.bfloat16, values=False))
        with only_last_tasks():
            results = evaluate(
                on_backend(suite, "triton"),
                arguments,
                frozen=suite.frozen_when_huge,
                gradient=lambda output: output.new_empty(output.shape),
            )
        tensors = [value for value in (*arguments.values(), *results.values()) if isinstance(value, torch.Tensor)]
        assert max(tensor.numel() for tensor in tensors) > 2**31
