"""Builds what an NPU owner installs for one CANN release: one package or all five, with pinned requirements."""

import argparse
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from hp_ops._core.cann import RELEASES, Release, version_key
from tools.lowest_versions import ROOT, build_wheel, needs_of, project_of

PINS = ROOT / "tools/pins"
PACKAGES = sorted(project.parent.name for project in ROOT.glob("packages/*/pyproject.toml"))
# Most Ascend trainers use one of these, so each CANN has a set for them beside its main one.
TRAINERS_TORCH = ("2.9", "2.10")
# PyPI's torch is a CUDA build, beside which torch_npu refuses to load: on x86, and from this version on aarch64 too.
_CUDA_ON_AARCH64 = (2, 11)


def _pinned_sets() -> dict[str, Release]:
    """By the name of the pin file, without its suffix."""
    sets = {}
    for cann, release in RELEASES.items():
        sets[f"cann-{cann}"] = release
        for torch in TRAINERS_TORCH:
            torch_npu = release.torch_npu_for(f"{torch}.0")
            if torch_npu is not None:
                sets[f"cann-{cann}-torch-{torch}"] = replace(release, torch_npu=torch_npu)
    return sets


PINNED_SETS = _pinned_sets()


def _torch_pins(version: str) -> list[str]:
    if version_key(version) >= _CUDA_ON_AARCH64:
        return [f"torch=={version}+cpu"]
    return [f'torch=={version}+cpu; platform_machine == "x86_64"', f'torch=={version}; platform_machine != "x86_64"']


def pin_text(release: Release) -> str:
    lines = [f"# The packages that go with CANN {release.cann}. Written by `python -m tools.release --write-pins`."]
    lines.append("# A `+cpu` build of torch comes from PyTorch's CPU index: see docs/install.md.")
    if release.triton_ascend is None:
        lines.append("# No triton-ascend 3.2 goes with this CANN: operators run on Huawei's kernels and on torch.")
    elif release.triton_ascend != "3.2.0":
        lines.append("# This triton-ascend comes from that project's own index: see docs/install.md.")
    lines += _torch_pins(release.torch)
    lines += [f"{name}=={version}" for name, version in release.pins.items() if name != "torch"]
    if release.triton_ascend is not None:
        lines.append("pybind11")  # triton-ascend imports it without declaring it
    return "\n".join(lines) + "\n"


def with_needs(root: Path, packages: Sequence[str]) -> list[str]:
    """These packages, and all of ours that they need."""
    needs = [need.name for package in packages for need in needs_of(root, package)]
    return sorted({*packages, *(with_needs(root, needs) if needs else ())})


def check_changelog(root: Path, package: str) -> None:
    version = project_of(root, package)["version"]
    lines = (root / "packages" / package / "CHANGELOG.md").read_text(encoding="utf-8").splitlines()
    if next((line for line in lines if line.startswith("## ")), None) != f"## {version}":
        raise ValueError(f"{package} is at {version}, but its CHANGELOG.md does not start with that version")


def build_release(release: Release, destination: Path, package: str | None = None, root: Path = ROOT) -> Path:
    """The folder for one package, or for all. It replaces an earlier build only once the new one is whole."""
    packages = PACKAGES if package is None else with_needs(root, [package])
    for each in packages:
        check_changelog(root, each)
    pins = next(name for name, pinned in PINNED_SETS.items() if pinned == release)
    folder = destination / (pins if package is None else f"{package}-{project_of(root, package)['version']}-{pins}")
    destination.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=destination) as scratch:
        staged = Path(scratch, folder.name)
        for each in packages:
            build_wheel(root / "packages" / each, staged)
            shutil.copy(root / "packages" / each / "CHANGELOG.md", staged / f"{each}-CHANGELOG.md")
        # By file name: the packages' names are not on PyPI, and must never be looked up there.
        wheels = "".join(f"./{wheel.name}\n" for wheel in sorted(staged.glob("*.whl")))
        (staged / "requirements.txt").write_text(pin_text(release) + wheels)
        shutil.rmtree(folder, ignore_errors=True)
        staged.rename(folder)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.release", description=__doc__)
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument("cann", nargs="?", choices=[name.removeprefix("cann-") for name in PINNED_SETS])
    action.add_argument("--write-pins", action="store_true", help="rewrite tools/pins from the table of releases")
    parser.add_argument("--package", choices=PACKAGES, help="build only this one, with those of ours that it needs")
    options = parser.parse_args()
    if options.write_pins:
        for name, release in PINNED_SETS.items():
            (PINS / f"{name}.txt").write_text(pin_text(release))
    else:
        try:
            folder = build_release(PINNED_SETS[f"cann-{options.cann}"], ROOT / "dist", options.package)
        except ValueError as error:
            parser.error(str(error))
        print(f"Built {folder.relative_to(ROOT)}. In that folder: pip install -r requirements.txt")


if __name__ == "__main__":
    main()
