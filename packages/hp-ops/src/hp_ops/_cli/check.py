"""`hp-ops check`: every operator on every back end that this device can use, against the reference."""

import json
import os
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, replace

import torch

from hp_ops._cli.environment import Environment, find_problems
from hp_ops._cli.isolation import Crash, Worker
from hp_ops._cli.trial import Trial, run_trial
from hp_ops._core.backends import names
from hp_ops._core.operator import OPERATORS
from hp_ops._core.text import one_line

# The first launch of each kernel compiles it, which on Ascend takes many seconds.
TRIAL_SECONDS = 1800
_WIDTH = max(map(len, OPERATORS)) + 2


def _planned(device_type: str, operators: Sequence[str], backends: Sequence[str], dtypes: Sequence[str]) -> list[Trial]:
    candidates = backends or (names() if device_type == "npu" else ("eager", "torch", "triton"))
    return [
        Trial(name, backend, dtype)
        for name in operators or sorted(OPERATORS)
        for backend in candidates
        if OPERATORS[name].has_backend(backend)
        for dtype in dtypes
    ]


def _row(trial: Trial) -> str:
    errors = [float("inf") if error is None else error for error in trial.errors.values()]
    worst = f"{max(errors):.1e}" if errors else "-"
    cases = f"{len(errors)}/{len(errors) + len(trial.refused)}" if errors else "-"
    time = "-" if trial.milliseconds is None else f"{trial.milliseconds:.2f}"
    return _columns(
        trial.operator,
        trial.backend,
        trial.dtype,
        cases,
        worst,
        time,
        f"{trial.status}  {one_line(trial.detail)[:200]}",
    )


def _columns(operator: str, backend: str, dtype: str, cases: str, error: str, time: str, status: str) -> str:
    return f"{operator:{_WIDTH}}{backend:17}{dtype:9}{cases:>6}{error:>9}{time:>10}  {status}".rstrip()


def check(
    environment: Environment,
    operators: Sequence[str],
    backends: Sequence[str],
    dtypes: Sequence[str],
    full: bool,
    as_json: bool,
) -> int:
    device_type = torch.device(environment.device).type
    if device_type == "cpu":
        os.environ.setdefault("TRITON_INTERPRET", "1")  # for the worker
    progress = sys.stderr if as_json else sys.stdout
    print(_columns("operator", "backend", "dtype", "cases", "error", "ms", "status"), file=progress)
    trials = []
    with closing(Worker(TRIAL_SECONDS)) as worker:
        for trial in _planned(device_type, operators, backends, dtypes):
            try:
                trials.append(worker.run(run_trial, trial, environment.device, full or device_type != "cpu"))
            except Crash as crash:
                trials.append(replace(trial, status="crashed", detail=str(crash)))
            print(_row(trials[-1]), file=progress, flush=True)
    counts = Counter(trial.status for trial in trials)
    summary = ", ".join(f"{count} {status}" for status, count in counts.items()) or "Nothing to check"
    print(f"\n{summary} on {environment.device} ({environment.chip}).", file=progress)
    print("error: the worst relative norm error against float64. ms: forward and backward.", file=progress)
    if device_type == "cpu":
        print("Times are for the smallest case, and Triton's are its interpreter's.", file=progress)
    if as_json:
        report = {"schema": 1, "environment": asdict(environment), "problems": find_problems(environment)}
        print(json.dumps({**report, "results": [asdict(trial) for trial in trials]}, indent=2))
    return 1 if counts["wrong"] or counts["crashed"] or not counts["ok"] else 0
