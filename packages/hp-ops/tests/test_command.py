import json
import os
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
from planted_trials import run_planted_trial

from hp_ops._cli.environment import Environment, find_problems, inspect_environment
from hp_ops._cli.isolation import Crash, Worker
from hp_ops._cli.main import main
from hp_ops._core import cann
from hp_ops._core.chips import ascend_chip
from hp_ops._core.operator import OPERATORS

pytestmark = pytest.mark.stack_independent


def problems(cann_version, overwritten=False, **packages):
    packages = {name.replace("_", "-"): version for name, version in packages.items()}
    return find_problems(Environment("3.11", "Linux", packages, cann_version, "cpu", "cpu", None, overwritten))


@pytest.mark.parametrize("release", cann.RELEASES.values(), ids=cann.RELEASES)
def test_each_pinned_set_is_supported(release):
    assert problems(release.cann, **{**release.pins, "torch": f"{release.torch}+cpu"}) == []


# CANN, torch_npu and triton-ascend, from each project's requirements, Dockerfile or installation guide.
SHIPPED_STACKS = {
    "vllm-ascend 0.13.0": ("8.5.0", "2.8.0.post2", "3.2.0"),
    "vllm-ascend 0.18.0": ("8.5.1", "2.9.0.post1+git4c901a4", "3.2.0.dev20260322"),
    "vllm-ascend 0.19.1rc1": ("8.5.1", "2.9.0", "3.2.0"),
    "vllm-ascend 0.22.1rc1": ("9.0.0", "2.10.0", "3.2.1"),
    "vllm-ascend 0.23.0rc1": ("9.0.1", "2.10.0.post2", "3.2.1"),
    "vllm-ascend 0.23.0, and verl on it": ("9.1.0", "2.10.0.post4", "3.2.2"),
    "Liger": ("9.1.0", "2.9.0", "3.2.2"),
    "LLaMA-Factory": ("9.1.0", "2.10.0.post2", "3.2.1"),
    "ms-swift": ("9.1.0", "2.10.0.post4", "3.2.1"),
    "verl 0.8.0": ("9.0.0", "2.9.0.post2", "3.2.1"),
    "verl with SGLang": ("8.5.0", "2.8.0.post2", "3.2.1"),
}


@pytest.mark.parametrize(("cann_version", "torch_npu", "triton_ascend"), SHIPPED_STACKS.values(), ids=SHIPPED_STACKS)
def test_each_stack_that_a_trainer_ships_is_supported(cann_version, torch_npu, triton_ascend):
    beside = {} if triton_ascend.startswith("3.2.0") else {"triton": "3.5.0"}
    torch = f"{torch_npu.partition('.post')[0]}+cpu"
    assert problems(cann_version, torch=torch, torch_npu=torch_npu, triton_ascend=triton_ascend, **beside) == []


@pytest.mark.parametrize("torch_npu", ["2.7.1.post6", "2.8.0.post5", "2.9.0.post4", "2.9.1", "2.10.0.post2"])
def test_the_later_builds_of_torch_npu_for_cann_9_0_are_supported(torch_npu):
    assert problems("9.0.1", torch=torch_npu.partition(".post")[0], torch_npu=torch_npu) == []


def test_a_post_release_of_triton_ascend_counts_as_its_release():
    assert problems("9.1.0", **cann.RELEASES["9.1.0"].pins | {"triton-ascend": "3.2.2.post2"}) == []


@pytest.mark.parametrize(("library", "name"), [("cuda", "CUDA"), ("hip", "ROCm")])
def test_doctor_names_a_gpu_build_of_torch_beside_torch_npu(library, name, monkeypatch):
    conflict = "torch_npu could not be imported (Two accelerators cannot be used at the same time). Source set_env.sh."
    monkeypatch.setattr("torch.version.cuda", None)
    monkeypatch.setattr(f"torch.version.{library}", "13.0")
    monkeypatch.setattr("hp_ops._cli.environment.load_torch_npu", lambda: conflict)
    found = inspect_environment("cpu")
    found = replace(found, packages=cann.RELEASES["9.2.0"].pins, cann="9.2.0", triton_compiler_error=None)
    (problem,) = find_problems(found)
    assert f"built for {name}" in problem
    assert "torch==2.13.0+cpu" in problem
    assert find_problems(replace(found, packages={"torch": "2.13.0"}, cann=None, torch_npu_error=None)) == []


@pytest.mark.parametrize(
    ("cann_version", "changes", "expected"),
    [
        ("8.5.0", {"triton": "3.3.1"}, "Both triton and triton-ascend"),
        ("8.5.0", {"numpy": "2.4.0"}, "needs numpy 1.26"),
        ("8.5.0", {"torch": "2.8.0"}, "needs torch 2.7.1, not 2.8.0"),
        ("8.5.0", {"torch-npu": "2.7.1.post11"}, "goes with torch_npu 2.7.1.post2"),
        ("8.5.0", {"torch": "2.9.0", "torch-npu": "2.9.0.post9"}, "goes with torch_npu 2.9.0,"),
        ("8.5.0", {"torch": "2.15.0", "torch-npu": "2.15.0.post1"}, "goes with torch_npu 2.7.1.post2"),
        ("8.5.1", {"triton-ascend": "3.2.2"}, "goes with triton-ascend 3.2.0"),
        ("8.5.0", {"triton-ascend": "3.6.0.post4", "triton": "3.6.0"}, "not been compiled with triton-ascend 3.6.0"),
        ("9.3.0", {"torch": "2.15.0", "torch-npu": "2.15.0.post1"}, "CANN 9.3.0 is not supported"),
        ("8.3.RC1", {}, "CANN 8.3.RC1 is not supported"),
        (None, {}, "set_env.sh"),
    ],
)
def test_each_common_fault_is_named(cann_version, changes, expected):
    (problem,) = problems(cann_version, **cann.RELEASES["8.5.0"].pins | changes)
    assert expected in problem


def test_later_triton_ascend_needs_triton_beside_it_but_not_over_it():
    packages = cann.RELEASES["9.0.0"].pins | {"triton": "3.5.0"}
    assert problems("9.0.0", **packages) == []
    assert "Both triton and triton-ascend" in problems("9.0.0", overwritten=True, **packages)[0]


@pytest.mark.parametrize("record", ["package_name=x\nversion=9.1.0-beta.3\n", '\ufeffVersion = "9.1.0-beta.3"\r\n'])
def test_the_installed_cann_is_read_from_its_record(tmp_path, monkeypatch, record):
    (tmp_path / "aarch64-linux").mkdir()
    (tmp_path / "aarch64-linux/ascend_toolkit_install.info").write_bytes(record.encode())
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path))
    assert cann.installed_cann() == cann.cann_in_force() == "9.1.0-beta.3"
    assert cann.release_of(cann.installed_cann()).cann == "9.1.0"


def test_doctor_gives_every_operator_a_back_end(capsys):
    main(["doctor", "--device", "cpu", "--json"])
    report = json.loads(capsys.readouterr().out)
    assert {name: choice["backend"] for name, choice in report["operators"].items()} == dict.fromkeys(
        OPERATORS, "torch"
    )
    assert "torch" in report["environment"]["packages"]


def test_doctor_says_when_it_does_not_know_the_chip(capsys):
    with mock.patch("hp_ops._cli.environment.detect_chip", return_value=ascend_chip(SimpleNamespace(name="Ascend960"))):
        assert main(["doctor", "--device", "cpu"]) == 1
    assert "The 960 is not an Ascend A2, A3 or 950" in capsys.readouterr().out


def test_doctor_outlives_a_torch_npu_that_breaks_importing_torch(tmp_path):
    (tmp_path / "torch_npu.py").write_text("raise ImportError('libhccl.so: cannot open shared object file')")
    record = tmp_path / "torch_npu-2.7.1.post2.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: torch_npu\nVersion: 2.7.1.post2\n")
    (record / "entry_points.txt").write_text("[torch.backends]\ntorch_npu = torch_npu:_autoload\n")
    done = subprocess.run(
        [sys.executable, "-c", "import sys, _hp_ops_command; sys.exit(_hp_ops_command.main())", "doctor"],
        env={**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, "Traceback" in done.stderr) == (1, False)
    assert "libhccl.so" in done.stdout
    assert "rms_norm" in done.stdout


def test_a_device_that_is_not_there_gets_one_line(capsys):
    assert main(["check", "--device", "nonesuch"]) == 2
    assert capsys.readouterr().err.count("\n") == 1


def test_check_runs_every_host_back_end(capsys):
    assert main(["check", "--operator", "rms_norm", "--dtype", "FP32", "--json"]) == 0
    results = [result for result in json.loads(capsys.readouterr().out)["results"] if result["status"] == "ok"]
    assert [result["backend"] for result in results][:3] == ["eager", "torch", "triton"]
    assert all(0 < result["errors"]["typical"] < 1e-5 and result["milliseconds"] > 0 for result in results)


def test_check_reports_broken_kernels_and_runs_the_rest(capsys):
    operators = [f"--operator={name}" for name in ("rms_norm", "silu_mul", "rotary_mul", "swiglu")]
    with mock.patch("hp_ops._cli.check.run_trial", run_planted_trial):
        assert main(["check", "--device=cpu", "--backend=torch", *operators]) == 1
    died, raised, wrong, sound = capsys.readouterr().out.splitlines()[1:5]
    assert "crashed  the process died: Killed" in died
    assert "crashed  RuntimeError: aicore ?[2Jfault" in raised
    assert "wrong  d x in 'typical'" in wrong
    assert sound.endswith(" ok")


def test_a_job_that_hangs_is_given_up():
    with closing(Worker(timeout=0.1)) as worker, pytest.raises(Crash, match="no answer"):
        worker.run(time.sleep, 600)
