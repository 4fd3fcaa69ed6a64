"""Runs a small case on one back end, forward and backward, and compares it with the reference."""

import contextlib
import functools
import math
import random
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import torch

from hp_ops._conformance.cases import Draw, Suite, all_suites
from hp_ops._conformance.compare import Results, errors, evaluate, expected_results
from hp_ops._core.backends import BUILT_IN, OWN_BACKENDS, Refused
from hp_ops._core.device_kind import device_kind
from hp_ops._core.recording import leave_thread_unrecorded
from hp_ops._self_check.cache import PATIENCE, Verdict
from hp_ops._self_check.kind import TOKENS, Arguments, Kind
from hp_ops._self_check.operand import Operand


def run_trial(kind: Kind, backend: str, device: torch.device) -> Verdict:
    """The trial has a thread of its own while the caller waits.

    A new thread has none of the caller's dispatch modes, saved-tensor hooks, transforms, tracers or profilers. So a
    checkpoint counts none of the trial's tensors, and a graph holds none of its calls.
    """
    verdict: Future[Verdict] = Future()
    is_traced = torch._guards.TracingContext.try_get() is not None
    thread = threading.Thread(
        target=lambda: verdict.set_result(_judge(kind, backend, device, is_traced)),
        name="hp-ops self-check",
        daemon=True,
    )
    thread.start()
    thread.join(PATIENCE)
    return verdict.result() if verdict.done() else Verdict(f"it gave no answer in {PATIENCE:g} s")


class _NoBaseline(Exception):
    """The case failed before the back end ran, as on a device that an earlier error has left unusable."""


def _judge(kind: Kind, backend: str, device: torch.device, is_traced: bool) -> Verdict:
    leave_thread_unrecorded()
    try:
        with contextlib.ExitStack() as stack:
            with _as_baseline():
                _prepare_thread(stack, backend, device, is_traced)
            return Verdict(_find_fault(kind, backend, device))
    except _NoBaseline as error:
        return Verdict(f"even without it, the case raised {error}", lasts=False)
    except BaseException as error:  # A compiler's wrapper may even call sys.exit.
        is_passing = isinstance(error, (torch.OutOfMemoryError, MemoryError, OSError)) or "out of memory" in str(error)
        return Verdict(f"it raised {type(error).__name__}: {error}", lasts=not is_passing)


@contextlib.contextmanager
def _as_baseline() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise _NoBaseline(f"{type(error).__name__}: {error}") from error


def _prepare_thread(stack: contextlib.ExitStack, backend: str, device: torch.device, is_traced: bool) -> None:
    accelerators = [] if device.type == "cpu" else [device]
    if accelerators:
        torch.get_device_module(device).set_device(device)
    # The caller may be the device's autograd thread, which could not run our backward while it waits.
    stack.enter_context(torch.autograd.set_multithreading_enabled(False))
    if is_traced:  # The caller holds Dynamo's lock, for which a kernel that is itself compiled would wait.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
    # Our own kernels draw nothing, and putting the state back would also rewind a data loader's thread.
    if all(backend != each.name for each in BUILT_IN):
        stack.enter_context(torch.random.fork_rng(accelerators, device_type=device.type))
        stack.callback(random.setstate, random.getstate())


def _find_fault(kind: Kind, backend: str, device: torch.device) -> str | None:
    suite = next(suite for suite in all_suites() if suite.operator == kind.operator)
    for tokens in TOKENS:
        case = kind.small_case(tokens)
        try:
            fault = _compare(suite, suite.function, kind, case, backend, device)
            break
        except Refused as error:
            refusal = str(error)
    else:
        return f"it takes no case that is small enough to check ({refusal})"
    private = kind.private_case(case) if backend in OWN_BACKENDS else None
    if fault is None and private is not None:
        return _compare(suite, private[0], kind, private[1], backend, device)
    return fault


def drawn(case: Arguments, device: torch.device) -> tuple[Arguments, list[str]]:
    """The case with tensors for its operands, and the names of those that get no gradient."""
    draw, operands = Draw(torch.float32), {name: each for name, each in case.items() if isinstance(each, Operand)}
    tensors = {name: operand.draw(draw, device) for name, operand in operands.items()}
    return {**case, **tensors}, [name for name, operand in operands.items() if not operand.requires_grad]


def _compare(
    suite: Suite, function: Callable[..., Any], kind: Kind, case: Arguments, backend: str, device: torch.device
) -> str | None:
    arguments, frozen = drawn(case, torch.device("cpu"))

    trains = any(isinstance(each, Operand) and each.requires_grad for each in case.values())

    def results_of(backend: str, given: Arguments) -> Results:
        call: Callable[..., Any] = functools.partial(function, backend=backend)
        if kind.autocast is not None:
            call = torch.autocast(device.type, kind.autocast)(call)
        with torch.set_grad_enabled(trains):
            results = evaluate(call, given, frozen=frozen)
        return {name: result.cpu() for name, result in results.items()}

    with _as_baseline():
        given = drawn(case, device)[0]
        own_results = results_of("torch", given)
        expected = expected_results(suite, arguments, frozen=frozen, function=function)
    results = results_of(backend, given)
    for name, value in arguments.items():
        if isinstance(value, torch.Tensor) and not torch.equal(given[name].cpu(), value):
            return f"it wrote to {name}"
    for name in sorted(results.keys() & own_results.keys()):
        if results[name].dtype != own_results[name].dtype:
            return f"{name} is {results[name].dtype}, not {own_results[name].dtype}"
    dtypes = [each.dtype for each in case.values() if isinstance(each, Operand) and each.dtype.is_floating_point]
    coarsest = kind.autocast or min(dtypes, key=lambda dtype: dtype.itemsize)
    tolerance = suite.tolerance(coarsest, device_kind(device))
    # Where a sum cancels, or the user has allowed TF32, the back end that `auto` would fall to is as far off.
    own = {name: error for name, error in errors(own_results, expected).items() if math.isfinite(error)}
    over = {
        name: error for name, error in errors(results, expected).items() if error > max(tolerance, 2 * own.get(name, 0))
    }
    if not over:
        return None
    name = max(over, key=lambda name: over[name])
    return f"{name} is off by {over[name]:.1e}, where {tolerance:.0e} is allowed"
