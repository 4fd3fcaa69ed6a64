import functools
import json
import subprocess
import sys

import pytest
from packaging.requirements import Requirement

from hp_ops._cli.environment import Environment, find_problems
from hp_ops._core.cann import RELEASES
from tools.release import PACKAGES, PINNED_SETS, PINS, ROOT, build_release, check_changelog, pin_text, with_needs


def test_the_pin_files_are_those_of_the_table():
    expected = {f"{name}.txt": pin_text(release) for name, release in PINNED_SETS.items()}
    assert {file.name: file.read_text() for file in PINS.iterdir()} == expected


@pytest.mark.parametrize("release", PINNED_SETS.values(), ids=PINNED_SETS)
def test_doctor_accepts_every_pinned_set(release):
    assert find_problems(Environment("3.11", "Linux", release.pins, release.cann, "cpu", "cpu")) == []


def test_every_set_up_to_cann_9_1_has_triton_ascend():
    without = {release.cann for release in PINNED_SETS.values() if "triton-ascend==" not in pin_text(release)}
    assert without == {"9.2.0"}


@pytest.mark.exhaustive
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


def test_a_package_is_released_with_only_what_it_needs(tmp_path):
    folder = build_release(RELEASES["8.5.0"], tmp_path, "hp-ops")
    lines = (folder / "requirements.txt").read_text().splitlines()
    wheels = sorted(folder.glob("*.whl"))
    assert [wheel.name.split("-")[0] for wheel in wheels] == ["hp_eager", "hp_ops"]
    assert lines == [*(PINS / "cann-8.5.0.txt").read_text().splitlines(), *(f"./{wheel.name}" for wheel in wheels)]
    assert folder.name == f"hp-ops-{wheels[1].name.split('-')[1]}-cann-8.5.0"
    assert (folder / "hp-ops-CHANGELOG.md").is_file()
    assert with_needs(ROOT, ["hp-census"]) == ["hp-census"]
    assert with_needs(ROOT, ["hp-modules"]) == ["hp-eager", "hp-modules", "hp-ops"]


@pytest.mark.parametrize("package", PACKAGES)
def test_each_changelog_starts_with_the_packages_version(package, tmp_path):
    check_changelog(ROOT, package)
    folder = tmp_path / "packages" / package
    folder.mkdir(parents=True)
    (folder / "pyproject.toml").write_text('[project]\nversion = "9.9"\n')
    (folder / "CHANGELOG.md").write_text((ROOT / "packages" / package / "CHANGELOG.md").read_text())
    with pytest.raises(ValueError, match=r"is at 9\.9, but its CHANGELOG"):
        build_release(RELEASES["9.0.0"], tmp_path / "dist", package, tmp_path)
    assert not (tmp_path / "dist").exists()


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
