import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from ops_support import DEVICE

import hp_ops
from hp_ops._core.chips import CHIPS, ascend_chip
from hp_ops._core.simulation import Simulation, simulate

X, WEIGHT = torch.ones(2, 8), torch.ones(8)


def run_python(code):
    inherited = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run([sys.executable, "-c", code], env=inherited, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def no_vendor_library():
    with mock.patch.dict(sys.modules, torch_npu=None, omni_training_custom_ops=None):
        yield


def test_auto_takes_torch_on_a_cpu_and_explains_every_other():
    choice = hp_ops.explain_backend(hp_ops.rms_norm, X, WEIGHT)
    assert choice.backend == "torch"
    assert set(choice.passed_over) == {"eager", "triton", "ascendc", "ascendc_bundled", "fla", "omni"}
    assert choice.passed_over["triton"] == "auto never takes it on cpu"


@pytest.mark.usefixtures("no_vendor_library")
@pytest.mark.parametrize("chip", ["910b3", "cuda"])
def test_auto_moves_on_from_what_is_missing_or_refuses(chip):
    with simulate(Simulation(CHIPS[chip], dry_run=True)):
        assert hp_ops.explain_backend(hp_ops.rms_norm, X, WEIGHT).backend == "triton"
        choice = hp_ops.explain_backend(hp_ops.rms_norm, X.double(), WEIGHT)
    assert choice.backend == "torch"
    assert "float64" in choice.passed_over["triton"]


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"unknown backend 'Triton'.*auto, eager, torch, triton"):
        hp_ops.rms_norm(X, WEIGHT, backend="Triton")


def test_a_named_back_end_never_falls_back():
    with pytest.raises(ValueError, match="rms_norm has no ascendc_bundled kernel"):
        hp_ops.rms_norm(X, WEIGHT, backend="ascendc_bundled")


def test_a_missing_library_says_what_to_install_and_chains_the_cause():
    with mock.patch.dict(sys.modules, triton=None), pytest.raises(ImportError, match="Install triton") as raised:
        hp_ops.rms_norm(X, WEIGHT, backend="triton")
    assert isinstance(raised.value.__cause__, ImportError)


def test_forward_mode_is_refused_and_not_taken_for_zero():
    with pytest.raises(ValueError, match="no forward-mode derivative"):
        torch.func.jvp(lambda x: hp_ops.rms_norm(x, WEIGHT), (X,), (X,))


def test_a_kernels_own_error_passes_through():
    error = ImportError("raised by the kernel")
    with mock.patch("hp_ops._core.launch.Launch.run", side_effect=error), pytest.raises(ImportError) as raised:
        hp_ops.rms_norm(X.to(DEVICE), WEIGHT.to(DEVICE), backend="triton")
    assert raised.value is error


def test_explain_backend_takes_only_our_operators_and_checks_their_arguments():
    with pytest.raises(TypeError, match="one of hp_ops' operators"):
        hp_ops.explain_backend(torch.nn.functional.rms_norm, X, [8])
    with pytest.raises(ValueError, match="weight"):
        hp_ops.explain_backend(hp_ops.rms_norm, X, WEIGHT[:3])


def test_importing_loads_no_triton_and_cpu_tensors_are_told_of_the_interpreter():
    output = run_python(
        """
import os, sys, torch, hp_ops
print([name for name in ("triton", "torch_npu", "transformers", "cann_ops_transformer") if name in sys.modules])
import triton
os.environ["TRITON_INTERPRET"] = "1"  # too late
try:
    hp_ops.rms_norm(torch.ones(2, 8), None, backend="triton")
except ValueError as error:
    print(error)
"""
    )
    assert output.startswith("[]\n")
    assert "set TRITON_INTERPRET=1 in the environment before Triton is imported" in output


def test_auto_compiles_to_one_graph_at_changing_lengths():
    compiled = torch.compile(lambda x: hp_ops.rms_norm(x, WEIGHT), fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (3, 5):
        x = torch.randn(rows, 8)
        torch.testing.assert_close(compiled(x), torch.nn.functional.rms_norm(x, [8], WEIGHT, 1e-6))


@pytest.mark.parametrize(
    ("name", "generation", "cores"),
    [
        ("Ascend910B3", "A2", 40),
        ("Ascend910B2C", "A2", 48),
        ("Ascend910_9382", "A3", 48),
        ("Ascend950PR_9599", "950", 72),
        ("Ascend910B1", "A2", 40),
        ("Ascend910B", "unknown", 40),  # a first-generation 910
        ("Ascend310P3", "unknown", 40),
        ("", "unknown", 40),
    ],
)
def test_a_device_name_gives_its_chip(name, generation, cores):
    chip = ascend_chip(SimpleNamespace(name=name))
    assert (chip.generation, chip.vector_cores) == (generation, cores)
    assert ascend_chip(SimpleNamespace(name=name, vector_core_num=6, cube_core_num=3)).vector_cores == 6
