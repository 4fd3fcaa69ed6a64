"""The options that are no settings of the job: where to read it from, and what to ask about it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hp_census._errors import CensusError
from hp_census._inputs import parsing
from hp_census._inputs.options import SWITCH, Kind, choice, number, section

TRAINERS = ("hyperparallel", "llamafactory", "ms-swift", "trl", "torchrun")
_source, _answer = section("source"), section("answer")
_FLAG = Kind(parsing.boolean, action="store_true")
_FILE = Kind(lambda name, value: os.fspath(value) or None, "FILE")
_FITS = choice("seq-len", "batch-size", "devices", seq_len="seq-len", batch_size="batch-size")
_TRAINER = choice(*TRAINERS, swift="ms-swift", ms_swift="ms-swift", **{"llama-factory": "llamafactory"})
_SECONDS = number(0.000001, 1_000_000, "SECONDS")


def _changes(name: str, value: object) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise CensusError(f'set must be a dict, as in {{"num_hidden_layers": 4}}, not a {type(value).__name__}')
    return value


def _target(name: str, value: Any) -> str:
    """An empty name comes from a shell variable that is not set, and must not pass for success."""
    if not os.fspath(value):
        raise CensusError(f"{name} needs the name of a file")
    return str(os.fspath(value))


_TARGET = Kind(_target, "FILE")


@dataclass(frozen=True)
class Request:
    set: Mapping[str, Any] | None = _source(
        None, Kind(_changes, "KEY=VALUE", "append"), "change the config; repeatable"
    )
    config: str | None = _source(None, _FILE._replace(metavar="MODEL"), "in place of the one that a job's file names")
    trust_remote_code: bool = _source(False, _FLAG, "run the code that the config's auto_map names")
    deepspeed: str | None = _source(None, _FILE, "read ZeRO's settings from this JSON")
    accelerate: str | None = _source(None, _FILE, "read the ranks and their sharding from this accelerate config")

    compare: bool = _answer(False, _FLAG, "show the stock model, and on an NPU the vendor plan, beside the plan")
    fit: str | None = _answer(None, _FITS, "find the longest, the largest or the fewest that fit")
    search: bool = _answer(False, _FLAG, "find the fastest layouts that fit on --world-size ranks")
    remedy: bool = _answer(True, SWITCH, "find the cheapest change for a job that does not fit")
    trainer: str | None = _answer(None, _TRAINER, "price and search with this trainer's defaults and limits")
    write: str | None = _answer(None, _TARGET, "write the job, with its best layout or its remedy, for its trainer")
    overwrite: bool = _answer(False, _FLAG, "let --write replace files that exist")
    measured_step: float | None = _answer(None, _SECONDS, "scale all times so that the job as given takes this long")
