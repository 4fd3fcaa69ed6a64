"""Compiling the kernels with the user's CANN, and where the results are kept."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

from hp_ops._core.cache_folder import cache_folder
from hp_ops._core.cann import cann_home, installed_cann

_HEADER = Path(__file__).with_name("device.h")
_OPERATORS = Path(__file__).parent.parent / "_ops"
_SOURCE_NAME = "ascendc_bundled_kernels.asc"
# dav-2201 is the core of both Atlas A2 and A3. bisheng links CANN's runtime by itself.
_FLAGS = ("--npu-arch=dav-2201", "-O2", "-fPIC", "-shared")


class BuildError(Exception):
    """`log` is what the compiler printed."""

    def __init__(self, message: str, log: str = "") -> None:
        super().__init__(message)
        self.log = log


def source_of(folder: str) -> Path:
    return _OPERATORS / folder / _SOURCE_NAME


def all_folders() -> list[str]:
    return sorted(source.parent.name for source in _OPERATORS.glob(f"*/{_SOURCE_NAME}"))


def library_of(folder: str) -> Path:
    """Named after all that goes into it, so a build from other sources, flags, CANN or host is never found."""
    inputs = (source_of(folder).read_bytes(), _HEADER.read_bytes(), _FLAGS, installed_cann(), platform.machine())
    return cache_folder() / f"{folder}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]}.so"


def _compiler() -> str:
    home = cann_home()
    if home is None:
        raise BuildError(
            "CANN was not found: ASCEND_HOME_PATH names no folder. Install the CANN toolkit, 8.5.0 or later, "
            "and source its set_env.sh in this shell."
        )
    # CANN's own comes first: there is also a general-purpose compiler of this name.
    folders = [home / "bin", *sorted(home.glob("*/ccec_compiler/bin")), *os.get_exec_path()]
    compiler = shutil.which("bisheng", path=os.pathsep.join(map(str, folders)))
    if compiler is None:
        raise BuildError(
            f"CANN's compiler, bisheng, is neither under {home} nor on PATH. It comes with the CANN toolkit, "
            "not with the runtime-only packages."
        )
    return compiler


def _compile(compiler: str, folder: str, library: Path) -> None:
    command = [compiler, *_FLAGS, f"-I{_HEADER.parent}", str(source_of(folder)), "-o", str(library)]
    result = subprocess.run(
        command, cwd=library.parent, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    )
    if result.returncode != 0 or not library.is_file():
        message = f"bisheng did not build {folder} (exit status {result.returncode}). Nothing was changed."
        raise BuildError(message, f"{shlex.join(command)}\n{result.stdout}")


def build_libraries(on_start: Callable[[str], None]) -> Path:
    """Compile every folder's kernels, and only then put them in place. Returns where they are."""
    compiler, cache = os.path.abspath(_compiler()), cache_folder()
    libraries = {folder: library_of(folder) for folder in all_folders()}
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            for folder, library in libraries.items():
                on_start(folder)
                _compile(compiler, folder, Path(scratch, library.name))
            for library in libraries.values():
                Path(scratch, library.name).replace(library)  # a process that has the old one loaded keeps it
    except OSError as error:
        raise BuildError(f"could not build in {cache} (XDG_CACHE_HOME moves that folder): {error}") from error
    return cache
