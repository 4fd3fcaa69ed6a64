"""The time of a whole step: each rank's passes in the schedule's order, and then its update."""

import collections
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

from hp_census._cost.links import collective_seconds, groups_of
from hp_census._cost.passes import Duties, StageTimer
from hp_census._cost.update import time_update
from hp_census._cost.work import TracedWork, Work
from hp_census._inputs.job import Job
from hp_census._inputs.speeds import Speed
from hp_census._schedule.pipeline import Stage, order_of_passes, stages_by_rank
from hp_census._schedule.profile import Profile, Segment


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
        groups, by_rank = groups_of(job), stages_by_rank(profile, job)
        played = _played_micro_batches(job)
        ranks, phases, orders, endings, repeats = [], [], [], [], []
        for rank, stages in enumerate(by_rank):
            timers = [StageTimer(stage, job, groups, profile.updated, self.work_of) for stage in stages]
            passes = [
                (chunk, duties.phase, timers[chunk].time_pass(duties)) for chunk, duties in _duties(job, rank, played)
            ]
            work, by_phase = Work(), collections.Counter[str]()
            for _, phase, each in passes:
                work.add(each)
                by_phase[phase] += each.total / played  # type: ignore[assignment]
            # The micro-batches that were not played each add a forward and a backward of the steady state.
            repeat = Work()
            for timer in timers if played < job.micro_batches else ():
                for duties in _steady_duties(job):
                    repeat.add(timer.time_pass(duties))
            ending = Work()
            for timer in timers if job.pp > 1 and _reduces_once(job) else ():
                ending.add(timer.time_reduction())
            weights = (weight for stage in stages for segment in stage.segments for weight in segment.weights)
            ending.add(time_update([weight for weight in weights if weight.name in profile.updated], job, groups))
            work.add(repeat, job.micro_batches - played).add(ending)
            if job.pp > 1:
                work.sent["send"] = job.micro_batches * sum(map(_crossing_bytes, stages))
            ranks.append(work)
            phases.append({**by_phase, "optimizer": ending.total})
            orders.append([(chunk, phase, each.total) for chunk, phase, each in passes])
            endings.append(ending.total)
            repeats.append(repeat.total)
        sent = max(stage.output_bytes for stages in by_rank for stage in stages)
        finishes = _finish_times(orders, job.chunks, collective_seconds(self._speed, "send", sent, groups["pp"]))
        seconds = max(map(float.__add__, finishes, map(float, endings))) + (job.micro_batches - played) * max(repeats)
        for work in ranks if job.pp > 1 else ():
            work.seconds["pipeline"] = max(seconds - work.total, 0)
        return StepTime(seconds, ranks, phases)


def _crossing_bytes(stage: Stage) -> int:
    """A stage sends its output on, and the gradient of its input back."""
    return stage.output_bytes + (0 if stage.is_first else stage.segments[0].input_bytes)


def _played_micro_batches(job: Job) -> int:
    """Enough to fill and to drain the pipeline, with a steady state in between."""
    if job.pp > 1 and job.pp_schedule == "interleaved" and job.micro_batches % job.pp:
        return job.micro_batches
    return min(job.micro_batches, 3 * job.pp)


def _reduces_once(job: Job) -> bool:
    """Replicas without FSDP, as under DDP's `no_sync`, sum their gradients only after the last micro-batch.

    ZeRO-2 keeps no whole gradients, so it cannot wait.
    """
    return job.zero != 2 and (job.defers_reduction or not job.uses_fsdp)


def _duties(job: Job, rank: int, micro_batches: int) -> Iterator[tuple[int, Duties]]:
    """Each pass's chunk and duties, in the schedule's order. A unit is gathered only if the last pass freed it."""
    passes = order_of_passes(job, rank, micro_batches)
    has_layers, has_root, has_gradients = ([False] * job.chunks for _ in range(3))
    for position, (phase, chunk) in enumerate(passes):
        is_forward, ends_step = phase == "forward", job.pp == 1 and position == len(passes) - 1
        gathers = (job.uses_fsdp and not has_layers[chunk], job.uses_fsdp and not has_root[chunk])
        reduces = not is_forward and (ends_step or not _reduces_once(job))
        yield chunk, Duties(phase, *gathers, reduces, accumulates=not is_forward and has_gradients[chunk])
        has_layers[chunk] = not job.reshard_after_forward if is_forward else job.stays_gathered
        has_root[chunk] = is_forward or job.stays_gathered
        has_gradients[chunk] |= not is_forward


def _steady_duties(job: Job) -> tuple[Duties, Duties]:
    gathers, gathers_again = job.uses_fsdp and not job.stays_gathered, job.uses_fsdp and job.reshard_after_forward
    forward = Duties("forward", gathers, gathers, reduces=False, accumulates=False)
    return forward, Duties("backward", gathers_again, False, not _reduces_once(job), accumulates=True)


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
