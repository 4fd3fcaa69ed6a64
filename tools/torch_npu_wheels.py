"""Facts from the real torch_npu wheels, which are downloaded and read as archives: never installed or imported.

`python -m tools.torch_npu_wheels 9.0.0 npu_rms_norm` prints an op's schemas and what its backward saves.
"""

import argparse
import functools
import os
import re
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import yaml

from hp_ops._core.cann import RELEASES

_SCHEMAS = "torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml"
_BACKWARD_NODES = "torch_npu/include/torch_npu/csrc/aten/Functions.h"
# What is read is the same on every platform, so each host fetches the same file.
_PLATFORM = ("--platform=manylinux_2_28_x86_64", "--python-version=3.11", "--only-binary=:all:")


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hp" / "torch-npu-wheels"


def download(version: str) -> Path:
    """The wheel of this torch_npu version, fetched unless it is in the cache."""
    folder = cache_folder()
    folder.mkdir(parents=True, exist_ok=True)
    cached = next(folder.glob(f"torch_npu-{version}-*.whl"), None)
    if cached is not None:
        return cached
    with tempfile.TemporaryDirectory(dir=folder) as staging:  # so that the cache never holds half a file
        command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", *_PLATFORM, "--dest", staging]
        subprocess.run([*command, f"torch-npu=={version}"], check=True)
        (wheel,) = Path(staging).glob("*.whl")
        return wheel.replace(folder / wheel.name)


@dataclass(frozen=True)
class Wheel:
    version: str
    declarations: Mapping[str, Sequence[str]]  # by op, one for each overload
    saved_by_node: Mapping[str, frozenset[str]]

    def schemas(self, op: str) -> list[torch.FunctionSchema]:
        """One for each overload; none if this release lacks the op."""
        return [torch._C.parse_schema(f"npu::{declaration}") for declaration in self.declarations.get(op, ())]

    def saved(self, op: str) -> frozenset[str] | None:
        """The tensors that autograd keeps, by parameter name or as `result<i>`; None if the op has no derivative."""
        return self.saved_by_node.get(op.title().replace("_", ""))

    def bind(self, op: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> torch.FunctionSchema:
        """The overload that takes this call, as torch's own argument parser decides. TypeError if none does."""
        complaints = []
        for schema in self.schemas(op):
            try:
                torch._C._check_schema_allow_fake_script_object(schema, *args, **kwargs)
            except RuntimeError as error:
                complaints.append(str(error))
            else:
                return schema
        raise TypeError(f"torch_npu {self.version} rejects this call of {op}: {' '.join(complaints) or 'no such op'}")


@functools.cache
def wheel_for(cann: str) -> Wheel:
    """The torch_npu that is pinned for this CANN release."""
    version = RELEASES[cann].torch_npu
    with zipfile.ZipFile(download(version)) as archive:
        sections = yaml.load(archive.read(_SCHEMAS), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        header = archive.read(_BACKWARD_NODES).decode()
    declarations: dict[str, list[str]] = {}
    for entry in sections["custom"]:
        declarations.setdefault(re.split(r"[.(]", entry["func"])[0], []).append(entry["func"])
    nodes = re.findall(r"^struct TORCH_API (\w+)Backward0 :(.*?)^};", header, re.MULTILINE | re.DOTALL)
    saved = {name: frozenset(re.findall(r"SavedVariable>? (\w+)_;", body)) for name, body in nodes}
    return Wheel(version, declarations, saved)


def main() -> None:
    parser = argparse.ArgumentParser(description="Print an op's schemas, and what its backward saves.")
    parser.add_argument("cann", choices=RELEASES)
    parser.add_argument("op")
    options = parser.parse_args()
    wheel = wheel_for(options.cann)
    if options.op not in wheel.declarations:
        sys.exit(f"torch_npu {wheel.version} has no {options.op}")
    saved = wheel.saved(options.op)
    print(*wheel.declarations[options.op], sep="\n")
    print("no derivative" if saved is None else f"saves: {', '.join(sorted(saved))}")


if __name__ == "__main__":
    main()
