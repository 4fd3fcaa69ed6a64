"""Reads the time of a pass from its events: its kernels, and what they leave exposed of the transfers beside them."""

from collections.abc import Callable, Iterable, Mapping

from hp_census._cost.links import exposed, host_seconds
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
    beside, kernels = Work(), 0.0  # The transfers beside the latest segment, and the seconds of its kernels.
    started: dict[Overlap, Work] = {"previous": Work(), "next": Work(), None: Work()}  # Since that segment.

    def take(overlap: Overlap) -> Work:
        transfers, started[overlap] = started[overlap], Work()
        return transfers

    def finish_segment(offloaded: float | None = None) -> None:
        nonlocal beside
        transfers, beside = beside.add(take("previous")), take("next")
        if offloaded is not None:
            transfers.seconds["offload"] += host_seconds(speed, offloaded)
        if total := transfers.total:
            share = exposed(speed, total, 0 if job.zero and not job.zero_config.overlap_comm else kernels) / total
            transfers.seconds.update({part: seconds * share for part, seconds in transfers.seconds.items()})
            work.add(transfers)

    def drain() -> None:
        """Wait for all the transfers in flight."""
        nonlocal beside
        finish_segment()
        work.add(beside)
        beside = Work()

    for event in events:
        if isinstance(event, Enter):
            entered = event.segment
            work.add(take(None))
        elif isinstance(event, Span) and entered is not None:
            finish_segment(entered.offloaded(job.offload))
            work.add(launched := work_of(entered))
            kernels, entered = launched.total, None
        elif isinstance(event, Collective):
            if event.overlap is None:
                drain()
            if (group := groups[event.group]).size > 1:
                work.start_collectives(speed, "data_parallel", event.calls)
                each = event.nbytes / event.calls
                started[event.overlap].transfer(speed, "data_parallel", event.kind, each, group, event.calls)
        elif isinstance(event, HostCopy):
            started[event.overlap].seconds["offload"] += host_seconds(speed, event.nbytes)
        elif isinstance(event, Kernels):
            work.launch(speed, event.part, event.nbytes, event.launches)
        elif isinstance(event, Send) and event.nbytes:
            work.sent["send"] += event.nbytes
        elif isinstance(event, Update):
            work.add(take(None)).add(time_update(event.weights, job, groups))
    drain()
    return work.add(take(None))
