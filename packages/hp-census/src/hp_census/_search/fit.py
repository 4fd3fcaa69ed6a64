"""Finds the longest sequence, the largest batch or the fewest devices that fit, in few traces."""

import bisect
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from hp_census._errors import CensusError
from hp_census._inputs.job import MOST_BATCH_TOKENS, Job
from hp_census._report import Report


class _Axis(NamedTuple):
    """A field of `Job` to search over."""

    setting: str
    values: Sequence[int]  # The candidates, in order of rising memory.
    load: Callable[[int], float]  # Maps a candidate to a quantity that memory is nearly linear in.


_AXES = {
    "seq-len": _Axis("seq_len", [*range(2, 1024), *range(1024, (1 << 20) + 1, 128)], float),
    "batch-size": _Axis("batch_size", range(1, 4097), float),
    "devices": _Axis("fsdp", range(1024, 0, -1), lambda ranks: 1 / ranks),
}


def find_fit(job: Job, what: str, price: Callable[[Job, str], Report], experts: int | None = None) -> Report:
    """Return the report of the best job that fits or, if none does, of the one that needs the least memory.

    `experts` bounds the number of ranks. With more ranks than experts, FSDP pads the weights, and memory grows again.
    """
    axis, capacity = _AXES[what], job.capacity
    if capacity is None:
        raise CensusError("--fit needs --memory, since this device's memory is not known")
    if what != "devices":
        most = MOST_BATCH_TOKENS // (job.batch_size if what == "seq-len" else job.seq_len)
        axis = axis._replace(values=axis.values[: bisect.bisect_right(axis.values, most)])
    elif experts is not None:
        axis = axis._replace(values=axis.values[-experts:])
    loads = [axis.load(value) for value in axis.values]
    reports: dict[int, Report] = {}
    fitting, failing = -1, len(loads)  # The last candidate known to fit, and the first known not to.
    index = min(bisect.bisect_left(loads, axis.load(getattr(job, axis.setting))), failing - 1)
    while failing - fitting > 1:
        trial: dict[str, Any] = {axis.setting: axis.values[index]}
        reports[index] = price(dataclasses.replace(job, **trial), f"trying {axis.setting} {axis.values[index]}")
        fitting, failing = (index, failing) if reports[index].fits else (fitting, index)
        index = min(max(_next_trial(reports, loads, capacity, fitting, failing), fitting + 1), failing - 1)
    value = None if fitting < 0 else axis.values[fitting] * (job.tp if what == "devices" else 1)
    at_limit = failing == len(loads) and what != "devices"
    return dataclasses.replace(reports[max(fitting, 0)], fit={"what": what, "value": value, "at_limit": at_limit})


def _next_trial(reports: dict[int, Report], loads: list[float], capacity: int, fitting: int, failing: int) -> int:
    """The index of the candidate to try next.

    Each phase's peak is extrapolated linearly from the last two trials, to where the first one reaches the capacity.
    """
    tried = list(reports)
    if len(tried) == 1:
        return bisect.bisect_right(loads, loads[tried[0]] * (2 if fitting >= 0 else 1 / 8)) - 1
    if len(tried) > 6 and len(tried) % 2:  # Extrapolation is not converging, so bisect at every other trial.
        return (fitting + failing) // 2
    before, last = tried[-2:]
    reach = loads[-1]
    for phase, peak in reports[last].phase_peak_bytes.items():
        slope = (peak - reports[before].phase_peak_bytes[phase]) / (loads[last] - loads[before])
        if slope > 0:
            reach = min(reach, loads[last] + (capacity - peak) / slope)
        elif peak > capacity:
            reach = 0
    # The load grows at most eightfold a trial: a nearly flat line overshoots, and long sequences are slow to trace.
    return bisect.bisect_right(loads, min(reach, 8 * loads[fitting]) if fitting >= 0 else reach) - 1
