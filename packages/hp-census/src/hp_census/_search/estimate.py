"""Quick estimates of a layout's time and memory, scaled from the profiles of other layouts.

They decide only which layouts are worth tracing and composing, and in what order. No report shows one.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from hp_census._cost.links import collective_seconds, exposed, groups_of
from hp_census._cost.step import StepTimer
from hp_census._cost.update import time_update
from hp_census._cost.work import kernel_seconds
from hp_census._inputs.job import Job
from hp_census._inputs.speeds import Speed
from hp_census._schedule.events import Allocate, Collective, Event, Kernels
from hp_census._schedule.pipeline import Pass, Stage
from hp_census._schedule.profile import Profile, Segment, Span
from hp_census._schedule.strategies import strategy_of
from hp_census._schedule.update import price_update
from hp_census._setup.axes import AXES, Ranks, traced_degrees
from hp_census._setup.weights import Weight
from hp_census._trace.memory import Category

# Until a trace has shown a group's collectives, a layer is taken to have these: their kind, and how many of them.
_USUAL_COLLECTIVES = {
    "tp": ("all_reduce", 7),  # One for each linear layer.
    "ep": ("all_to_all", 4),
    "ulysses": ("all_to_all", 4),
    "cp": ("all_gather", 1),
}
# How much it adds to the distance between two layouts that only one of them has each kind of parallelism.
_KINDS: list[tuple[int, Callable[[Job], bool]]] = [
    (4, lambda job: job.ep > 1),
    (3, lambda job: job.tp > 1),
    (3, lambda job: job.sequence_parallel),
    (3, lambda job: job.cp > job.head_groups),
]
_AROUND_BLOCKS = 4  # The hidden states that a layer saves outside TP's blocks: its two norms' inputs and outputs.


class Estimate(NamedTuple):
    seconds: float  # With as much recomputation as the memory needs.
    least_peak: float  # With all the recomputation that is allowed.
    distance: float  # How unlike the nearest traced layout this one is. It is 0 for that layout itself.


class _Weights:
    """The bytes and the update time of a group of weights, if one rank had them whole."""

    def __init__(self, weights: Sequence[Weight], updated: frozenset[str], job: Job) -> None:
        degrees: dict[str, Any] = {axis.name: 1 for axis in AXES}
        alone = dataclasses.replace(job, world_size=1, fsdp=1, expert_fsdp=1, zero=0, **degrees)
        trained = [weight for weight in weights if weight.name in updated]
        update, by_unit = price_update(trained, alone), collections.Counter[str]()
        stored = sum(weight.numel * weight.stored_itemsize(job) for weight in weights)
        self.stored, self.state = 0 if "parameters" in job.offload else stored, sum(update.state)
        self.scratch = update.scratch if job.optimizer == "adamw" else 0
        self.update_seconds = time_update(update, alone, groups_of(alone)).total
        for weight in weights:
            by_unit[weight.unit] += weight.numel * weight.itemsize
        self.gathered, self.largest_unit = by_unit.total(), max(by_unit.values(), default=0)
        self.trained = sum(weight.numel for weight in trained)


class _Sharding:
    """What the job's strategy does with each element of a weight, read from the events of a model of one weight."""

    def __init__(self, job: Job, rows: int, is_expert: bool) -> None:
        # The weight is so large that buffers of a fixed size count for nothing.
        itemsize, span = getattr(torch, job.dtype).itemsize, Span(0, [0], 0, 0)
        weight = Weight("layer.weight", (rows, 1 << 50), itemsize, True, False, is_expert, "layer", "layer")
        layer = Segment("layer", 0, [span], [span._replace(finished=(weight,))], 0, 0, 0, False, [weight])
        strategy = strategy_of(job, [Stage(range(1), [layer], True, True, 0)], frozenset([weight.name]))
        count = min(job.micro_batches, 2)
        [(passes, ending)] = strategy.step([Pass("forward", 0), Pass("backward", 0)] * count)
        self.stored = weight.shard_numel(job) / weight.numel
        self.updated = self.stored / strategy.update.partitions
        held, stays_gathered = collections.Counter(strategy.resident()), []
        for each in passes[:2]:
            for event in each.events:
                if isinstance(event, Allocate):
                    held[event.category] += event.nbytes
            stays_gathered.append(held[Category.GATHERED] > 0)
        if job.zero:  # It holds a few weights or gradients whole at a time, which in this model would be all of them.
            held[Category.GRADIENT], stays_gathered = strategy.gradient_bytes(), [False, False]
        self.gathered_after_forward, self.gathered_after_backward = stays_gathered
        self.gradient_bytes = held[Category.GRADIENT] / weight.numel  # Between two micro-batches.

        def collectives(events: Iterable[Event]) -> collections.Counter[tuple[str, str, int]]:
            return collections.Counter((e.kind, e.group, e.nbytes) for e in events if isinstance(e, Collective))

        steady = [event for each in strategy.steady_passes() for event in each.events]
        self._each = collectives(steady)
        self._once = collectives([*(event for each in passes for event in each.events), *ending])
        for _ in range(count):
            self._once -= self._each
        copies = (event.nbytes for event in steady if isinstance(event, Kernels) and event.part == "data_parallel")
        self.copies = sum(copies) / (weight.numel * itemsize)  # How often a micro-batch moves the weight's bytes.
        self._numel, self._itemsize = weight.numel, itemsize

    def traffic(self, speed: Speed, groups: Mapping[str, Ranks], nbytes: float, trained: float) -> list[float]:
        """For weights of this size, the seconds of each micro-batch's collectives and of those once a step."""
        seconds = [0.0, 0.0]
        for index, counter in enumerate((self._each, self._once)):
            for (kind, group, size), calls in counter.items():
                elements = nbytes / self._itemsize if kind == "all_gather" else trained
                seconds[index] += calls * collective_seconds(speed, kind, size / self._numel * elements, groups[group])
        return seconds


class _Kernels:
    """One micro-batch's kernels, in a form that can be timed for other numbers of tokens and of weights."""

    def __init__(self, speed: Speed, profile: Profile) -> None:
        unhindered = dataclasses.replace(speed, launch_us=0)
        self._speed, self._busy = speed, collections.Counter[float]()  # The other kernels, counted by their seconds.
        self._host_syncs = self._matmuls = self._matmul_flops = self._matmul_bytes = self._matmul_count = 0.0
        for cost in (cost for segment in profile.segments for each in segment.costs.values() for cost in each):
            if cost.group is not None:
                continue
            seconds, part = kernel_seconds(unhindered, cost)
            if cost.is_wait:
                self._host_syncs += seconds
            elif part == "matmul":
                self._matmuls += seconds
                self._matmul_flops += kernel_seconds(unhindered, cost._replace(bytes_moved=0))[0]
                self._matmul_bytes += cost.bytes_moved
                self._matmul_count += 1
            else:
                self._busy[seconds] += 1

    def seconds(self, scale: float, traced_weights: float, weights: float) -> float:
        """With `scale` times the work. The matmuls pass over the weights three times, however few the tokens."""

        def matmuls(scale: float, weights: float) -> float:
            moved = 3 * weights + scale * max(self._matmul_bytes - 3 * traced_weights, 0)
            return max(scale * self._matmul_flops, moved / self._speed.bytes_per_second)

        launch = self._speed.launch_us * 1e-6
        scaled = self._matmuls and self._matmuls * matmuls(scale, weights) / matmuls(1, traced_weights)
        others = sum(count * max(scale * seconds, launch) for seconds, count in self._busy.items())
        return self._host_syncs + max(scaled, launch * self._matmul_count) + others


class ProfileSummary:
    """The sums over one traced profile that an estimate scales."""

    def __init__(self, job: Job, profile: Profile, timer: StepTimer) -> None:
        self.job, self.depth, self.routing = job, profile.depth, profile.routing
        weights = [*(weight for segment in profile.segments for weight in segment.weights), *profile.idle]
        self.dense, self.experts = (
            _Weights([weight for weight in weights if weight.is_expert == kind], profile.updated, job)
            for kind in (False, True)
        )
        layers = [segment for segment in profile.segments if segment.number is not None]
        self.hidden = max((segment.input_bytes for segment in layers), default=0)
        self.saved = sum(max(segment.growth, 0) for segment in layers)
        spans = (span for segment in profile.segments for span in (*segment.forward, *segment.backward))
        self.working = max(span.peak for span in spans)
        self.seconds = self.layers_forward = self.last_segment = self.attention = 0.0
        self.kernels = _Kernels(job.speeds, profile)
        self.slowest_stage = functools.cache(self._slowest_stage)
        self.collectives: dict[str, collections.Counter[tuple[str, int]]] = collections.defaultdict(collections.Counter)
        for segment in profile.segments:
            for phase in segment.costs:
                work = timer.work_of(segment, phase)
                self.seconds += work.kernels.total
                self.attention += work.kernels.seconds.get("attention", 0)
                if phase == "forward" and segment.number is not None:
                    self.layers_forward += work.kernels.total
                if segment is profile.segments[-1]:
                    self.last_segment += work.kernels.total
                for (group, kind, nbytes), calls in work.collectives.items():
                    self.collectives[group][kind, nbytes] += calls

    def distance(self, job: Job) -> float:
        own = self.job
        kinds = sum(weight for weight, has in _KINDS if has(own) != has(job))
        ratios = (own.tp / job.tp, self.tokens(job), (own.ep / job.ep) ** 0.5)
        return kinds + sum(abs(math.log2(ratio)) for ratio in ratios)

    def tokens(self, job: Job) -> float:
        """The job's tokens in a micro-batch on one rank, over this summary's."""
        return job.batch_size / job.cp / (self.job.batch_size / self.job.cp)

    def hidden_of(self, job: Job) -> float:
        """The bytes of the job's hidden states between two layers. TP cuts them only with sequence parallelism."""
        theirs, ours = (each.tp if each.sequence_parallel else 1 for each in (self.job, job))
        return self.hidden * self.tokens(job) * theirs / ours

    def _slowest_stage(self, stages: int) -> float:
        """Its share of a micro-batch's time under the best cut. Layers are whole, and the last stage has the loss."""
        head = self.last_segment / (self.seconds or 1)
        layer = (1 - head) / max(self.depth, 1)
        lasts = range(1, self.depth - stages + 2) if stages > 1 else ()
        shares = (max(head + last * layer, math.ceil((self.depth - last) / (stages - 1)) * layer) for last in lasts)
        return min(shares, default=1)


class Estimator:
    def __init__(self, experts: int | None, may_recompute: bool) -> None:
        self._summaries: list[ProfileSummary] = []
        self._experts, self._may_recompute = experts or 1, may_recompute
        self._passes: dict[tuple[object, ...], tuple[ProfileSummary, float, float]] = {}
        self._shardings: dict[tuple[int, ...], _Sharding] = {}

    def learn(self, summary: ProfileSummary) -> None:
        self._summaries.append(summary)
        self._passes.clear()

    def estimate(self, job: Job, limit: int, *, with_sharding: bool = True) -> Estimate:
        """Without `with_sharding`, FSDP's traffic is left out. That gives a bound for all ways to shard a mesh."""
        key = (*traced_degrees(job), job.sequence_parallel, job.head_groups, job.batch_size)
        if key not in self._passes:
            self._passes[key] = self._time_passes(job)
        summary, distance, passes = self._passes[key]
        speed, count, pp = job.speeds, job.micro_batches, job.pp
        # For each group of weights: the rank's share of the summary's before sharding, and the rows that FSDP cuts.
        groups = [(summary.dense, summary.job.tp / job.tp, job.fsdp)]
        if summary.experts.gathered:
            groups.append((summary.experts, summary.job.ep / job.ep, self._experts // job.ep))
        state = gradients = scratch = beside_activations = after_backward = update = traffic = last_traffic = 0.0
        for weights, share, rows in groups:
            held, is_expert = share / pp, weights is summary.experts
            sharding = self._sharding(job, rows, is_expert)
            state += held * (sharding.stored * weights.stored + sharding.updated * weights.state)
            gradients += held * weights.trained * sharding.gradient_bytes
            scratch += held * sharding.updated * weights.scratch
            update += held * sharding.updated * weights.update_seconds
            unit = share * weights.largest_unit / (2 if pp > 1 and not is_expert else 1) if job.uses_fsdp else 0
            beside_activations += held * weights.gathered if sharding.gathered_after_forward else unit
            after_backward += held * weights.gathered if sharding.gathered_after_backward else 0
            after_backward += unit * weights.trained * getattr(torch, job.reduced_in).itemsize / (weights.gathered or 1)
            if with_sharding:
                each, once = sharding.traffic(speed, groups_of(job), held * weights.gathered, held * weights.trained)
                traffic, last_traffic = traffic + each, last_traffic + once
                passes += share * sharding.copies * weights.gathered / speed.bytes_per_second

        scale = summary.tokens(job) * summary.job.tp / job.tp
        hidden = summary.hidden_of(job)
        alive = job.flush_size if job.pp_schedule == "gpipe" else min(pp, job.flush_size)
        summed = gradients if count > 1 else 0
        fixed = state + summed + beside_activations
        if job.pp_buffers == "all":
            fixed += min(pp - 1, 2) * job.flush_size * hidden
        saved = scale * summary.saved + _AROUND_BLOCKS * summary.depth * (hidden - scale * summary.hidden)
        saved = 0 if "activations" in job.offload else max(saved, 0)
        # The first stage holds the most micro-batches, and the last one has the loss.
        most, least = (
            fixed + max(alive * each / pp, each / pp + scale * summary.working)
            for each in (saved, min(hidden * summary.depth, saved) if self._may_recompute else saved)
        )
        recomputed = min(max((most - limit) / (most - least), 0), 1) if most > least else 0
        passes *= 1 + recomputed * summary.layers_forward / summary.seconds
        slowest = passes * summary.slowest_stage(pp) + 3 * summed / speed.bytes_per_second
        if pp > 1:  # In the steady state, a stage waits for a send in each direction.
            slowest += 2 * collective_seconds(speed, "send", hidden, Ranks(pp, job.ranks // pp)) * (pp - 1) / pp
        filling = job.flushes * (passes - slowest) / job.chunks
        seconds = filling + count * slowest + count * exposed(speed, traffic, slowest) + update
        seconds += exposed(speed, last_traffic, slowest if pp == 1 else 0)
        return Estimate(seconds, max(least, state + gradients + max(scratch, after_backward)), distance)

    def _sharding(self, job: Job, rows: int, is_expert: bool) -> _Sharding:
        shards = job.fsdp, job.expert_shards, job.zero, job.replicas if job.zero else 0
        syncing = job.defers_reduction, job.stays_gathered, job.reshard_after_forward
        key = rows, is_expert, *shards, *syncing, job.pp > 1, job.micro_batches > 1
        if key not in self._shardings:
            self._shardings[key] = _Sharding(job, rows, is_expert)
        return self._shardings[key]

    def _time_passes(self, job: Job) -> tuple[ProfileSummary, float, float]:
        """The nearest summary, its distance, and the seconds of one micro-batch through all layers, without FSDP."""
        summary = min(self._summaries, key=lambda each: each.distance(job))
        speed, scale = job.speeds, summary.tokens(job) * summary.job.tp / job.tp
        dense, experts = summary.dense.gathered, summary.experts.gathered
        weights = dense * summary.job.tp / job.tp + experts * summary.job.ep / job.ep
        seconds = summary.kernels.seconds(scale, dense + experts, weights)
        if job.cp > job.head_groups and summary.job.cp == summary.job.head_groups and not job.is_ours:
            seconds += summary.attention * scale  # With gathered keys, only our attention skips what the mask hides.
        for name, group in groups_of(job, summary.routing).items():
            if name in _USUAL_COLLECTIVES and group.size > 1:
                for kind, nbytes, calls in self._collectives(job, name, summary):
                    seconds += calls * (collective_seconds(speed, kind, nbytes, group) + speed.collective_us * 1e-6)
        return summary, summary.distance(job), seconds

    def _collectives(self, job: Job, group: str, nearest: ProfileSummary) -> Iterable[tuple[str, float, int]]:
        """The kind, the bytes and the number of a group's collectives in one micro-batch."""
        known = [each for each in self._summaries if group in each.collectives]
        if group == "tp":
            known = [each for each in known if each.job.sequence_parallel == job.sequence_parallel]
        summary = min(known, key=lambda each: each.distance(job), default=nearest)
        scale = summary.tokens(job) * (1 if group == "tp" else summary.job.tp / job.tp)
        if not known:
            kind, calls = _USUAL_COLLECTIVES[group]
            if group == "tp":
                kind, calls = ("all_gather", 8) if job.sequence_parallel else (kind, calls)
                scale *= summary.job.tp if summary.job.sequence_parallel else 1
            gathered = job.cp // job.head_groups if group == "cp" else 1
            return [(kind, scale * summary.hidden * gathered, calls * summary.depth)]
        scale *= job.cp / summary.job.cp if group == "cp" else 1  # The gathered keys are those of the whole sequence.
        return [(kind, scale * nbytes, calls) for (kind, nbytes), calls in summary.collectives[group].items()]
