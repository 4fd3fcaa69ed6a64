"""Reads the time of a pass from its events: its kernels, and what they leave exposed of the transfers beside them."""

import collections
from collections.abc import Callable, Iterable, Mapping

from hp_census._cost.links import collective_seconds, exposed, host_seconds
from hp_census._cost.update import time_update
from hp_census._cost.work import Work
from hp_census._inputs.job import Job
from hp_census._schedule.events import Collective, Enter, Event, HostCopy, Kernels, Overlap, Send, Update
from hp_census._schedule.profile import Segment, Span
from hp_census._setup.axes import Ranks


def time_events(
    events: Iterable[Event], job: Job, groups: Mapping[str, Ranks], work_of: Callable[[Segment], Work]
) -> Work:
    """A segment's kernels run beside the gathering of the next one's weights, and the sending of the last one's."""
    work, speed, entered = Work(), job.speeds, None
    kernels = 0.0  # The seconds of the latest segment's.
    # The seconds of the transfers in flight, by the segments that they overlap and by their part of the step.
    flying: dict[Overlap, dict[str, float]] = collections.defaultdict(lambda: collections.defaultdict(float))

    def hide(transfers: dict[str, float], kernels: float) -> None:
        total = sum(transfers.values())
        for part, seconds in transfers.items():
            work.seconds[part] += seconds and seconds * exposed(speed, total, kernels) / total

    for event in events:
        if isinstance(event, Enter):
            entered = event.segment
        elif isinstance(event, Span) and entered is not None:
            flying["previous"]["offload"] += host_seconds(speed, entered.offloaded(job.offload))
            hide(flying["previous"], kernels)
            flying["previous"], flying["next"] = flying["next"], collections.defaultdict(float)
            work.add(launched := work_of(entered))
            kernels, entered = launched.total, None
            done = min(flying["later"]["data_parallel"], kernels)
            flying["later"]["data_parallel"] -= done
            hide({"data_parallel": done}, kernels)
        elif isinstance(event, Collective) and groups[event.group].size > 1:
            work.start_collectives(speed, "data_parallel", event.calls)
            work.sent[event.kind] += event.nbytes
            each = collective_seconds(speed, event.kind, event.nbytes / event.calls, groups[event.group])
            flying[event.overlap]["data_parallel"] += event.calls * each
        elif isinstance(event, HostCopy):
            flying[event.overlap]["offload"] += host_seconds(speed, event.nbytes)
        elif isinstance(event, Kernels):
            work.launch(speed, event.part, event.nbytes, event.launches)
        elif isinstance(event, Send) and event.nbytes:
            work.sent["send"] += event.nbytes
        elif isinstance(event, Update):
            work.add(time_update(event, job, groups))
    for overlap, transfers in flying.items():
        hide(transfers, kernels if overlap == "previous" else 0)
    return work
