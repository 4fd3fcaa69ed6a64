"""Quick estimates of a layout's time and memory, scaled from the profiles of other layouts.

They decide only which layouts are worth tracing and composing, and in what order. No report shows one.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from hp_census._cost.links import collective_seconds, exposed, groups_of
from hp_census._cost.step import StepTimer
from hp_census._cost.update import time_update
from hp_census._cost.work import kernel_seconds
from hp_census._inputs.job import Job
from hp_census._inputs.speeds import Speed
from hp_census._schedule.profile import Profile
from hp_census._schedule.update import price_update
from hp_census._setup.axes import Ranks
from hp_census._setup.weights import Weight

# Until a trace has shown a group's collectives, a layer is taken to have these: their kind, and how many of them.
_USUAL_COLLECTIVES = {
    "tp": ("all_reduce", 7),  # One for each linear layer.
    "ep": ("all_to_all", 4),
    "ulysses": ("all_to_all", 4),
    "cp": ("all_gather", 1),
}
_AROUND_BLOCKS = 4  # The hidden states that a layer saves outside TP's blocks: its two norms' inputs and outputs.


class Estimate(NamedTuple):
    seconds: float  # With as much recomputation as the memory needs.
    least_peak: float  # With all the recomputation that is allowed.
    distance: float  # How unlike the nearest traced layout this one is. It is 0 for that layout itself.


class _Weights:
    """The bytes and the update time of a group of weights, if one rank had them whole."""

    def __init__(self, weights: Sequence[Weight], updated: frozenset[str], job: Job) -> None:
        alone = dataclasses.replace(job, world_size=1, fsdp=1, expert_fsdp=1, tp=1, ep=1, cp=1, pp=1)
        trained = [weight for weight in weights if weight.name in updated]
        update, on_device = price_update(trained, alone), "parameters" not in job.offload
        self.state = on_device * sum(weight.numel * weight.stored_itemsize(job) for weight in weights) + sum(
            update.state
        )
        self.gradients = on_device * sum(weight.numel * weight.updated_itemsize(job) for weight in trained)
        self.scratch = update.scratch * (job.optimizer == "adamw")
        self.gathered = sum(weight.numel * weight.itemsize for weight in weights)
        self.reduced = sum(weight.numel for weight in trained) * getattr(torch, job.reduced_in).itemsize
        by_unit = collections.Counter[str]()
        for weight in weights:
            by_unit[weight.unit] += weight.numel * weight.itemsize
        self.largest_unit = max(by_unit.values(), default=0)
        self.update_seconds = time_update(trained, alone, groups_of(alone)).total


class _Kernels:
    """One micro-batch's kernels, in a form that can be timed for other numbers of tokens and of weights."""

    def __init__(self, speed: Speed, profile: Profile) -> None:
        unhindered = dataclasses.replace(speed, launch_us=0)
        self._speed, self._busy = speed, collections.Counter[float]()  # The other kernels, counted by their seconds.
        self._waits = self._products = self._product_flops = self._product_bytes = self._product_count = 0.0
        for cost in (cost for segment in profile.segments for each in segment.costs.values() for cost in each):
            if cost.group is not None:
                continue
            seconds, part = kernel_seconds(unhindered, cost)
            if cost.is_wait:
                self._waits += seconds
            elif part == "matmul":
                self._products += seconds
                self._product_flops += kernel_seconds(unhindered, cost._replace(bytes_moved=0))[0]
                self._product_bytes += cost.bytes_moved
                self._product_count += 1
            else:
                self._busy[seconds] += 1

    def seconds(self, scale: float, traced_weights: float, weights: float) -> float:
        """With `scale` times the work. The products pass over the weights three times, however few the tokens."""

        def products(scale: float, weights: float) -> float:
            moved = 3 * weights + scale * max(self._product_bytes - 3 * traced_weights, 0)
            return max(scale * self._product_flops, moved / self._speed.bytes_per_second)

        launch = self._speed.launch_us * 1e-6
        scaled = self._products and self._products * products(scale, weights) / products(1, traced_weights)
        others = sum(count * max(scale * seconds, launch) for seconds, count in self._busy.items())
        return self._waits + max(scaled, launch * self._product_count) + others


class Sketch:
    """The sums over one traced profile that an estimate scales."""

    def __init__(self, job: Job, profile: Profile, timer: StepTimer) -> None:
        self.job, self.depth = job, profile.depth
        weights = [*(weight for segment in profile.segments for weight in segment.weights), *profile.idle]
        self.dense, self.experts = (
            _Weights([weight for weight in weights if weight.is_expert == kind], profile.updated, job)
            for kind in (False, True)
        )
        layers = [segment for segment in profile.segments if segment.number is not None]
        self.hidden = max((segment.input_bytes for segment in layers), default=0)
        self.saved = sum(max(segment.growth, 0) for segment in layers)
        spans = (span for segment in profile.segments for span in (segment.forward, *segment.backward))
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
                self.layers_forward += work.kernels.total * (phase == "forward" and segment.number is not None)
                self.last_segment += work.kernels.total * (segment is profile.segments[-1])
                for (group, kind, nbytes), calls in work.collectives.items():
                    self.collectives[group][kind, nbytes] += calls

    def distance(self, job: Job) -> float:
        own = self.job
        kinds = 4 * ((own.ep > 1) != (job.ep > 1)) + 3 * (own.sequence_parallel != job.sequence_parallel)
        kinds += 3 * ((own.tp > 1) != (job.tp > 1)) + 3 * ((own.cp > own.head_groups) != (job.cp > job.head_groups))
        ratios = (own.tp / job.tp, self.tokens(job), (own.ep / job.ep) ** 0.5)
        return kinds + sum(abs(math.log2(ratio)) for ratio in ratios)

    def tokens(self, job: Job) -> float:
        """The job's tokens in a micro-batch on one rank, over this sketch's."""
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
        self._sketches: list[Sketch] = []
        self._experts, self._may_recompute = experts or 1, may_recompute
        self._passes: dict[tuple[object, ...], tuple[Sketch, float, float]] = {}

    def learn(self, sketch: Sketch) -> None:
        self._sketches.append(sketch)
        self._passes.clear()

    def estimate(self, job: Job, limit: int, *, with_sharding: bool = True) -> Estimate:
        """Without `with_sharding`, FSDP's traffic is left out. That gives a bound for all ways to shard a mesh."""
        key = (job.tp, job.sequence_parallel, job.ep, job.cp, job.head_groups, job.batch_size)
        if key not in self._passes:
            self._passes[key] = self._time_passes(job)
        sketch, distance, passes = self._passes[key]
        speed, count, pp = job.speeds, job.micro_batches, job.pp
        defers, uses_fsdp = job.defers_reduction and count > 1, job.uses_fsdp
        local_experts = self._experts // job.ep
        # For each group of weights: the rank's share of the sketch's before FSDP, and the share of that in a shard.
        groups: list[tuple[_Weights, float, float, str]] = [(sketch.dense, sketch.job.tp / job.tp, 1 / job.fsdp, "")]
        if sketch.experts.gathered:
            shard = -(-local_experts // job.expert_shards) / local_experts
            groups.append((sketch.experts, sketch.job.ep / job.ep, shard, "expert "))
        state = gradients = scratch = buffers = update = gathering = reducing = 0.0
        ranks = groups_of(job) if with_sharding else {}
        for weights, share, shard, prefix in groups:
            held = share / pp
            state += held * shard * weights.state
            gradients += held * (weights.reduced if defers and uses_fsdp else shard * weights.gradients)
            scratch += held * shard * weights.scratch
            update += held * shard * weights.update_seconds
            if uses_fsdp:
                unit = share * weights.largest_unit / (2 if pp > 1 and not prefix else 1)
                buffers += unit * (1 + weights.reduced / max(weights.gathered, 1))
                buffers += held * weights.gathered * (job.stays_gathered and count > 1)
            if with_sharding:
                shards, replicas = ranks[f"{prefix}shards"], ranks[f"{prefix}replicas"]
                gathering += collective_seconds(speed, "all_gather", held * weights.gathered, shards)
                reducing += collective_seconds(speed, "reduce_scatter", held * weights.reduced, shards)
                reducing += collective_seconds(speed, "all_reduce", held * shard * weights.reduced, replicas)
                passes += uses_fsdp * share * 4 * weights.gathered / speed.bytes_per_second
        if job.zero:  # Stage 1 shards the optimizer, stage 2 the gradients too, and stage 3 the weights too.
            whole = sum(weights.gathered for weights, *_ in groups)
            state = whole / (job.ranks if job.zero == 3 else 1) + (state - whole) / job.ranks
            gradients, scratch, update = gradients / 2 / (job.ranks if job.zero > 1 else 1), 0, update / job.ranks

        scale = sketch.tokens(job) * sketch.job.tp / job.tp
        hidden = sketch.hidden_of(job)
        alive = (count if job.pp_schedule == "gpipe" else min(pp, count)) / pp  # In units of the whole model's layers.
        buffers += (pp > 1 and job.pp_buffers == "all") * min(pp - 1, 2) * count * hidden
        fixed = state + scale * sketch.working + gradients * (count > 1) + buffers
        saved = scale * sketch.saved + _AROUND_BLOCKS * sketch.depth * (hidden - scale * sketch.hidden)
        most = alive * max(saved, 0) * ("activations" not in job.offload)
        least = min(alive * hidden * sketch.depth, most) if self._may_recompute else most
        recomputed = min(max((fixed + most - limit) / (most - least), 0), 1) if most > least else 0
        passes *= 1 + recomputed * sketch.layers_forward / sketch.seconds
        slowest = passes * sketch.slowest_stage(pp) + (count > 1) * 3 * gradients / speed.bytes_per_second
        if pp > 1:  # In the steady state, a stage waits for a send in each direction.
            slowest += 2 * collective_seconds(speed, "send", hidden, Ranks(pp, job.ranks // pp)) * (pp - 1) / pp
        reduces_once = job.defers_reduction or not uses_fsdp
        traffic = gathering * (1 if job.stays_gathered else 2) + reducing * (not reduces_once)
        seconds = passes + (count - 1) * slowest + count * exposed(speed, traffic, slowest) + update
        seconds += reduces_once * exposed(speed, reducing, slowest * (pp == 1))
        return Estimate(seconds, max(fixed + least, state + gradients + scratch), distance)

    def _time_passes(self, job: Job) -> tuple[Sketch, float, float]:
        """The nearest sketch, its distance, and the seconds of one micro-batch through all layers, without FSDP."""
        sketch = min(self._sketches, key=lambda each: each.distance(job))
        speed, scale = job.speeds, sketch.tokens(job) * sketch.job.tp / job.tp
        dense, experts = sketch.dense.gathered, sketch.experts.gathered
        weights = dense * sketch.job.tp / job.tp + experts * sketch.job.ep / job.ep
        seconds = sketch.kernels.seconds(scale, dense + experts, weights)
        if job.cp > job.head_groups and sketch.job.cp == sketch.job.head_groups:
            seconds += sketch.attention * scale  # With gathered keys, attention cannot skip what the mask hides.
        for name, group in groups_of(job).items():
            if name in _USUAL_COLLECTIVES and group.size > 1:
                for kind, nbytes, calls in self._collectives(job, name, sketch):
                    seconds += calls * (collective_seconds(speed, kind, nbytes, group) + speed.collective_us * 1e-6)
        return sketch, sketch.distance(job), seconds

    def _collectives(self, job: Job, group: str, nearest: Sketch) -> Iterable[tuple[str, float, int]]:
        """The kind, the bytes and the number of a group's collectives in one micro-batch."""
        known = [each for each in self._sketches if group in each.collectives]
        sketch = min(known, key=lambda each: each.distance(job), default=nearest)
        scale = sketch.tokens(job) * (1 if group == "tp" else sketch.job.tp / job.tp)
        if not known:
            kind, calls = _USUAL_COLLECTIVES[group]
            gathered = job.cp // job.head_groups if group == "cp" else 1
            return [(kind, scale * sketch.hidden * gathered, calls * sketch.depth)]
        scale *= job.cp / sketch.job.cp if group == "cp" else 1  # The gathered keys are those of the whole sequence.
        return [(kind, scale * nbytes, calls) for (kind, nbytes), calls in sketch.collectives[group].items()]
