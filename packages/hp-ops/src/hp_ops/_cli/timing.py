"""Times one operator on one back end, at a real model's size."""

import functools
import inspect
from dataclasses import dataclass, replace

import torch

from hp_ops._cli.environment import load_torch_npu
from hp_ops._cli.trial import milliseconds
from hp_ops._conformance.cases import Draw, all_suites
from hp_ops._conformance.compare import errors, evaluate, with_leaves
from hp_ops._conformance.layer import Layer
from hp_ops._core.operator import OPERATORS
from hp_ops._core.tuning import DEFAULT_TILING, tuning_of


@dataclass(frozen=True)
class Timing:
    operator: str
    backend: str
    tiling: str = DEFAULT_TILING
    milliseconds: float | None = None  # This is of the forward and the backward. It is None if there is a fault.
    fault: str | None = None


def run_timing(timing: Timing, device_name: str, dtype_name: str, tokens: int) -> Timing:
    """A back end is timed only if `auto` could give it the call, and if it agrees with `torch` at this size."""
    load_torch_npu()
    suite = next(suite for suite in all_suites() if suite.operator == timing.operator)
    case = replace(suite.workload, tokens=tokens) if isinstance(suite.workload, Layer) else suite.workload
    operator, dtype = OPERATORS[timing.operator], getattr(torch, dtype_name)
    device = torch.empty(0, device=device_name).device
    arguments = case(Draw(dtype, device))
    tuning_of(device).tilings[operator.folder] = timing.tiling
    call = inspect.signature(operator.reference).bind(**with_leaves(arguments))
    call.apply_defaults()
    fault = operator.reason_to_pass_over(timing.backend, call.arguments, may_run=True)
    if fault is not None:
        return replace(timing, fault=fault)
    function = functools.partial(suite.function, backend=timing.backend)
    results = evaluate(function, arguments)
    # Rounding may change which keys an indexer lists, so integer results are left to the self-check.
    if timing.backend != "torch" and all(result.is_floating_point() for result in results.values()):
        expected = evaluate(functools.partial(suite.function, backend="torch"), arguments)
        found = errors(results, {name: result.cpu() for name, result in expected.items()})
        name, worst = max(found.items(), key=lambda item: item[1])
        if worst > 2 * suite.tolerance(dtype, device.type):  # Each side may be off by the tolerance.
            return replace(timing, fault=f"{name} differs from torch's by {worst:.1e}")
    del results
    step = functools.partial(evaluate, function, arguments, gradient=torch.ones_like)
    return replace(timing, milliseconds=milliseconds(step, device))
