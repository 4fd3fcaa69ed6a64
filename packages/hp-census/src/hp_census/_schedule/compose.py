"""Reads a rank's memory from the events of its step, and adds the activations and the pipeline's buffers."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hp_census._inputs.job import Job
from hp_census._schedule.device_map import returned_bytes, stages_by_device
from hp_census._schedule.events import Allocate, Enter, Event, PassEvents, Scratch, Send
from hp_census._schedule.imbalance import imbalance_margin
from hp_census._schedule.ledger import Ledger, Moment, Peak
from hp_census._schedule.pipeline import Stage, enough_micro_batches, order_of_passes, stages_by_rank
from hp_census._schedule.profile import Profile, Segment, Span
from hp_census._schedule.rank_memory import RankMemory
from hp_census._schedule.strategies import strategy_of
from hp_census._setup.images import waiting_image_bytes
from hp_census._setup.objectives import rollout
from hp_census._setup.objectives.frozen import frozen_model_bytes
from hp_census._setup.weights import Weight
from hp_census._trace.memory import Allocation, CallSite, Category

SAVED, TEMPORARY, OTHER = Category.SAVED, Category.TEMPORARY, Category.OTHER


def needs_composing(job: Job) -> bool:
    """Whether the step is more than a full trace runs, which is one micro-batch on whole weights and an update."""
    if job.uses_fsdp or job.has_ddp_buckets or job.activation_budget or job.head is not None:
        return True
    repeats = job.pp > 1 or job.device_map > 1 or job.micro_batches > 1
    return repeats or job.ep > 1 or job.precision == "master" or bool(job.offload) or job.vision


def compose(profile: Profile, job: Job) -> list["RankStep"]:
    """The step of each of the pipeline's ranks, or of each device in a device map."""
    if profile.placement is not None:
        return [RankStep(profile, job, 0, [stage], idle) for stage, idle in stages_by_device(profile)]
    return [RankStep(profile, job, rank, stages) for rank, stages in enumerate(stages_by_rank(profile, job))]


class _Fullest(NamedTuple):
    """The pass in which a phase peaks."""

    total: int
    before: dict[Category, int]
    ledger: Ledger
    micro_batches: float  # How many have run the forward of all the rank's stages, and not yet the backward.


class RankStep:
    """Plays the step on construction. `peak` is then known, and `describe` works out the rest."""

    def __init__(
        self, profile: Profile, job: Job, rank: int, stages: list[Stage], idle: Sequence[Weight] | None = None
    ) -> None:
        """`idle` are the rank's weights in layers that are not called. By default the first rank has them all."""
        if idle is None:
            idle = profile.idle if rank == 0 else ()
        self._profile, self._job, self._stages = profile, job, stages
        self._strategy = strategy = strategy_of(job, stages, profile.updated, idle)
        self._held = dict.fromkeys(Category, 0) | strategy.resident()
        self._fullest: dict[str, _Fullest] = {}
        # torch's stages keep receive buffers for every micro-batch. Its 1F1B waits for each send in turn, and its other
        # schedules hold what they have sent to the step's end.
        self._keeps_buffers = job.pp_buffers == "all" and job.device_map == 1
        self._holds_sent = self._keeps_buffers and job.pp_schedule != "1f1b"
        played = enough_micro_batches(job, rank, job.flush_size)
        buffers = 1 + job.flush_size if self._keeps_buffers else 1
        if self._holds_sent:
            buffers += job.flush_size - played
        self._held[OTHER] += profile.resident + buffers * sum(map(self._crossing, stages))
        self._held[OTHER] += frozen_model_bytes(job, profile.teacher)
        self._held[OTHER] += waiting_image_bytes(job)
        if job.rollout is not None:
            self._generate()
        if profile.scoring_bytes:
            self._score()

        ledger_of, alive = functools.cache(self._read_pass), 0
        for passes, ending in strategy.step(order_of_passes(job, rank, played), min(job.flushes, 3)):
            for each in passes[:-1]:
                if each.phase == "forward":
                    alive += 1
                    self._play("forward", ledger_of(each), alive)
                else:
                    self._play("backward", ledger_of(each), alive)
                    alive -= 1
            self._play("backward", _read(ending, self._read_pass(passes[-1])), alive)
            alive = 0
            if self._holds_sent:
                self._held[OTHER] -= played * sum(map(self._crossing, stages))
        if job.optimizer != "none":
            update = [Scratch(("", "")), Scratch(("", "update"), strategy.update.scratch)]
            self._play("optimizer", _read(update, Ledger()), 0)
        self.peak = max(each.total for each in self._fullest.values())

    @property
    def unbalanced_peak(self) -> int:
        """The peak with the margin for uneven routing, which leaves the optimizer's update as it is."""
        passes = [self._fullest["forward"], self._fullest["backward"]]
        kept = (each.routed_saved for each in self._strategy.segments if "activations" not in self._job.offload)
        saved = sum(kept) * max(each.micro_batches for each in passes)
        margin = imbalance_margin(self._job, saved, self._profile.routed_peak)
        return max(self.peak, max(each.total for each in passes) + margin)

    def _generate(self) -> None:
        """Generation comes before the step's first forward, when there are no gradients. It counts as a forward."""
        job, ledger = self._job, Ledger()
        gathered = rollout.gathered_bytes(job, self._strategy.weights) if job.rollout == "model" else 0
        engine = rollout.engine_bytes(job)
        if syncing := rollout.sync_bytes(job, self._strategy.weights):
            ledger.observe(TEMPORARY, syncing, None, ("", "sync weights"))
        parts = {"model": Category.PARAMETER, "optimizer": Category.OPTIMIZER}
        away = {parts[name]: self._held[parts[name]] for name in job.rollout_offloads if job.rollout_sleeps}
        for category, nbytes in away.items():
            ledger.add(category, -nbytes)
        ledger.add(OTHER, engine)
        ledger.add(Category.GATHERED, gathered)
        ledger.observe(TEMPORARY, self._profile.generation_bytes, None, ("", "generate"))
        ledger.add(Category.GATHERED, -gathered)
        if job.rollout_sleeps:
            ledger.add(OTHER, -engine)
        for category, nbytes in away.items():
            ledger.add(category, nbytes)
        self._play("forward", ledger, 0)

    def _score(self) -> None:
        """Passes that score a whole batch before its first update. The optimizer's state may still be on the host."""
        ledger, gathered = Ledger(), rollout.gathered_bytes(self._job, self._strategy.weights)
        away = self._held[Category.OPTIMIZER] if "optimizer" in self._job.rollout_offloads else 0
        ledger.add(Category.OPTIMIZER, -away)
        ledger.add(Category.GATHERED, gathered)
        ledger.observe(TEMPORARY, self._profile.scoring_bytes, None, ("", "score"))
        ledger.add(Category.GATHERED, -gathered)
        ledger.add(Category.OPTIMIZER, away)
        self._play("forward", ledger, 0)

    def _play(self, phase: str, ledger: Ledger, alive: int) -> None:
        total = sum(self._held.values()) + ledger.peak.total
        if phase not in self._fullest or total > self._fullest[phase].total:
            self._fullest[phase] = _Fullest(total, self._held, ledger, alive / self._job.chunks)
        self._held = {category: nbytes + ledger.held[category] for category, nbytes in self._held.items()}

    def _crossing(self, stage: Stage) -> int:
        """The bytes that a stage receives for one micro-batch, which are as many as it sends."""
        if self._job.device_map > 1:  # There are no buffers for it.
            return 0
        return sum(map(self._job.device.rounded, (stage.input_bytes, stage.output_bytes)))

    def _bases(self, stage: Stage) -> dict[Segment, int]:
        """The bytes that a micro-batch holds in this stage when each segment begins."""
        start = 0
        if not stage.is_first:  # It makes the masks and rotary tables too, and is sent what the first stage looks up.
            start = self._profile.segments[0].growth
            # It keeps that input for the backward, where the traced model frees an unsaved one twice: as the
            # embedding's output and as this layer's input.
            if not stage.segments[0].saves_input:
                start += 2 * stage.input_bytes
            if self._keeps_buffers:  # The input is in one of them.
                start -= stage.input_bytes
        # A layer's saved tensors leave for the host during the next layer, and return during that one's backward.
        away = [0, *(segment.offloaded(self._job.offload) for segment in stage.segments)]
        changes = (segment.growth - gone for segment, gone in zip(stage.segments[:-1], away, strict=False))
        return dict(zip(stage.segments, itertools.accumulate(changes, initial=start), strict=True))

    def _read_pass(self, each: PassEvents) -> Ledger:
        ledger, stage, is_forward = Ledger(), each.stage, each.phase == "forward"
        bases = self._bases(stage)
        waiting = bases[stage.segments[-1]] + stage.segments[-1].waiting
        held = 0 if is_forward else waiting  # What the rank has of this micro-batch's activations.
        received = 0 if is_forward or self._keeps_buffers else stage.output_bytes
        ledger.add(TEMPORARY, received)
        for event in each.events:
            if isinstance(event, Enter):
                base = bases[event.segment]
                now = base if is_forward else base + event.segment.waiting
            elif isinstance(event, Span):
                ledger.observe(SAVED, base - held, event)
                now = base + event.after
            elif isinstance(event, Send):
                now = waiting if is_forward else 0
            else:
                _read([event], ledger)
                continue
            ledger.add(SAVED, now - held)
            held = now
        ledger.add(TEMPORARY, -received)
        if is_forward and stage.is_first and self._job.device_map > 1:
            ledger.observe(TEMPORARY, returned_bytes(self._profile, self._job), None, ("", "logits sent back"))
        if stage.is_last and self._job.pp > 1:  # A stage keeps its output.
            logits = self._profile.step.cuts.logit_bytes
            ledger.add(SAVED, logits if is_forward else -logits)
        if self._holds_sent and not is_forward:
            ledger.add(OTHER, self._crossing(stage))
        return ledger

    def moments(self, phase: str) -> list[Moment]:
        """The pass in which a phase peaks."""
        _, before, ledger, _ = self._fullest[phase]
        start = sum(before.values())
        return [Moment(start + total, span) for total, span in ledger.moments or [Moment(0, None)]]

    def describe(self) -> RankMemory:
        job, strategy = self._job, self._strategy
        fullest = max(self._fullest.values(), key=lambda each: each.total)
        busiest = max(self._fullest["forward"], self._fullest["backward"], key=lambda each: each.total)
        peak, saved = fullest.ledger.peak, [each for segment in strategy.segments for each in segment.saved]
        site, held = CallSite(*peak.site), {key: nbytes + peak.held[key] for key, nbytes in fullest.before.items()}
        if peak.span is not None:
            site = self._profile.step.memory.call_site_at(_tick_of(peak)) or site
            in_span = (each.nbytes for each in self._alive_at(peak, saved) if each.category is TEMPORARY)
            temporaries = min(sum(map(job.device.rounded, in_span)), held[SAVED])
            held[TEMPORARY] += temporaries
            held[SAVED] -= temporaries
        running = self._alive_at(busiest.ledger.peak, saved) if busiest.ledger.peak.span else saved
        alive = max(each.micro_batches for each in self._fullest.values())
        offloaded = round(alive * sum(segment.offloaded(job.offload) for segment in strategy.segments))
        parameters = sum(weight.shard_numel(job) * weight.stored_itemsize(job) for weight in strategy.weights)
        gradients, host_bytes = strategy.gradient_bytes(), strategy.update.host_bytes + offloaded
        if "parameters" in job.offload:
            parameters, gradients, host_bytes = 0, 0, host_bytes + parameters + gradients
        return RankMemory(
            timeline={phase: _levels(self.moments(phase)) for phase in self._fullest},
            held=held,
            site=site,
            activations=running + saved * (round(busiest.micro_batches) - 1),
            saved=saved,
            parameter_bytes=parameters,
            gradient_bytes=gradients,
            optimizer_bytes=sum(strategy.update.state),
            host_bytes=host_bytes,
            layers=[stage.layers for stage in self._stages],
            micro_batches_alive=alive,
            imbalance_bytes=self.unbalanced_peak - self.peak,
        )

    def _alive_at(self, peak: Peak, saved: Sequence[Allocation]) -> list[Allocation]:
        """The traced allocations at the peak, less what the layers of other ranks have saved."""
        own = {(each.made_by, each.saved_by) for each in saved}
        alive = self._profile.step.memory.alive_at(_tick_of(peak))
        return [each for each in alive if each.category is TEMPORARY or (each.made_by, each.saved_by) in own]


def _read(events: Iterable[Event], ledger: Ledger) -> Ledger:
    for event in events:
        if isinstance(event, Allocate):
            ledger.add(event.category, event.nbytes)
        elif isinstance(event, Scratch):
            ledger.observe(TEMPORARY, event.nbytes, None, event.site)
    return ledger


def _tick_of(peak: Peak) -> int:
    assert peak.span is not None
    return peak.span.start + peak.span.levels.index(peak.span.peak)


def _levels(moments: Iterable[Moment]) -> list[int]:
    return [total + level for total, span in moments for level in (span.levels if span else [0])]
