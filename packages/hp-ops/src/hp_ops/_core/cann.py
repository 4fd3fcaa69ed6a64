"""The CANN releases that hp supports, and the Python packages that go with each."""

import functools
import os
import re
from dataclasses import dataclass
from pathlib import Path

from hp_ops._core.simulation import current_simulation


@dataclass(frozen=True)
class Release:
    cann: str
    torch_npu: str  # The version that the pin files name.
    triton_ascend: str | None  # None if Huawei pairs no triton-ascend 3.2 with this CANN.
    numpy: str
    other_torch_npu: tuple[str, ...]  # Other torch_npu versions that were published for this CANN, earliest first.
    other_triton_ascend: tuple[str, ...] = ()  # Other triton-ascend versions that trainers ship with this CANN.

    @property
    def torch(self) -> str:
        return torch_for(self.torch_npu)

    def torch_npu_for(self, torch: str) -> str | None:
        """The first torch_npu that was published for this CANN and that version of torch."""
        return next((each for each in (self.torch_npu, *self.other_torch_npu) if torch_for(each) == torch), None)

    def accepts_torch_npu(self, version: str) -> bool:
        releases = [RELEASES[cann] for cann in _INTERCHANGEABLE] if self.cann in _INTERCHANGEABLE else [self]
        return any(version in (release.torch_npu, *release.other_torch_npu) for release in releases)

    def accepts_triton_ascend(self, version: str) -> bool:
        """A post-release or a development build counts as the release whose number it has."""
        return ".".join(version.split(".")[:3]) in (self.triton_ascend, *self.other_triton_ascend)

    @property
    def pins(self) -> dict[str, str]:
        pins = {
            "torch": self.torch,
            "torch-npu": self.torch_npu,
            "triton-ascend": self.triton_ascend,
            "numpy": self.numpy,
        }
        return {name: version for name, version in pins.items() if version is not None}


# These come from the compatibility tables and release tags of torch_npu, and from Triton-Ascend's table. Its
# interpreter needs numpy 1.
RELEASES = {
    release.cann: release
    for release in (
        Release(
            "8.5.0", "2.7.1.post2", "3.2.0", "1.26.4",
            ("2.8.0.post2", "2.9.0", "2.7.1.post3", "2.8.0.post3", "2.9.0.post1"),
            other_triton_ascend=("3.2.1",),
        ),
        Release(
            "9.0.0", "2.7.1.post4", "3.2.1", "1.26.4",
            ("2.8.0.post4", "2.9.0.post2", "2.9.1", "2.10.0",
             "2.7.1.post6", "2.8.0.post5", "2.9.0.post4", "2.10.0.post2"),
        ),
        Release(
            "9.1.0", "2.7.1.post8", "3.2.2", "1.26.4",
            ("2.9.0.post6", "2.10.0.post4", "2.11.0", "2.12.0",
             "2.7.1.post10", "2.9.0.post8", "2.10.0.post6", "2.11.0.post2", "2.12.0.post2"),
            other_triton_ascend=("3.2.1",),
        ),
        Release(
            "9.2.0", "2.13.0", None, "1.26.4",
            ("2.7.1.post11", "2.9.0.post9", "2.10.0.post7", "2.11.0.post3", "2.12.0.post3", "2.14.0"),
        ),
    )
}  # fmt: skip
# torch_npu's release notes mark its builds for each of these as compatible with the other two, and trainers mix them.
_INTERCHANGEABLE = ("8.5.0", "9.0.0", "9.1.0")
DEFAULT_RELEASE = "9.0.0"


def torch_for(torch_npu: str) -> str:
    return torch_npu.partition(".post")[0]


def version_key(version: str) -> tuple[int, ...]:
    """The major and minor numbers, on which the limits of vendor kernels depend.

    "9.1.0-beta.3" and "9.1.1" both give (9, 1).
    """
    return tuple(int(part) for part in re.findall(r"\d+", version)[:2])


def release_of(cann: str) -> Release | None:
    return next((release for release in RELEASES.values() if version_key(release.cann) == version_key(cann)), None)


def cann_home() -> Path | None:
    """CANN's folder, from the environment variables that its `set_env.sh` sets, or None."""
    home = os.environ.get("ASCEND_HOME_PATH") or os.environ.get("ASCEND_TOOLKIT_HOME")
    return Path(home) if home and Path(home).is_dir() else None


def installed_cann() -> str | None:
    home = cann_home()
    return None if home is None else _read_version(home)


@functools.cache
def _read_version(home: Path) -> str | None:
    for pattern in ("ascend_*_install.info", "*/ascend_*_install.info"):
        for record in sorted(home.glob(pattern)):
            text = record.read_text(encoding="utf-8-sig", errors="replace")
            if match := re.search(r"""^\s*version\s*=\s*["']?(\d[\w.+-]*)""", text, re.MULTILINE | re.IGNORECASE):
                return match[1]
    return None


def cann_in_force() -> str:
    """The CANN release whose limits apply: the simulated one, or else the installed one, or else the default."""
    simulation = current_simulation()
    return (simulation.cann if simulation is not None else None) or installed_cann() or DEFAULT_RELEASE
