"""The time of a whole step: each rank's passes in the schedule's order, and then its update."""

import collections
import dataclasses
import functools
from dataclasses import dataclass

from hp_census._cost.links import collective_seconds, groups_of
from hp_census._cost.passes import time_events
from hp_census._cost.work import TracedWork, Work
from hp_census._inputs.job import Job
from hp_census._inputs.speeds import Speed
from hp_census._schedule.events import Event
from hp_census._schedule.pipeline import order_of_passes, stages_by_rank
from hp_census._schedule.profile import Profile, Segment
from hp_census._schedule.strategies import strategy_of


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
        job = job.with_zero_as_fsdp() if job.zero == 3 else job
        job = dataclasses.replace(job, reduce_dtype=job.dtype) if job.zero else job
        job = dataclasses.replace(job, vision=False)  # The encoders that text leaves idle take no time.
        groups, by_rank, played = groups_of(job), stages_by_rank(profile, job), _played_micro_batches(job)

        def read(events: list[Event], phase: str) -> Work:
            return time_events(events, job, groups, lambda segment: self.work_of(segment, phase).among(groups))

        time_pass = functools.cache(lambda each: read(each.events, each.phase))
        ranks, phases, orders, endings, repeats = [], [], [], [], []
        for rank, stages in enumerate(by_rank):
            strategy = strategy_of(job, stages, profile.updated)
            passes, last_events = strategy.step(order_of_passes(job, rank, played))
            work, repeat, ending, by_phase = Work(), Work(), read(last_events, ""), {"forward": 0.0, "backward": 0.0}
            for each in passes:
                work.add(time_pass(each))
                by_phase[each.phase] += time_pass(each).total / played
            # The micro-batches that were not played each add a forward and a backward of the steady state.
            for each in strategy.steady_passes() if played < job.micro_batches else ():
                repeat.add(time_pass(each))
            ranks.append(work.add(repeat, job.micro_batches - played).add(ending))
            phases.append({**by_phase, "optimizer": ending.total})
            orders.append([(each.chunk, each.phase, time_pass(each).total) for each in passes])
            endings.append(ending.total)
            repeats.append(repeat.total)
        sent = max(stage.output_bytes for stages in by_rank for stage in stages)
        finishes = _finish_times(orders, job.chunks, collective_seconds(self._speed, "send", sent, groups["pp"]))
        seconds = max(map(float.__add__, finishes, map(float, endings))) + (job.micro_batches - played) * max(repeats)
        for work in ranks if job.pp > 1 else ():
            work.seconds["pipeline"] = max(seconds - work.total, 0)
        return StepTime(seconds, ranks, phases)


def _played_micro_batches(job: Job) -> int:
    """Enough to fill and to drain the pipeline, with a steady state in between."""
    if job.pp > 1 and job.pp_schedule == "interleaved" and job.micro_batches % job.pp:
        return job.micro_batches
    return min(job.micro_batches, 3 * job.pp)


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
