"""Finds the longest sequence, the largest batch or the fewest devices that fit, in few traces."""

import bisect
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from hp_census._errors import CensusError, LayoutError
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


def find_fit(
    job: Job, what: str, price: Callable[[Job, str], Report], experts: int | None = None
) -> tuple[Job, Report]:
    """Return the best job that fits, with its report. If none fits, return the one that needs the least memory.

    On a chip's own memory, a job must leave room for the allocator's reserve. `--memory` is a budget to be filled.
    `experts` bounds the number of ranks. With more ranks than experts, FSDP pads the weights, and memory grows again.
    """
    if job.capacity is None:
        raise CensusError("--fit needs --memory, since this device's memory is not known")
    axis = _AXES[what]
    if what == "devices":
        if job.device_map > 1:
            raise CensusError("--fit devices raises FSDP, which does not go with a device map: raise --device-map")
        if job.megatron is not None:
            raise CensusError("--fit devices raises FSDP, which Megatron lacks: try its degrees with --world-size N")
        if job.trainer is not None and job.trainer.is_data_parallel and not (job.zero or job.defers_reduction):
            raise CensusError("--fit devices needs a job that shards: give --accelerate, --deepspeed, --zero or --fsdp")
        job = dataclasses.replace(job, world_size=job.ranks if job.zero else None)
        if job.zero:  # ZeRO has no degree of its own, and pads no expert.
            axis, experts = axis._replace(setting="world_size"), None
        values = axis.values[-experts:] if experts and job.ep == 1 else axis.values
    else:
        most = MOST_BATCH_TOKENS // (job.batch_size if what == "seq-len" else job.seq_len)
        values = axis.values[: bisect.bisect_right(axis.values, most)]
    changes: list[dict[str, Any]] = [{axis.setting: value} for value in values]
    jobs = [each for each in (dataclasses.replace(job, **change) for change in changes) if _is_candidate(each, what)]
    if not jobs:
        raise CensusError(f"--fit {what}: no value divides as the job's other settings need")
    loads = [axis.load(getattr(each, axis.setting)) for each in jobs]
    reports: dict[int, Report] = {}
    fitting, failing = -1, len(loads)  # The last candidate known to fit, and the first known not to.
    index = min(bisect.bisect_left(loads, axis.load(getattr(job, axis.setting))), failing - 1)
    while failing - fitting > 1:
        trial, capacity = jobs[index], jobs[index].capacity or 0
        report = reports[index] = price(trial, f"trying {axis.setting} {getattr(trial, axis.setting)}")
        limit = (capacity if job.memory else job.device.safe_peak(capacity)) - report.imbalance_bytes
        fits = report.fits and max(report.phase_peak_bytes.values()) <= limit
        fitting, failing = (index, failing) if fits else (fitting, index)
        index = min(max(_next_trial(reports, loads, limit, fitting, failing), fitting + 1), failing - 1)
    best = jobs[max(fitting, 0)]
    fit = {
        "what": what,
        "value": None if fitting < 0 else best.ranks if what == "devices" else getattr(best, axis.setting),
        "at_limit": failing == len(loads) and what != "devices",
        "leaves_reserve": not job.memory or job.device.type == "cpu",
    }
    return best, dataclasses.replace(reports[max(fitting, 0)], fit=fit)


def _is_candidate(job: Job, what: str) -> bool:
    try:
        job.check()
    except LayoutError:
        return False
    if what == "devices" and not job.zero:  # Otherwise the ranks would not rise with the FSDP degree.
        return job.ranks == job.pp * job.tp * job.fsdp
    return what != "batch-size" or job.batch_size == 1 or (job.global_batch or 0) % (job.batch_size * job.dp) == 0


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
