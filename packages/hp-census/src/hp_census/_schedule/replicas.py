"""The plainest strategy, in which each rank holds its weights whole. FSDP and ZeRO change it by its hooks."""

import collections
import functools
from collections.abc import Iterable, Sequence

import torch

from hp_census._inputs.job import Job
from hp_census._schedule import events as ev
from hp_census._schedule.pipeline import Pass, Stage
from hp_census._schedule.profile import Segment, Span
from hp_census._schedule.update import price_update
from hp_census._setup.objectives import objective_of
from hp_census._setup.weights import Weight
from hp_census._trace.memory import Category


class Unit:
    """The weights that are gathered and reduced together, with the sizes of FSDP's buffers. The root has no name."""

    def __init__(self, name: str, weights: list[Weight], updated: frozenset[str], job: Job) -> None:
        rounded, trained = job.device.rounded, [weight for weight in weights if weight.name in updated]
        self.name, self.shards, self.size, self.trained = name, weights[0].shards(job), len(weights), len(trained)
        self.prefix = "expert " if weights[0].is_expert else ""  # Of its groups' names.
        self.replicas = job.expert_replicas if self.prefix else job.replicas
        self.is_head = bool(name) and weights[0].is_head
        self.gradient_bytes = sum(weight.numel * weight.itemsize for weight in trained)
        shard_sizes = [weight.shard_numel(job) * weight.itemsize for weight in weights]
        self.gathered = sum(rounded(self.shards * nbytes) for nbytes in shard_sizes)
        self.gather_bytes = self.shards * sum(shard_sizes)
        self.gather_buffer = rounded(self.gather_bytes) if self.shards > 1 else 0
        is_copied = job.precision == "mixed" or "parameters" in job.offload
        self.gather_input = rounded(sum(shard_sizes)) if is_copied else 0
        reduced_itemsize, values = getattr(torch, job.reduced_in).itemsize, sum(w.shard_numel(job) for w in trained)
        self.reduce_bytes = self.shards * values * reduced_itemsize
        self.reduce_input, self.reduce_output = rounded(self.reduce_bytes), rounded(values * reduced_itemsize)
        self.shard_gradient = rounded(sum(weight.shard_numel(job) * weight.updated_itemsize(job) for weight in trained))
        self.summed_gradient = sum(rounded(weight.numel * reduced_itemsize) for weight in trained)
        self.sums_in_place = all(weight.itemsize == reduced_itemsize for weight in trained)


class Replicas:
    """A later micro-batch adds each gradient to the first one's. As under DDP, only the last one reduces."""

    def __init__(self, job: Job, stages: Sequence[Stage], updated: frozenset[str], idle: Sequence[Weight] = ()) -> None:
        """`updated` names the weights that get a gradient. `idle` are those of layers that were not called."""
        self.job, self.stages, self.rounded = job, stages, job.device.rounded
        self.segments = [segment for stage in stages for segment in stage.segments]
        called = [weight for segment in self.segments for weight in segment.weights]
        self.weights = [*called, *idle]
        # With images in the data, the encoders that text alone leaves idle get gradients too.
        self.unseen = [w for w in self.weights if job.vision and w.trainable and w.name not in updated]
        self.updated = [*(weight for weight in called if weight.name in updated), *self.unseen]
        groups = collections.defaultdict(list)
        for weight in called:  # Under EP, a layer's experts are a unit of their own.
            groups[weight.name.rpartition(".")[0] if weight.is_expert and job.ep > 1 else weight.unit].append(weight)
        self.units = [Unit(name, members, updated, job) for name, members in groups.items()]
        self.unit_of = {weight.name: unit for unit in self.units for weight in groups[unit.name]}
        self.units_in = {
            each: list(dict.fromkeys(self.unit_of[w.name] for w in each.weights)) for each in self.segments
        }
        # All that one pass leaves for the next: the bytes of whole weights, whole gradients and reduced gradients.
        self.gathered: dict[str, int] = {}
        self.summed: dict[str, int] = {}
        self.reduced: dict[str, int] = {}
        self.events: list[ev.Event] = []
        self._known: dict[object, tuple[ev.PassEvents, list[dict[str, int]]]] = {}

    def step(self, order: Sequence[Pass], flushes: int = 1) -> list[tuple[list[ev.PassEvents], list[ev.Event]]]:
        """For each flush of the pipeline, the events of each of these passes, and those that end the flush."""
        step, with_gradients = [], set()
        state: list[dict[str, int]] = [{}, {}, {}]
        for flush in range(1, flushes + 1):
            passes = []
            for position, (phase, chunk) in enumerate(order, 1):
                accumulates, is_last = chunk in with_gradients, self.job.pp == 1 and position == len(order)
                key = phase, chunk, accumulates, is_last, *(frozenset(each.items()) for each in state)
                if key not in self._known:
                    self.gathered, self.summed, self.reduced = after = [*map(dict, state)]
                    self._known[key] = self._run_pass(phase, chunk, accumulates, is_last), after
                events, state = self._known[key]
                passes.append(events)
                if phase == "backward":
                    with_gradients.add(chunk)
            self.gathered, self.summed, self.reduced = state = [*map(dict, state)]
            self.events = []
            self.end_flush(is_last=flush == flushes)
            step.append((passes, [*self.events, self.update] if flush == flushes else self.events))
        return step

    def steady_passes(self) -> list[ev.PassEvents]:
        """The forwards and backwards of a micro-batch that is neither the step's first nor its last."""
        order = [Pass(phase, chunk) for chunk in range(len(self.stages)) for phase in ("forward", "backward")]
        [(passes, _)] = self.step(3 * order)
        return passes[len(order) : -len(order)]

    def _run_pass(self, phase: str, chunk: int, accumulates: bool, is_last: bool) -> ev.PassEvents:
        stage, self.events = self.stages[chunk], []
        self.phase, self.is_forward, self.accumulates, self.is_last = phase, phase == "forward", accumulates, is_last
        self.reduces = not self.is_forward and (is_last or not self.reduces_once)
        units = list(dict.fromkeys(unit for segment in stage.segments for unit in self.units_in[segment]))
        self.start_pass(stage.segments)
        for segment in stage.segments if self.is_forward else reversed(stage.segments):
            self.events.append(ev.Enter(segment))
            self.enter(segment)
            for span in segment.forward if self.is_forward else segment.backward:
                self.start_span(segment, span)
                self.events.append(span)
                for weight in span.finished:
                    self.receive_gradient(weight)
            self.leave(segment)
        self.events.append(ev.Send(stage.output_bytes if self.is_forward else stage.input_bytes))
        self.end_pass(units)
        if accumulates and not self.is_forward:
            sums = sum(map(self.accumulated_bytes, units))
            self.events.append(ev.Kernels("memory_bound", 3 * sums, sum(unit.trained for unit in units)))
        return ev.PassEvents(phase, chunk, stage, self.events)

    def allocate(self, category: Category, nbytes: int) -> None:
        self.events.append(ev.Allocate(category, nbytes))

    def scratch(self, module: str, operator: str, nbytes: int = 0) -> None:
        self.events.append(ev.Scratch((module, operator), nbytes))

    @property
    def reduces_once(self) -> bool:
        return True

    @functools.cached_property
    def update(self) -> ev.Update:
        return price_update(self.updated, self.job)

    def resident(self) -> dict[Category, int]:
        """What the rank holds through the whole step."""
        job, on_device = self.job, [] if "parameters" in self.job.offload else self.weights
        parameters = sum(self.rounded(weight.shard_numel(job) * weight.stored_itemsize(job)) for weight in on_device)
        buckets = sum(w.numel * w.stored_itemsize(job) for w in self.updated) if job.has_ddp_buckets else 0
        return {
            Category.PARAMETER: parameters,
            Category.OPTIMIZER: sum(map(self.rounded, self.update.state)),
            Category.GRADIENT: self.resident_gradients(),
            Category.OTHER: buckets + objective_of(job).reference_bytes(self.weights),
        }

    def resident_gradients(self) -> int:
        sizes = (weight.shard_numel(self.job) * weight.updated_itemsize(self.job) for weight in self.unseen)
        return 0 if "parameters" in self.job.offload else sum(map(self.rounded, sizes))

    def gradient_bytes(self) -> int:
        return sum(weight.shard_numel(self.job) * weight.updated_itemsize(self.job) for weight in self.updated)

    def accumulated_bytes(self, unit: Unit) -> int:
        """The size of the gradients to which a later micro-batch adds its own."""
        return unit.shard_gradient if self.reduces else unit.summed_gradient

    def start_pass(self, segments: Sequence[Segment]) -> None: ...

    def enter(self, segment: Segment) -> None: ...

    def start_span(self, segment: Segment, span: Span) -> None: ...

    def receive_gradient(self, weight: Weight) -> None:
        if not self.accumulates:
            itemsize = weight.updated_itemsize(self.job)
            self.allocate(Category.GRADIENT, self.rounded(weight.numel * itemsize))
            if itemsize != weight.itemsize:
                self.scratch(weight.name, "main gradient", self.rounded(weight.numel * weight.itemsize))

    def leave(self, segment: Segment) -> None:
        if self.reduces:
            self.send_gradients((unit for unit in self.units_in[segment] if unit.name), "next")

    def end_pass(self, units: list[Unit]) -> None:
        if self.reduces:
            self.send_gradients((unit for unit in units if not unit.name), None)

    def end_flush(self, *, is_last: bool) -> None:
        """A pipeline reduces its gradients only now."""
        if self.job.pp > 1 and is_last:
            self.send_gradients(self.units, None)

    def send_gradients(self, units: Iterable[Unit], overlap: ev.Overlap) -> None:
        for unit in units:
            if unit.trained:
                self.events += self.reduction(unit, overlap)

    def reduction(self, unit: Unit, overlap: ev.Overlap) -> list[ev.Event]:
        calls = 1 if self.job.comm_fusion else unit.trained
        return [ev.Collective("all_reduce", unit.reduce_bytes // unit.shards, f"{unit.prefix}replicas", calls, overlap)]
