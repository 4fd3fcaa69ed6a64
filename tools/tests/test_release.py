import functools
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


def test_every_set_up_to_cann_9_1_has_triton_ascend():
    without = {release.cann for release in PINNED_SETS.values() if "triton-ascend==" not in pin_text(release)}
    assert without == {"9.2.0"}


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


@functools.cache
def requirements_on_pypi(name, version, machine):
    target = [f"--platform=manylinux_2_28_{machine}", "--python-version=3.11", "--only-binary=:all:", "--target=unused"]
    command = [sys.executable, "-m", "pip", "install", "--dry-run", "--quiet", "--no-deps", "--report=-", *target]
    report = json.loads(subprocess.run([*command, f"{name}=={version}"], check=True, stdout=subprocess.PIPE).stdout)
    return applying_to(machine, report["install"][0]["metadata"]["requires_dist"])


def applying_to(machine, lines):
    platform = {"platform_system": "Linux", "platform_machine": machine, "extra": ""}
    requirements = [Requirement(line) for line in lines if not line.startswith("#")]
    return {each.name: each for each in requirements if each.marker is None or each.marker.evaluate(platform)}


@pytest.mark.parametrize("release", RELEASES.values(), ids=RELEASES)
@pytest.mark.parametrize("machine", ["aarch64", "x86_64"])
def test_the_pinned_torch_is_one_that_torch_npu_accepts_and_is_not_for_cuda(release, machine):
    (pin,) = applying_to(machine, pin_text(release).splitlines())["torch"].specifier
    assert pin.version in requirements_on_pypi("torch-npu", release.torch_npu, machine)["torch"].specifier
    if not pin.version.endswith("+cpu"):
        assert not [name for name in requirements_on_pypi("torch", pin.version, machine) if name.startswith("nvidia")]
