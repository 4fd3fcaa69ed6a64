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
    torch_npu: str  # the one that is pinned
    triton_ascend: str | None  # None where Huawei has published no pairing
    numpy: str
    other_torch_npu: tuple[str, ...]  # also published for this CANN

    @property
    def torch(self) -> str:
        return torch_for(self.torch_npu)

    @property
    def pins(self) -> dict[str, str]:
        pins = {
            "torch": self.torch,
            "torch-npu": self.torch_npu,
            "triton-ascend": self.triton_ascend,
            "numpy": self.numpy,
        }
        return {name: version for name, version in pins.items() if version is not None}


# From the compatibility tables of torch_npu and Triton-Ascend. Where Triton-Ascend is paired, it is with torch 2.7.1,
# and its interpreter needs numpy 1.
RELEASES = {
    release.cann: release
    for release in (
        Release("8.5.0", "2.7.1.post2", "3.2.0", "1.26.4", ("2.8.0.post2", "2.9.0")),
        Release("9.0.0", "2.7.1.post4", "3.2.1", "1.26.4", ("2.8.0.post4", "2.9.0.post2", "2.10.0")),
        Release(
            "9.1.0", "2.7.1.post8", "3.2.2", "1.26.4",
            ("2.9.0.post6", "2.10.0.post4", "2.11.0", "2.12.0",
             "2.7.1.post10", "2.9.0.post8", "2.10.0.post6", "2.11.0.post2", "2.12.0.post2"),
        ),
        Release(
            "9.2.0", "2.13.0", None, "1.26.4",
            ("2.7.1.post11", "2.9.0.post9", "2.10.0.post7", "2.11.0.post3", "2.12.0.post3", "2.14.0"),
        ),
    )
}  # fmt: skip
DEFAULT_RELEASE = "9.0.0"


def torch_for(torch_npu: str) -> str:
    return torch_npu.partition(".post")[0]


def version_key(version: str) -> tuple[int, ...]:
    """Major and minor, which is what vendor limits go by: "9.1.0-beta.3" and "9.1.1" are both (9, 1)."""
    return tuple(int(part) for part in re.findall(r"\d+", version)[:2])


def release_of(cann: str) -> Release | None:
    return next((release for release in RELEASES.values() if version_key(release.cann) == version_key(cann)), None)


def cann_home() -> Path | None:
    """Where CANN's `set_env.sh` said that it is."""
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
    """The release that vendor limits go by: a simulation's, else the installed one, else the default."""
    simulation = current_simulation()
    return (simulation.cann if simulation is not None else None) or installed_cann() or DEFAULT_RELEASE
