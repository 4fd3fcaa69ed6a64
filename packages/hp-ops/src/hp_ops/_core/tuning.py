"""What `hp-ops tune` found on this machine: the back end that `auto` tries first, and the Triton kernels' tilings."""

import functools
import hashlib
import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import torch

from hp_ops._core.cache_folder import machine_folder
from hp_ops._core.chips import Chip, detect_chip
from hp_ops._core.simulation import current_simulation
from hp_ops._self_check.fingerprint import machine_fingerprint

DEFAULT_TILING = "default"
# Each gives the factors for a tile's size and for the number of programs. Ascend's tiles already fill its buffer, and
# its grids its cores, so it tries only the first three.
_TILINGS = {
    DEFAULT_TILING: (1.0, 1),
    "half tiles": (0.5, 1),
    "quarter tiles": (0.25, 1),
    "double tiles": (2.0, 1),
    "four times the programs": (1.0, 4),
}


@dataclass
class Tuning:
    backends: dict[str, str] = field(default_factory=dict)  # The keys are operators.
    tilings: dict[str, str] = field(default_factory=dict)  # The keys are folders, whose operators share kernels.


_UNTUNED = Tuning()


def tilings_for(device_type: str) -> list[str]:
    return [*_TILINGS] if device_type == "cuda" else [*_TILINGS][:3]


def tuning_of(device: torch.device) -> Tuning:
    """A simulation is of another machine, so it has none."""
    return _UNTUNED if current_simulation() is not None or device.type == "meta" else _stored(device)


def tuned_chip(folder: str, device: torch.device) -> Chip | None:
    """The chip from which this folder's Triton kernels take their tiles, or None for the device's own."""
    tiling = tuning_of(device).tilings.get(folder, DEFAULT_TILING)
    return None if tiling == DEFAULT_TILING else _with_tiling(detect_chip(device), tiling)


@functools.cache
def _with_tiling(chip: Chip, tiling: str) -> Chip:
    scale, programs = _TILINGS[tiling]
    return replace(
        chip, tile_scale=scale, vector_cores=programs * chip.vector_cores, cube_cores=programs * chip.cube_cores
    )


def tuning_path(device: torch.device) -> Path:
    key = hashlib.sha256(machine_fingerprint(detect_chip(device), device).encode()).hexdigest()
    return machine_folder() / "tuning" / f"{key}.json"


@functools.cache
def _stored(device: torch.device) -> Tuning:
    """A damaged file counts as none, since it can only cost time."""
    try:
        # The folder is looked for first, because the fingerprint reads all of hp-ops' source.
        stored = json.loads(tuning_path(device).read_bytes()) if (machine_folder() / "tuning").is_dir() else None
    except (OSError, ValueError, RecursionError):
        stored = None
    match stored:
        case {"backends": dict() as backends, "tilings": dict() as tilings}:
            known = tilings_for(device.type)
            return Tuning(backends, {folder: tiling for folder, tiling in tilings.items() if tiling in known})
    return Tuning()


def store(tuning: Tuning, device: torch.device) -> Path:
    """Raises OSError if the file cannot be written."""
    path = tuning_path(device)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(asdict(tuning), indent=2), encoding="utf-8")
    return partial.replace(path)
