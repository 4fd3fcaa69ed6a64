"""The time of a whole step: each rank's passes in the schedule's order, and then its update."""

import collections
import functools
import operator
from dataclasses import dataclass

from hp_census._cost.links import collective_seconds, groups_of
from hp_census._cost.passes import time_events
from hp_census._cost.work import TracedWork, Work
from hp_census._inputs.job import Job
from hp_census._inputs.speeds import Speed
from hp_census._schedule.device_map import sent_bytes
from hp_census._schedule.events import Event, PassEvents
from hp_census._schedule.pipeline import order_of_passes, stages_by_rank
from hp_census._schedule.profile import Profile, Segment
from hp_census._schedule.strategies import strategy_of
from hp_census._setup.axes import Ranks


@dataclass
class StepTime:
    """The lists have an entry for each rank of the pipeline. No time here is multiplied by `Speed.scale` yet."""

    seconds: float
    ranks: list[Work]  # With the time that a rank waits for the others, each adds up to `seconds`.
    phases: list[dict[str, float]]  # The seconds of a rank's average forward and backward, and of its update.


class StepTimer:
    """Times steps on one kind of chip. It remembers each segment's kernels, which a search meets many times."""

    def __init__(self, speed: Speed) -> None:
        self._speed = speed
        self._known: dict[tuple[Segment, str], TracedWork] = {}

    def work_of(self, segment: Segment, phase: str) -> TracedWork:
        if (segment, phase) not in self._known:
            self._known[segment, phase] = TracedWork(self._speed, segment.costs[phase])
        return self._known[segment, phase]

    def time(self, profile: Profile, job: Job) -> StepTime:
        groups, by_rank = groups_of(job, profile.routing), stages_by_rank(profile, job)
        played = _played_micro_batches(job)

        def read(events: list[Event], phase: str = "", is_paired: bool = False) -> Work:
            return time_events(events, job, groups, lambda each: self.work_of(each, phase).among(groups, is_paired))

        time_pass = functools.cache(lambda each, is_paired: read(each.events, each.phase, is_paired))
        strategies = [strategy_of(job, stages, profile.updated) for stages in by_rank]
        # The micro-batches that are not played each add a forward and a backward of the steady state.
        repeats = [Work() for _ in strategies]
        for repeat, strategy in zip(repeats, strategies, strict=True):
            for each in strategy.steady_passes() if played < job.flush_size else ():
                repeat.add(time_pass(each, job.overlaps_dispatch), job.flush_size - played)
        sent = max(stage.output_bytes for stages in by_rank for stage in stages)
        hop = collective_seconds(self._speed, "send", sent, groups["pp"])
        time = StepTime(0, [Work() for _ in by_rank], [{"forward": 0, "backward": 0} for _ in by_rank])
        # The first flush stands for all but the last.
        counts = [job.flushes - 1, 1] if job.flushes > 1 else [1]
        steps = [each.step(order_of_passes(job, rank, played), len(counts)) for rank, each in enumerate(strategies)]
        for count, flushes in zip(counts, zip(*steps, strict=True), strict=True):
            orders, endings = [], []
            for (passes, last_events), work, phases, repeat in zip(
                flushes, time.ranks, time.phases, repeats, strict=True
            ):
                works = list(map(time_pass, passes, _paired(passes, job)))
                for each, pass_work in zip(passes, works, strict=True):
                    work.add(pass_work, count)
                    phases[each.phase] += pass_work.total * count / (played * job.flushes)
                work.add(repeat, count).add(ending := read(last_events), count)
                phases["optimizer"] = ending.total
                orders.append([(each.chunk, each.phase, w.total) for each, w in zip(passes, works, strict=True)])
                endings.append(ending.total)
            finish = max(map(operator.add, _finish_times(orders, job.chunks, hop), endings))
            time.seconds += count * (finish + max(repeat.total for repeat in repeats))
        for work in time.ranks if job.pp > 1 else ():
            work.seconds["pipeline"] = max(time.seconds - work.total, 0)
        if profile.placement is not None:  # One device works at a time, so the step is that of one, and the sends.
            sends = Work()
            for nbytes in sent_bytes(profile):
                sends.transfer(self._speed, "pipeline", "send", nbytes, Ranks(job.device_map, 1), job.micro_batches)
            time.ranks[0].add(sends)
            time.seconds += sends.total
        return time


def _played_micro_batches(job: Job) -> int:
    """Enough to fill and to drain the pipeline, with a steady state in between."""
    if job.pp > 1 and job.pp_schedule == "interleaved" and job.flush_size % job.pp:
        return job.flush_size
    return min(job.flush_size, 3 * job.pp)


def _paired(passes: list[PassEvents], job: Job) -> list[bool]:
    """Whether each pass runs beside another micro-batch's. None does while the pipeline fills or drains."""
    warm_up = max(next(index for index, each in enumerate(passes) if each.phase == "backward") - 1, 1)
    return [job.overlaps_dispatch and warm_up <= index < len(passes) - warm_up for index in range(len(passes))]


def _finish_times(orders: list[list[tuple[int, str, float]]], chunks: int, hop: float) -> list[float]:
    """When each rank ends its passes, which are given as chunk, phase and seconds. `hop` is the time of one send.

    A pass starts once its rank is free, and the neighbouring stage has sent what it needs.
    """
    count = len(orders)
    clocks, queues = [0.0] * count, [collections.deque(order) for order in orders]
    ends: dict[tuple[int, str], list[float]] = collections.defaultdict(list)  # By stage and phase, per micro-batch.
    while any(queues):
        remaining = sum(map(len, queues))
        for rank, queue in enumerate(queues):
            while queue:
                chunk, phase, seconds = queue[0]
                stage = chunk * count + rank
                sender, done = stage + (-1 if phase == "forward" else 1), ends[stage, phase]
                if 0 <= sender < count * chunks:
                    if len(ends[sender, phase]) <= len(done):
                        break
                    clocks[rank] = max(clocks[rank], ends[sender, phase][len(done)] + hop)
                clocks[rank] += seconds
                done.append(clocks[rank])
                queue.popleft()
        assert sum(map(len, queues)) < remaining, "the schedule is deadlocked"
    return clocks
