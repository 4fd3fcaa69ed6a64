"""The CANN releases that the contracts can follow, and the version of torch_npu that goes with each."""

import os
import re
from pathlib import Path

Release = tuple[int, int]

TORCH_NPU_VERSIONS: dict[Release, str] = {
    (8, 3): "2.7.1",
    (8, 5): "2.7.1.post2",
    (9, 0): "2.7.1.post4",
    (9, 1): "2.7.1.post8",
    (9, 2): "2.13.0",
}
_DEFAULT = "9.0.0"
_VERSION_LINE = re.compile(r"""^\s*version\s*=\s*["']?(\d[\w.+-]*)""", re.MULTILINE | re.IGNORECASE)


def release_of(cann: str | None) -> Release:
    """The major and minor version of the named CANN release, or else of the installed one, or else of the default."""
    version = (_installed() or _DEFAULT) if cann is None else str(cann)
    match = re.match(r"\s*[vV]?(\d{1,3})\.(\d{1,3})\b", version)
    if match and (release := (int(match[1]), int(match[2]))) in TORCH_NPU_VERSIONS:
        return release
    known = ", ".join(f"{major}.{minor}" for major, minor in TORCH_NPU_VERSIONS)
    which = "the installed CANN" if cann is None else "CANN"
    raise ValueError(f"there are no contracts for {which} {version!r}; name one of {known}")


def _installed() -> str | None:
    home = os.environ.get("ASCEND_HOME_PATH") or os.environ.get("ASCEND_TOOLKIT_HOME")
    if not home:
        return None
    name = "ascend_*_install.info"
    for record in (*sorted(Path(home).glob(name)), *sorted(Path(home).glob(f"*/{name}"))):
        if match := _VERSION_LINE.search(record.read_text(encoding="utf-8-sig", errors="replace")):
            return match[1]
    return None
