"""What is installed, and whether it is a set that works together."""

import base64
import contextlib
import hashlib
import importlib.metadata
import importlib.util
import platform
from dataclasses import dataclass

import torch

from hp_ops._core import cann
from hp_ops._core.chips import detect_chip
from hp_ops._core.libraries import require, triton_ascend_compiler_problem

_DISTRIBUTIONS = (
    "hp-eager", "hp-ops", "hp-modules", "hp-census", "hp-omni-compat", "torch", "torch-npu", "triton", "triton-ascend",
    "numpy", "transformers", "cann-ops-transformer", "omni-training-custom-ops",
)  # fmt: skip
_REINSTALL_TRITON = "Run `pip uninstall triton triton-ascend`, then install triton-ascend again."


@dataclass(frozen=True)
class Environment:
    python: str
    platform: str
    packages: dict[str, str]  # only those installed
    cann: str | None
    device: str
    chip: str
    torch_npu_error: str | None = None
    triton_overwritten: bool = False
    triton_compiler_error: str | None = None
    unknown_chip: bool = False
    torch_built_for: str | None = None  # another vendor's accelerator


def load_torch_npu() -> str | None:
    """Import torch_npu if it is there, which is what gives torch the device. Returns what went wrong."""
    if importlib.util.find_spec("torch_npu") is not None:
        try:
            require("torch_npu", "Source CANN's set_env.sh in this shell, and check the pairing of versions.")
        except ImportError as error:
            return str(error)
    return None


def _default_device() -> str:
    return next(
        (kind for kind in ("npu", "cuda") if hasattr(torch, kind) and getattr(torch, kind).is_available()), "cpu"
    )


def _torch_built_for() -> str | None:
    libraries = {"cuda": "CUDA", "hip": "ROCm", "xpu": "XPU"}
    return next((name for library, name in libraries.items() if getattr(torch.version, library, None)), None)


def _usable_device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"device {name!r} cannot be used: {str(error).splitlines()[0]}") from error


def _triton_overwritten() -> bool:
    """Whether a file that both distributions install is no longer triton-ascend's."""
    for file in importlib.metadata.files("triton-ascend") or ():
        if file.as_posix() == "triton/__init__.py" and file.hash is not None:
            try:
                digest = hashlib.new(file.hash.mode, file.read_binary()).digest()
            except FileNotFoundError:  # uninstalling triton took it along
                return True
            return base64.urlsafe_b64encode(digest).decode().rstrip("=") != file.hash.value
    return False


def inspect_environment(device_name: str | None) -> Environment:
    packages = {}
    for name in _DISTRIBUTIONS:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            packages[name] = importlib.metadata.version(name)
    torch_npu_error = load_torch_npu()
    device = _usable_device(device_name or _default_device())
    chip = detect_chip(device)
    return Environment(
        python=platform.python_version(),
        platform=f"{platform.system()} {platform.machine()}",
        packages=packages,
        cann=cann.installed_cann(),
        device=str(device),
        chip=chip.name,
        torch_npu_error=torch_npu_error,
        triton_overwritten="triton-ascend" in packages and _triton_overwritten(),
        triton_compiler_error=triton_ascend_compiler_problem() if "triton-ascend" in packages else None,
        unknown_chip=chip.generation == "unknown",
        torch_built_for=_torch_built_for(),
    )


def _triton_problems(environment: Environment, versions: dict[str, str]) -> list[str]:
    ascend = versions.get("triton-ascend")
    if ascend is None:
        has_only_upstream = "triton" in versions and "torch-npu" in versions
        return ["triton is installed in place of triton-ascend, and cannot run on an NPU."] if has_only_upstream else []
    problems = [environment.triton_compiler_error] if environment.triton_compiler_error else []
    if cann.version_key(ascend) > (3, 2):
        problems.append(
            f"hp's kernels have not been compiled with triton-ascend {ascend}, only with 3.2. "
            "Run `hp-ops check --backend triton` before you rely on them."
        )
    # From 3.2.1 on, triton-ascend itself depends on triton, so as to be installed after it.
    if "triton" in versions and (ascend.startswith("3.2.0") or environment.triton_overwritten):
        problems.append(
            f"Both triton and triton-ascend are installed, and they write the same files. {_REINSTALL_TRITON}"
        )
    elif environment.triton_overwritten:
        problems.append(f"triton-ascend's files were replaced or removed. {_REINSTALL_TRITON}")
    if ascend.startswith("3.2.0") and cann.version_key(versions.get("numpy", "1")) >= (2,):
        problems.append(f"triton-ascend {ascend} needs numpy 1.26, not {versions['numpy']}.")
    return problems


def _import_problems(environment: Environment, versions: dict[str, str]) -> list[str]:
    if "torch-npu" in versions and environment.torch_built_for is not None:
        # This is the first thing that torch_npu checks, so its own error would only repeat it.
        return [
            f"This torch is built for {environment.torch_built_for}, and torch_npu refuses to load beside that. "
            f"Install torch=={cann.torch_for(versions['torch-npu'])}+cpu from PyTorch's CPU index."
        ]
    return [environment.torch_npu_error] if environment.torch_npu_error else []


def _pairing_problems(environment: Environment, versions: dict[str, str]) -> list[str]:
    torch_npu, ascend = versions.get("torch-npu"), versions.get("triton-ascend")
    problems = _import_problems(environment, versions)
    if torch_npu is not None and cann.torch_for(torch_npu) != versions.get("torch"):
        problems.append(f"torch_npu {torch_npu} needs torch {cann.torch_for(torch_npu)}, not {versions.get('torch')}.")
    if environment.cann is None:
        no_cann = "torch_npu is installed, but no CANN was found under ASCEND_HOME_PATH. Source CANN's set_env.sh."
        return problems if torch_npu is None else [*problems, no_cann]
    release = cann.release_of(environment.cann)
    if release is None:
        return [*problems, f"CANN {environment.cann} is not supported; these are: {', '.join(cann.RELEASES)}."]
    if torch_npu is None or not release.accepts_torch_npu(torch_npu):
        paired = release.torch_npu_for(versions.get("torch", "")) or release.torch_npu
        problems.append(f"CANN {environment.cann} goes with torch_npu {paired}, not {torch_npu or 'none'}.")
    if ascend is not None and cann.version_key(ascend) <= (3, 2) and not release.accepts_triton_ascend(ascend):
        paired = f"triton-ascend {release.triton_ascend}" if release.triton_ascend else "no triton-ascend 3.2"
        problems.append(f"CANN {environment.cann} goes with {paired}, not {ascend}.")
    return problems


def find_problems(environment: Environment) -> list[str]:
    versions = {name: version.partition("+")[0] for name, version in environment.packages.items()}
    problems = _pairing_problems(environment, versions) + _triton_problems(environment, versions)
    if environment.unknown_chip:
        problems.append(
            f"The {environment.chip} is not an Ascend A2, A3 or 950, so it gets no kernel that is for certain chips "
            "only. Run `hp-ops check` before you rely on the others."
        )
    return problems
