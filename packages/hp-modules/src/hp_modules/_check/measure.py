"""A step's peak memory and time."""

import gc
import itertools
import statistics
import time
from collections.abc import Callable, Collection

import torch
from torch.autograd import profiler

_MOST_TIMED_STEPS, _ENOUGH_SECONDS = 5, 1.0


def peak_rise(run: Callable[[], object], devices: Collection[torch.device]) -> int | None:
    """The most bytes that `run` adds at one time, summed over the accelerators, or on the host if there are none.

    None if that cannot be measured.
    """
    accelerators = [(torch.get_device_module(each), each) for each in devices if each.type != "cpu"]
    gc.collect()  # Garbage that is freed during the step would hide some of its bytes.
    if not accelerators:
        return _host_peak_rise(run)
    if not all(hasattr(library, "max_memory_allocated") for library, _ in accelerators):
        return None
    before = sum(library.memory_allocated(device) for library, device in accelerators)
    for library, device in accelerators:
        library.reset_peak_memory_stats(device)
    run()
    return int(sum(library.max_memory_allocated(device) for library, device in accelerators) - before)


def _host_peak_rise(run: Callable[[], object]) -> int | None:
    """The host's allocator keeps no statistics, but it tells the profiler of each allocation."""
    if torch._C._autograd._profiler_enabled():  # A second profiler would end the user's.
        return None
    with profiler.profile(profile_memory=True, use_kineto=True) as recording:
        run()
    events = [each for each in recording.kineto_results.events() if each.name() == "[memory]"]
    changes = (each.nbytes() for each in sorted(events, key=lambda each: each.start_ns()))
    return int(max(itertools.accumulate(changes, initial=0)))


def median_seconds(run: Callable[[], object], devices: Collection[torch.device]) -> float:
    """The caller has warmed `run` up."""
    times: list[float] = []
    while len(times) < _MOST_TIMED_STEPS and sum(times) < _ENOUGH_SECONDS:
        synchronize(devices)
        start = time.perf_counter()
        run()
        synchronize(devices)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def synchronize(devices: Collection[torch.device]) -> None:
    for device in devices:
        if device.type != "cpu":
            torch.get_device_module(device).synchronize(device)
