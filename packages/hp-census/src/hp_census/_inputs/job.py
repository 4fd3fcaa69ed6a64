"""The settings of a job. Nothing here imports torch, so a mistake in a flag is reported at once."""

import functools
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hp_census._errors import CensusError
from hp_census._inputs import parsing
from hp_census._inputs.devices import DEVICES, Device

DTYPES = ("bfloat16", "float16", "float32")
BACKENDS = ("auto", "eager", "torch", "triton", "ascendc", "ascendc_bundled", "omni")
RECOMPUTE = ("none", "selective", "full")
OPTIMIZERS = ("adamw", "muon", "sgd", "none")
FITS = ("seq-len", "batch-size", "devices")
MOST_TOKENS = 1 << 24
MOST_BATCH_TOKENS = 1 << 26  # The input ids take real memory on this computer.
MOST_ROWS = 1 << 16
MOST_RANKS = 1 << 14
_DTYPE_ALIASES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32", "float": "float32"}


@dataclass(frozen=True)
class Plan:
    """Which modules to replace: `fused`, `none`, or those that the file at `path` lists."""

    name: str
    path: Path | None = None


STOCK = Plan("none")


@dataclass(frozen=True)
class Job:
    """One training set-up, without the model. The fields are the flags of `hp-census`."""

    seq_len: int = 4096
    batch_size: int = 1
    dtype: str = "bfloat16"
    plan: Plan = Plan("fused")
    backend: str = "auto"
    device: Device = DEVICES["910b3"]
    cann: str | None = None
    memory: int | None = None
    recompute: str = "none"
    optimizer: str = "adamw"
    lora: int | None = None
    fsdp: int = 1
    tp: int = 1
    # These two are FSDP's mixed-precision policy, which only a train.yaml sets.
    gather_dtype: str | None = None
    reduce_dtype: str | None = None
    notes: tuple[str, ...] = field(default=(), compare=False)

    @property
    def capacity(self) -> int | None:
        return self.memory or self.device.memory()


def read_setting(setting: str, value: object, origin: str | None = None) -> Any:
    """Parse and check the value of one of `Job`'s fields. An error names `origin`, which defaults to the flag."""
    return _READERS[setting](origin or f"--{setting.replace('_', '-')}", value)


def _dtype(name: str, value: object) -> str:
    return parsing.choice(name, str(value).removeprefix("torch."), DTYPES, _DTYPE_ALIASES)


def _device(name: str, value: object) -> Device:
    text = re.sub(r"^ascend[ _-]?", "", str(value).strip().lower())
    return DEVICES[parsing.choice(name, text, DEVICES, {"npu": "910b3", "910b": "910b3", "a3": "910c", "gpu": "cuda"})]


def _cann(name: str, value: object) -> str:
    if not re.fullmatch(r"\d{1,3}\.\d{1,3}(\.[\w.-]{1,30})?", str(value).strip()):
        raise CensusError(f"{name} must be a CANN release such as 9.0.0 or 8.3.RC1, not {parsing.shown(value)}")
    return str(value).strip()


def _plan(name: str, value: object) -> Plan:
    if str(value).strip().lower() in ("fused", "none"):
        return Plan(str(value).strip().lower())
    if not isinstance(value, str | os.PathLike) or not os.path.exists(os.path.expanduser(value)):
        raise CensusError(f"{name} must be fused, none or a file, and there is no file {parsing.shown(str(value))}")
    return Plan(str(value), Path(value).expanduser())


_READERS: dict[str, Callable[[str, object], Any]] = {
    "seq_len": functools.partial(parsing.count, most=MOST_TOKENS),
    "batch_size": functools.partial(parsing.count, most=MOST_ROWS),
    "lora": functools.partial(parsing.count, most=MOST_ROWS),
    "fsdp": functools.partial(parsing.count, most=MOST_RANKS),
    "tp": functools.partial(parsing.count, most=MOST_RANKS),
    "memory": parsing.size,
    "dtype": _dtype,
    "gather_dtype": _dtype,
    "reduce_dtype": _dtype,
    "device": _device,
    "cann": _cann,
    "plan": _plan,
    "backend": functools.partial(parsing.choice, choices=BACKENDS),
    "optimizer": functools.partial(parsing.choice, choices=OPTIMIZERS),
    # YAML reads a bare `off` as false.
    "recompute": functools.partial(parsing.choice, choices=RECOMPUTE, aliases={"off": "none", "false": "none"}),
    "fit": functools.partial(parsing.choice, choices=FITS, aliases={"seq_len": "seq-len", "batch_size": "batch-size"}),
}
