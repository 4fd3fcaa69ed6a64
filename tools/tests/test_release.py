import json
import subprocess
import sys

import pytest
from packaging.requirements import Requirement

from hp_ops._cli.environment import Environment, find_problems
from hp_ops._core.cann import RELEASES
from tools.release import PINNED_SETS, PINS, build_release, pin_text


def test_the_pin_files_are_those_of_the_table():
    expected = {f"{name}.txt": pin_text(release) for name, release in PINNED_SETS.items()}
    assert {file.name: file.read_text() for file in PINS.iterdir()} == expected


@pytest.mark.parametrize("release", PINNED_SETS.values(), ids=PINNED_SETS)
def test_doctor_accepts_every_pinned_set(release):
    assert find_problems(Environment("3.11", "Linux", release.pins, release.cann, "cpu", "cpu")) == []


def test_a_release_holds_five_wheels_and_installs_them_by_file(tmp_path):
    folder = build_release(RELEASES["9.0.0"], tmp_path)
    lines = (folder / "requirements.txt").read_text().splitlines()
    wheels = [line for line in lines if line.startswith("./")]
    assert [wheel.split("-")[0] for wheel in wheels] == [
        f"./hp_{name}" for name in ("census", "eager", "modules", "omni_compat", "ops")
    ]
    assert all((folder / wheel).is_file() for wheel in wheels)
    assert "torch-npu==2.7.1.post4" in lines
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize("release", RELEASES.values(), ids=RELEASES)
def test_torch_and_torch_npu_exist_and_accept_each_other(release):
    """On aarch64, which Ascend servers mostly are."""
    target = ["--platform=manylinux_2_28_aarch64", "--python-version=3.11", "--only-binary=:all:", "--target=unused"]
    pins = [f"{name}=={release.pins[name]}" for name in ("torch", "torch-npu")]
    command = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--dry-run",
        "--quiet",
        "--no-deps",
        "--report=-",
        *target,
        *pins,
    ]
    report = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    torch, torch_npu = sorted((item["metadata"] for item in report["install"]), key=lambda metadata: metadata["name"])
    (wanted,) = [wanted for wanted in map(Requirement, torch_npu["requires_dist"]) if wanted.name == "torch"]
    assert torch["version"] in wanted.specifier
