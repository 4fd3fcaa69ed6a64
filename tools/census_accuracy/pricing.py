"""Prices the published runs. Those that differ only in their schedule share a trace, as a search's layouts do."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from hp_census._census import from_config
from hp_census._cost.step import StepTimer
from hp_census._inputs.devices import GIB
from hp_census._run import Runner
from hp_census._schedule.compose import compose
from hp_census._search.profiles import Profiles

HERE = Path(__file__).parent
_TRACED_WITH = ("device", "seq_len", "dtype", "precision", "plan", "lora", "fsdp_units")


class Priced(NamedTuple):
    run: dict[str, Any]  # A line of a .jsonl file: the keywords of `census`, what was measured, and the source.
    seconds: float
    peak_gib: float
    fits: bool

    @property
    def time_error(self) -> float:
        return float(self.seconds / self.run["seconds"] - 1)

    @property
    def peak_error(self) -> float:
        return float(self.peak_gib / self.run["peak_gib"] - 1)


def read_runs(name: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (HERE / f"{name}.jsonl").read_text().splitlines()]


def price(runs: list[dict[str, Any]]) -> Iterator[Priced]:
    """Runs that can share a trace must follow each other, because only one model's traces are kept."""
    models, shared = json.loads((HERE / "models.json").read_text()), None
    for run in runs:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(models[run["model"]]))
            source, job = from_config(folder, run["options"], {}, False, lambda stage: None)
        job.check()
        if shared != (shared := (run["model"], *(getattr(job, name) for name in _TRACED_WITH))):
            runner = Runner(source, lambda stage: None)
            profiles = Profiles(runner, runner.outline(job).is_tied)
        profile = profiles.of(job, run["name"])
        peak = max(rank.peak for rank in compose(profile, job))
        fits = peak <= job.device.safe_peak(job.capacity or 0)
        yield Priced(run, StepTimer(job.speeds).time(profile, job).seconds, peak / GIB, fits)
