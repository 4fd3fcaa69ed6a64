"""The measurements. Each contender takes them in a process of its own, which keeps its last workload."""

import functools
import gc
import math
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hp_ops._cli.environment import load_torch_npu
from tools.bench import models, operators
from tools.bench.interpreter import interpreting, launches_skipped
from tools.bench.workload import Job, Step, Unavailable, Workload, copies, peak_bytes
from tools.traffic import count_traffic, watch_accesses

Figures = dict[str, float]

_TURN_SECONDS = 0.1
_TURN_RUNS = 20
_current: dict[Job, Workload] = {}


def take(measure: Callable[..., Figures], job: Job, *arguments: Any) -> Figures | str:
    """The figures, or why the contender has none."""
    load_torch_npu()
    torch.set_num_threads(1 if job.device == "cpu" else torch.get_num_threads())
    try:
        return measure(job, *arguments)
    except Unavailable as reason:
        return str(reason)


def _workload(job: Job) -> Workload:
    if job not in _current:
        release(job)
        _current[job] = (models if job.subject in models.MODELS else operators).build(job)
    return _current[job]


def release(job: Job) -> Figures:
    """Leave the device's memory to the other contenders."""
    _current.clear()
    gc.collect()
    _empty_cache(job)
    return {}


def _empty_cache(job: Job) -> None:
    if job.device != "cpu":
        torch.get_device_module(job.device).empty_cache()


def write_expected(job: Job, path: Path) -> Figures:
    results = (models if job.subject in models.MODELS else operators).expected(job)
    torch.save({name: value.cpu() for name, value in results.items()}, path)
    _empty_cache(job)
    return {}


def _error(actual: Tensor | None, expected: Tensor) -> float:
    """The relative norm error, in fp32: the conformance suite's own takes longer than most operators here."""
    if actual is None or actual.shape != expected.shape:
        return math.inf
    if not expected.is_floating_point():
        return 0.0 if torch.equal(actual.cpu(), expected) else math.inf
    return float(((expected - actual.cpu()).norm() / expected.norm()).nan_to_num(math.inf, math.inf))


def check(job: Job, path: Path) -> Figures:
    workload = _workload(job)
    results = workload.results()
    error, name = max((_error(results.get(name), value), name) for name, value in torch.load(path, mmap=True).items())
    if error > workload.tolerance:
        raise Unavailable(f"wrong: {name} is off by {error:.1e}")
    return {"error": error}


def _seconds(run: Callable[[], object], device: str) -> float:
    """On a host this is the process's CPU time, which other programs disturb least."""
    clock, module = time.process_time if device == "cpu" else time.perf_counter, torch.get_device_module(device)
    module.synchronize()
    start = clock()
    run()
    module.synchronize()
    return clock() - start


def turn(job: Job) -> Figures:
    times: list[float] = []
    while len(times) < _TURN_RUNS and sum(times) < _TURN_SECONDS:
        times.append(_seconds(_workload(job).fresh().run, job.device))
    return {"milliseconds": 1000 * min(times)}


def copy_bandwidth(job: Job) -> Figures:
    """Bytes read and written in a second, by a copy too large for any cache."""
    source = torch.ones(2**26 if job.device == "cpu" else 2**28, device=job.device)
    copy = functools.partial(torch.empty_like(source).copy_, source)
    return {"bytes_per_second": 2 * source.nbytes / min(_seconds(copy, job.device) for _ in range(5))}


def _saved_storages(step: Step) -> dict[int, int]:
    """Bytes by address. The forward's graph keeps them alive meanwhile, so no address is used twice."""
    saved: list[Tensor] = []

    def pack(tensor: Tensor) -> Tensor:
        saved.append(tensor.detach())
        return saved[-1]

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        step.forward()
    return {_address(tensor): tensor.untyped_storage().nbytes() for tensor in saved}


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def memory(job: Job) -> Figures:
    """Both figures leave out the inputs, the weights and the incoming gradients."""
    if job.subject in models.BUDGETS:  # What a budget keeps passes no hook of ours.
        return {"peak_bytes": peak_bytes(_workload(job).fresh(), job.device)}
    step = _workload(job).fresh()
    inputs = set(map(_address, step.inputs))
    saved = sum(size for address, size in _saved_storages(step).items() if address not in inputs)
    return {"saved_bytes": saved, "peak_bytes": peak_bytes(_workload(job).fresh(), job.device)}


def memory_without_launches(job: Job) -> Figures:
    with interpreting("cuda"), launches_skipped():
        return memory(job)


def floor(job: Job) -> Figures:
    """Each input read and each output written once in each pass; but the backward reads only the inputs it needs."""
    workload = operators.build(replace(job, contender="torch"))
    step = workload.fresh()
    saved = _saved_storages(step)
    tensors = {name: value for name, value in step.arguments.items() if isinstance(value, Tensor)}
    read_again = [tensor for tensor in tensors.values() if _address(tensor) in saved]
    moved = [*tensors.values(), *read_again, *step.gradients, *workload.results().values()]
    return {"floor_bytes": sum(tensor.nbytes for tensor in moved)}


def traffic(job: Job, path: Path) -> Figures:
    """The kernels' bytes are counted while their results are checked, so the slow interpreter runs them only once."""
    accesses: list[int] = []
    with interpreting("910b3" if job.contender == operators.ASCEND_TILES else "cuda"):
        with watch_accesses(lambda access: accesses.append(int(access.active.sum()) * access.item_bytes)):
            figures, workload = check(job, path), _workload(job)
        with launches_skipped():
            around = count_traffic(workload.function, copies(workload.arguments), frozen=workload.frozen).torch_bytes
    return figures | {"moved_bytes": sum(accesses) + around, "torch_bytes": around}
