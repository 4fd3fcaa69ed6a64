"""One operator on one back end, against the reference."""

import functools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from hp_ops._cli.environment import load_torch_npu
from hp_ops._conformance.cases import Draw, all_suites
from hp_ops._conformance.compare import errors, evaluate, expected_results, with_leaves
from hp_ops._core.operator import explain_backend


@dataclass
class Trial:
    operator: str
    backend: str
    dtype: str
    status: str = "ok"  # or wrong, crashed, refused (every case), unavailable (its library is missing)
    detail: str = ""
    errors: dict[str, float | None] = field(default_factory=dict)  # the worst of each case; None is not finite
    refused: dict[str, str] = field(default_factory=dict)
    tolerance: float | None = None
    timed_case: str | None = None
    milliseconds: float | None = None  # forward and backward


def milliseconds(step: Callable[[], object], device: torch.device) -> float:
    """The best of up to five runs, within about a second."""
    times: list[float] = []
    while len(times) < 5 and sum(times) < 1.0:
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        step()
        torch.get_device_module(device).synchronize()
        times.append(time.perf_counter() - start)
    return 1000 * min(times)


def run_trial(trial: Trial, device_name: str, full: bool) -> Trial:
    """Fill in `trial`. `full` takes every conformance case and a real model's size; otherwise just the first case."""
    load_torch_npu()
    device, dtype = torch.device(device_name), getattr(torch, trial.dtype)
    suite = next(suite for suite in all_suites() if suite.operator == trial.operator)
    function = functools.partial(suite.function, backend=trial.backend)
    cases = dict(suite.cases) if full else dict([next(iter(suite.cases.items()))])
    if full and device.type != "cpu":  # the interpreter would take hours
        cases["model size"] = suite.workload
    trial.tolerance = suite.tolerance(dtype, device.type)
    timed: dict[str, Any] = {}
    wrong = []
    for name, case in cases.items():
        arguments = case(Draw(dtype, device))
        try:
            # With gradients, because some kernels have limits in their backward alone.
            explain_backend(suite.function, **with_leaves(arguments), backend=trial.backend)
        except ImportError as error:
            trial.status, trial.detail = "unavailable", str(error)
            return trial
        except ValueError as error:
            trial.refused[name] = str(error)
            continue
        found = errors(evaluate(function, arguments), expected_results(suite, arguments))
        result, worst = max(found.items(), key=lambda item: item[1])
        trial.errors[name] = worst if math.isfinite(worst) else None
        if worst > trial.tolerance:
            wrong.append(f"{result} in {name!r} is off by {worst:.1e}")
        if not timed or name == "model size":
            trial.timed_case, timed = name, arguments
    if not timed:
        trial.status, trial.detail = "refused", next(iter(trial.refused.values()))
        return trial
    trial.milliseconds = milliseconds(lambda: evaluate(function, timed, gradient=torch.ones_like), device)
    if wrong:
        trial.status, trial.detail = "wrong", "; ".join(wrong)
    return trial
