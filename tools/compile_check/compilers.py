"""Huawei's compiler of each CANN release, run through lowering, on-chip memory planning and synchronisation.

The last stage, machine code, is a program of CANN's called hivmc. A script of that name takes its place here, and
keeps the planned module that it is handed.
"""

import os
import re
import subprocess
import sys
import tempfile
import threading
import zipfile
from dataclasses import dataclass
from pathlib import Path

from hp_ops._core.launch import AscendOptions

TARGETS = {"910b3": "Ascend910B3", "910c": "Ascend910_9382", "950": "Ascend950PR_9599"}

# The flag that triton-ascend makes of each option.
_FLAGS = {
    "multibuffer": "enable-auto-multi-buffer",
    "limit_auto_multi_buffer_only_for_local_buffer": "limit-auto-multi-buffer-only-for-local-buffer",
    "set_workspace_multibuffer": "set-workspace-multibuffer",
    "enable_auto_bind_sub_block": "enable-auto-bind-sub-block",
}
_ASSEMBLER = '#!/bin/sh\n[ "$1" != --version ] && cp "$1" planned.mlir\n'
_DUMP = re.compile(r"^// -+// IR Dump [^\n]*\n(.*?^}$)", re.MULTILINE | re.DOTALL)
_fetching = threading.Lock()


@dataclass(frozen=True)
class Compiler:
    version: str  # of ascendnpu-ir
    chips: tuple[str, ...]  # those that it and its triton-ascend support
    # For these it ends by turning operations into library calls. The module before that step is the one to read, since
    # it says which operand is which, and still has the 950's loops as loops.
    lowered_further: tuple[str, ...] = ()
    single_buffered: tuple[str, ...] = ()  # by its triton-ascend's default

    def options(self, chip: str, given: AscendOptions) -> AscendOptions:
        """A launch's options, over triton-ascend's defaults."""
        return {"multibuffer": chip not in self.single_buffered, "enable_auto_bind_sub_block": True, **given}

    def plan(self, linalg: str, chip: str, options: AscendOptions) -> tuple[str | None, str]:
        """The planned module, if the compiler got that far, and its messages."""
        programs = _programs(self.version)
        report = ["--enable-print-memory-allocated-size"] if chip == "950" else []
        if chip in self.lowered_further:
            report.append("--mlir-print-ir-before=convert-hivm-to-std")
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "kernel.mlir").write_text(linalg)
            done = subprocess.run(
                [programs / "bishengir-compile", "kernel.mlir", *flags(chip, options), *report, "-o", "kernel"],
                cwd=folder,
                env={**os.environ, "PATH": f"{programs}{os.pathsep}{os.environ.get('PATH', '')}", "TMPDIR": folder},
                capture_output=True,
                text=True,
                errors="replace",
                check=False,
            )
            messages, handed = done.stdout + _DUMP.sub("", done.stderr), Path(folder, "planned.mlir")
            if not handed.exists():
                return None, messages
            return _DUMP.findall(done.stderr)[-1] if chip in self.lowered_further else handed.read_text(), messages


COMPILERS = {
    "8.5.0": Compiler("1.0.0", ("910b3", "910c")),
    "9.0.0": Compiler("1.1.0", (*TARGETS,), lowered_further=("910b3", "910c"), single_buffered=("950",)),
    "9.1.0": Compiler("1.2.0", (*TARGETS,), lowered_further=(*TARGETS,)),
}


def flags(chip: str, options: AscendOptions) -> list[str]:
    """The flags that triton-ascend gives the compiler for these options."""
    return [
        f"--target={TARGETS[chip]}",
        *(f"--{_FLAGS[name]}={value}" for name, value in options.items()),
        "--enable-hfusion-compile=true",
        "--disable-ffts" if chip == "950" else "--enable-hivm-compile=true",
        "--enable-triton-kernel-compile=true",
    ]


def _programs(version: str) -> Path:
    """The folder that holds this version's programs, fetched and unpacked unless it is in the cache."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hp" / "ascendnpu-ir" / version
    with _fetching:
        if not folder.exists():
            _fetch(version, folder)
    return folder / "bin"


def _fetch(version: str, folder: Path) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as staging:  # so that the cache never holds half a compiler
        command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
        subprocess.run([*command, "--dest", staging, f"ascendnpu-ir=={version}"], check=True)
        (wheel,) = Path(staging).glob("*.whl")
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(staging, [name for name in archive.namelist() if "bishengir-opt" not in name])
        (programs,) = Path(staging).rglob("ascendnpuir/bin")
        for name in ("hivmc", "hivmc-a5"):
            (programs / name).write_text(_ASSEMBLER)
        for program in programs.iterdir():
            program.chmod(0o755)
        try:
            programs.parent.rename(folder)
        except OSError:
            if not folder.exists():  # Otherwise another process has just put the same files there.
                raise
