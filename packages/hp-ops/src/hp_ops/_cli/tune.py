"""`hp-ops tune`: time each operator's back ends and tilings on this device, and store the winners for `auto`."""

import json
import math
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, replace

import torch

from hp_ops._cli.check import TRIAL_SECONDS
from hp_ops._cli.environment import Environment
from hp_ops._cli.isolation import Crash, Worker
from hp_ops._cli.timing import Timing, run_timing
from hp_ops._core.backends import auto_order
from hp_ops._core.operator import OPERATORS
from hp_ops._core.text import one_line
from hp_ops._core.tuning import DEFAULT_TILING, Tuning, store, tilings_for, tuning_of, tuning_path

_LEAST_GAIN = 0.05  # A smaller gain over the default may be the clock's noise.
_WIDTH = max(map(len, OPERATORS)) + 2


def _planned(operators: Sequence[str], also: Sequence[str], device_type: str) -> Iterator[Timing]:
    """Each operator's back ends in `auto`'s own order. One that has no choice to make is left out."""
    for name in operators:
        backends = [
            each for each in dict.fromkeys((*auto_order(device_type), *also)) if OPERATORS[name].has_backend(each)
        ]
        for backend in backends if len(backends) > 1 else ():
            for tiling in tilings_for(device_type) if backend == "triton" else [DEFAULT_TILING]:
                yield Timing(name, backend, tiling)


def _winner(times: Mapping[str, float]) -> str | None:
    """The fastest key, if it clearly beats the first, which is the default."""
    if not times:
        return None
    best, default = min(times, key=times.__getitem__), next(iter(times.values()))
    return best if times[best] < (1 - _LEAST_GAIN) * default else None


def _with_kernels(operators: Iterable[str]) -> list[str]:
    """A composite operator has no kernels of its own, so its steps stand for it."""
    return [*dict.fromkeys(step for name in operators for step in OPERATORS[name].steps or [name])]


def _without(operators: Collection[str], tuning: Tuning) -> Tuning:
    folders = {OPERATORS[name].folder for name in operators}
    return Tuning(
        {name: backend for name, backend in tuning.backends.items() if name not in operators},
        {folder: tiling for folder, tiling in tuning.tilings.items() if folder not in folders},
    )


def choose_winners(timings: Sequence[Timing], earlier: Tuning) -> Tuning:
    """What was found earlier stays for the operators that were not timed now, or that failed on every back end."""
    operators = dict.fromkeys(timing.operator for timing in timings if timing.fault is None)
    folders = dict.fromkeys(OPERATORS[name].folder for name in operators)
    tuning = _without(operators, earlier)
    triton = [timing for timing in timings if timing.backend == "triton"]
    runs = {timing.operator for timing in triton if timing.tiling == DEFAULT_TILING and timing.fault is None}
    for folder in folders:
        totals: dict[str, float] = {}
        for timing in triton:
            if timing.operator in runs and OPERATORS[timing.operator].folder == folder:
                totals[timing.tiling] = totals.get(timing.tiling, 0) + (timing.milliseconds or math.inf)
        if (tiling := _winner(totals)) is not None:
            tuning.tilings[folder] = tiling
    for name in operators:
        tiling = tuning.tilings.get(OPERATORS[name].folder, DEFAULT_TILING)
        own = [
            each for each in timings if each.operator == name and (each.backend != "triton" or each.tiling == tiling)
        ]
        if (backend := _winner({each.backend: each.milliseconds for each in own if each.milliseconds})) is not None:
            tuning.backends[name] = backend
    return tuning


def _columns(operator: str, backend: str, tiling: str, result: str) -> str:
    return f"{operator:{_WIDTH}}{backend:17}{tiling:25}{result}"


def tune(
    environment: Environment,
    operators: Sequence[str],
    also: Sequence[str],
    dtype: str,
    tokens: int | None,
    as_json: bool,
) -> int:
    device = torch.device(environment.device)
    tokens = tokens or (1024 if device.type == "cpu" else 8192)
    progress = sys.stderr if as_json else sys.stdout
    print(_columns("operator", "backend", "tiling", "ms, forward and backward"), file=progress)
    timings = []
    with closing(Worker(TRIAL_SECONDS)) as worker:
        for planned in _planned(_with_kernels(operators or sorted(OPERATORS)), also, device.type):
            try:
                timing = worker.run(run_timing, planned, environment.device, dtype, tokens)
            except Crash as crash:
                timing = replace(planned, fault=str(crash))
            result = (
                f"{timing.milliseconds:.3f}" if timing.fault is None else f"left out: {one_line(timing.fault)[:200]}"
            )
            tiling = timing.tiling if timing.backend == "triton" else "-"
            print(_columns(timing.operator, timing.backend, tiling, result), file=progress, flush=True)
            timings.append(timing)
    tuning = choose_winners(timings, tuning_of(device))
    lines = [f"auto tries {backend} first for {name}." for name, backend in tuning.backends.items()]
    lines += [f"The kernels of {folder.rpartition('.')[2]} take {tiling}." for folder, tiling in tuning.tilings.items()]
    path = store(tuning, device)
    failed = sorted({each.operator for each in timings} - {each.operator for each in timings if each.fault is None})
    if failed:
        lines.append(f"No back end could be timed for {', '.join(failed)}.")
    if not timings:
        lines.append(f"Nothing was timed, because on {device} auto has only one back end for each operator.")
    print("", *lines or ["Nothing beats the defaults."], f"Stored in {path}", sep="\n", file=progress)
    if as_json:
        report = {"schema": 1, "environment": asdict(environment), "dtype": dtype, "tokens": tokens, "path": str(path)}
        print(json.dumps({**report, **asdict(tuning), "results": [asdict(timing) for timing in timings]}, indent=2))
    return 1 if failed else 0


def forget(environment: Environment, operators: Sequence[str], as_json: bool) -> int:
    device, tuning = torch.device(environment.device), Tuning()
    if operators:
        store(tuning := _without(_with_kernels(operators), tuning_of(device)), device)
    else:
        tuning_path(device).unlink(missing_ok=True)
    if as_json:
        report = {"schema": 1, "environment": asdict(environment), "path": str(tuning_path(device))}
        print(json.dumps({**report, **asdict(tuning)}, indent=2))
    else:
        print(f"On {environment.device}, auto has its defaults again for {', '.join(operators) or 'every operator'}.")
    return 0
