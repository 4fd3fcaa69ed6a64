"""Who is measured on what, in which order."""

import importlib.util
import os
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from hp_ops._cli.isolation import Crash, Worker
from tools.bench import measures, models, operators
from tools.bench.measures import Figures
from tools.bench.peers import PACKAGES
from tools.bench.workload import Job

PARTS = ("time", "memory", "traffic")
_ANYWHERE = ("reference", "compiled", "transformers", "torch", "stock", "fused")
_KERNELS = ("triton", "liger", "fla")
_VENDORS = ("ascendc", "omni")
CONTENDERS = (*_ANYWHERE, operators.ASCEND_TILES, *_KERNELS, *_VENDORS)
_TURNS, _FEWEST_TURNS, _SUBJECT_SECONDS = 5, 3, 10.0


@dataclass
class Row:
    part: str
    subject: str
    contender: str
    figures: Figures = field(default_factory=dict)
    problem: str | None = None


@dataclass(frozen=True)
class Settings:
    device: str
    parts: Sequence[str]
    subjects: Sequence[str]
    contenders: Sequence[str]
    tokens: int | None
    traffic_tokens: int
    timeout: float


class _Team:
    """A process for each contender: peers patch Transformers' globals, and a faulty kernel takes its device down."""

    def __init__(self, settings: Settings, folder: Path) -> None:
        self._settings, self._folder = settings, folder
        self.workers: dict[str, Worker] = defaultdict(lambda: Worker(settings.timeout))

    def ask(self, measure: Callable[..., Figures], job: Job, *arguments: Any, worker: str = "") -> Figures | str:
        package = PACKAGES.get(job.contender)
        if package is not None and importlib.util.find_spec(package) is None:
            return f"absent: {package} is not installed"
        try:
            return self.workers[worker or job.contender].run(measures.take, measure, job, *arguments)
        except Crash as crash:
            return f"failed: {' '.join(str(crash).split())[:200]}"

    def checked(self, measure: Callable[..., Figures], job: Job) -> Figures | str:
        """Take a measure that compares with the reference's results, which are computed once for all."""
        path = self._folder / f"{job.subject}-{job.dtype}.pt"
        if not path.exists():
            judge = "stock" if job.subject in models.MODELS else "reference"
            outcome = self.ask(measures.write_expected, replace(job, contender=judge), path, worker=judge)
            if isinstance(outcome, str):
                return outcome if outcome.startswith("absent") else f"unchecked, as the {judge} {outcome}"
        return self.ask(measure, job, path)

    def jobs(self, subject: str, among: Sequence[str], dtype: torch.dtype, tokens: int | None) -> list[Job]:
        return [
            Job(subject, contender, self._settings.device, dtype, tokens)
            for contender in among
            if contender in self._settings.contenders
            if (
                contender in models.CONTENDERS if subject in models.MODELS else operators.takes_part(subject, contender)
            )
        ]

    def dismiss(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            if job.device != "cpu":
                self.ask(measures.release, job)
        for path in self._folder.iterdir():
            path.unlink()

    def close(self) -> None:
        """End the processes. New ones start when they are asked for."""
        while self.workers:
            self.workers.popitem()[1].close()


@contextmanager
def _team(settings: Settings, *, interpret: bool) -> Iterator[_Team]:
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, TRITON_INTERPRET=str(int(interpret))):
        team = _Team(settings, Path(folder))
        try:
            yield team
        finally:
            team.close()


def _row(part: str, job: Job, *outcomes: Figures | str) -> Row:
    problem = next((outcome for outcome in outcomes if isinstance(outcome, str)), None)
    figures = {name: value for outcome in outcomes if not isinstance(outcome, str) for name, value in outcome.items()}
    print(f"{part} {job.subject} {job.contender}: {problem or figures}", file=sys.stderr, flush=True)
    return Row(part, job.subject, job.contender, {} if problem else figures, problem)


def _time_in_turns(team: _Team, outcomes: dict[Job, Figures | str]) -> None:
    """Add each checked contender's best time. Taking turns spreads a drift in the machine's speed over all."""
    start = time.monotonic()
    for turn in range(_TURNS):
        if turn >= _FEWEST_TURNS and time.monotonic() - start > _SUBJECT_SECONDS:
            break
        for job, best in outcomes.items():
            if not isinstance(best, str):
                timed = team.ask(measures.turn, job)
                if isinstance(timed, str):
                    outcomes[job] = timed
                else:
                    best["milliseconds"] = min(timed["milliseconds"], best.get("milliseconds", float("inf")))


def _on_device(settings: Settings) -> Iterator[Row]:
    kind = torch.device(settings.device).type
    among = _ANYWHERE + (_KERNELS if kind != "cpu" else ()) + (_VENDORS if kind == "npu" else ())
    with _team(settings, interpret=False) as team:
        bandwidth: Figures | str = {}
        if kind != "cpu" and "time" in settings.parts:
            bandwidth = team.ask(measures.copy_bandwidth, Job("copy", "torch", settings.device, torch.float32, None))
        for subject in settings.subjects:
            jobs = team.jobs(subject, among, torch.bfloat16, settings.tokens)
            if "time" in settings.parts and jobs:
                # Few CPUs multiply matrices quickly in bf16.
                wide = kind == "cpu" and subject in models.MODELS
                timed = [replace(job, dtype=torch.float32) for job in jobs] if wide else jobs
                outcomes = {job: team.checked(measures.check, job) for job in timed}
                _time_in_turns(team, outcomes)
                limits = []
                if subject in operators.SUITES and kind != "cpu":
                    limits = [bandwidth, team.ask(measures.floor, replace(jobs[0], contender="torch"))]
                yield from (_row("time", job, outcome, *limits) for job, outcome in outcomes.items())
            if "memory" in settings.parts:
                yield from (_row("memory", job, team.ask(measures.memory, job)) for job in jobs)
            team.dismiss(jobs)
            if kind == "cpu" and "time" in settings.parts:
                team.close()  # a heap that earlier subjects have grown would spare some contenders their page faults


def _in_interpreter(settings: Settings) -> Iterator[Row]:
    with _team(replace(settings, device="cpu"), interpret=True) as team:
        for subject in settings.subjects:
            if "memory" in settings.parts and settings.device == "cpu":
                for job in team.jobs(subject, _KERNELS, torch.bfloat16, settings.tokens):
                    yield _row("memory", job, team.ask(measures.memory_without_launches, job))
            if "traffic" in settings.parts and subject in operators.SUITES and operators.takes_part(subject, "triton"):
                jobs = team.jobs(subject, ("triton", operators.ASCEND_TILES), torch.bfloat16, settings.traffic_tokens)
                # The interpreter's bf16 arithmetic is wrong for the peers' kernels, and fp16 has the same size.
                jobs += team.jobs(subject, ("liger", "fla"), torch.float16, settings.traffic_tokens)
                floor = team.ask(measures.floor, replace(jobs[0], contender="reference")) if jobs else {}
                yield from (_row("traffic", job, team.checked(measures.traffic, job), floor) for job in jobs)
                team.dismiss(jobs)


def run(settings: Settings) -> Iterator[Row]:
    if {"time", "memory"} & set(settings.parts):
        yield from _on_device(settings)
    yield from _in_interpreter(settings)
