"""Builds what an NPU owner installs for one CANN release: the five wheels and their pinned requirements."""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from hp_ops._core.cann import RELEASES, Release

ROOT = Path(__file__).parents[1]
PINS = ROOT / "tools/pins"


def pin_text(release: Release) -> str:
    lines = [f"# The packages that go with CANN {release.cann}. Written by `python -m tools.release --write-pins`."]
    if release.triton_ascend is None:
        lines.append("# No triton-ascend is paired with it: operators run on Huawei's kernels and on torch.")
    elif release.triton_ascend != "3.2.0":
        lines.append("# This triton-ascend comes from that project's own index: see docs/install.md.")
    lines += [f"{name}=={version}" for name, version in release.pins.items()]
    if release.triton_ascend is not None:
        lines.append("pybind11")  # triton-ascend imports it without declaring it
    return "\n".join(lines) + "\n"


def build_wheels(folder: Path) -> list[Path]:
    packages = sorted(str(project.parent) for project in ROOT.glob("packages/*/pyproject.toml"))
    command = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--no-build-isolation"]
    subprocess.run([*command, "--wheel-dir", str(folder), *packages], check=True)
    return sorted(folder.glob("*.whl"))


def build_release(release: Release, destination: Path) -> Path:
    """Replaces an earlier build only once the new one is whole."""
    destination.mkdir(parents=True, exist_ok=True)
    folder = destination / f"cann-{release.cann}"
    with tempfile.TemporaryDirectory(dir=destination) as scratch:
        staged = Path(scratch, folder.name)
        # By file name: the packages' names are not on PyPI, and must never be looked up there.
        wheels = "".join(f"./{wheel.name}\n" for wheel in build_wheels(staged))
        (staged / "requirements.txt").write_text(pin_text(release) + wheels)
        shutil.rmtree(folder, ignore_errors=True)
        staged.rename(folder)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.release", description=__doc__)
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument("cann", nargs="?", choices=list(RELEASES))
    action.add_argument("--write-pins", action="store_true", help="rewrite tools/pins from the table of releases")
    options = parser.parse_args()
    if options.write_pins:
        for release in RELEASES.values():
            (PINS / f"cann-{release.cann}.txt").write_text(pin_text(release))
    else:
        folder = build_release(RELEASES[options.cann], ROOT / "dist")
        print(f"Built {folder.relative_to(ROOT)}. In that folder: pip install -r requirements.txt")


if __name__ == "__main__":
    main()
