"""Plays one rank's step from a profile: its stages, its micro-batches, FSDP around each segment, and the update."""

import itertools

import torch

from hp_census._inputs.job import Job
from hp_census._schedule.copies import copied_bytes
from hp_census._schedule.ledger import Ledger, Moment, Peak
from hp_census._schedule.pipeline import Stage, enough_micro_batches, order_of_passes, stages_by_rank
from hp_census._schedule.profile import Profile, Segment
from hp_census._schedule.rank_memory import RankMemory
from hp_census._schedule.sharding import Sharded, Whole
from hp_census._schedule.update import price_update
from hp_census._schedule.zero import Zero
from hp_census._trace.memory import Allocation, CallSite, Category


def needs_composing(job: Job) -> bool:
    """Whether the step is more than a full trace runs, which is one micro-batch under torch's own FSDP2."""
    if job.objective != "causal_lm" or job.has_ddp_buckets or not torch_can_shard(job):
        return True
    repeats = job.pp > 1 or job.micro_batches > 1
    return repeats or job.ep > 1 or job.precision == "master" or bool(job.offload) or job.vision or job.prefetch > 1


def torch_can_shard(job: Job) -> bool:
    """The FSDP2 of older torch takes no replicas on a CPU, and no fp32 adapters beside half-precision weights."""
    return torch.__version__ >= "2.9" or not job.uses_fsdp or (job.replicas == 1 and not job.lora)


def compose(profile: Profile, job: Job) -> list["RankStep"]:
    """The step of each of the pipeline's ranks."""
    return [RankStep(profile, job, rank, stages) for rank, stages in enumerate(stages_by_rank(profile, job))]


class RankStep:
    """Plays the step on construction. `peak` is then known, and `describe` works out the rest."""

    def __init__(self, profile: Profile, job: Job, rank: int, stages: list[Stage]) -> None:
        self._profile, self._job, self._stages = profile, job, stages
        self._segments = [segment for stage in stages for segment in stage.segments]
        self._ledger = ledger = Ledger()
        called = [weight for segment in self._segments for weight in segment.weights]
        self._weights = [*called, *(profile.idle if rank == 0 else ())]
        # With images in the data, the encoders that text alone leaves idle get gradients too.
        unseen = [w for w in self._weights if job.vision and w.trainable and w.name not in profile.updated]
        self._updated = [*(weight for weight in called if weight.name in profile.updated), *unseen]
        self._state = Sharded(job, ledger, self._segments, profile.updated) if job.uses_fsdp else Whole(job, ledger)
        if job.zero:
            self._state = Zero(job, ledger, self._segments, self._updated)
            self._update, unseen = self._state.price_update(), []
        else:
            self._update = price_update(self._updated, job)

        rounded, self._on_device = job.device.rounded, "parameters" not in job.offload
        if self._on_device:
            ledger.add(
                Category.PARAMETER, sum(rounded(w.shard_numel(job) * w.stored_itemsize(job)) for w in self._weights)
            )
            ledger.add(Category.GRADIENT, sum(rounded(w.shard_numel(job) * w.updated_itemsize(job)) for w in unseen))
        ledger.add(Category.OPTIMIZER, sum(map(rounded, self._update.state)))
        ledger.add(Category.OTHER, profile.resident + sum(map(self._pipeline_buffers, stages)))
        ledger.add(Category.OTHER, copied_bytes(self._weights, self._updated, job))
        self._play(rank)
        self.peak = max(peak.total for peak in ledger.peaks.values())

    def _pipeline_buffers(self, stage: Stage) -> int:
        """What is on its way to the neighbours. torch's stages also keep receive buffers for every micro-batch."""
        return self._crossing(stage) * (1 + self._job.micro_batches * (self._job.pp_buffers == "all"))

    def _crossing(self, stage: Stage) -> int:
        """The bytes that a stage receives for one micro-batch, which are as many as it sends."""
        received = 0 if stage.is_first else stage.segments[0].input_bytes
        return sum(map(self._job.device.rounded, (received, stage.output_bytes)))

    def _bases(self, stage: Stage) -> list[int]:
        """The bytes that a micro-batch holds in this stage when each segment begins."""
        first, start = stage.segments[0], 0
        if not stage.is_first:
            # A later stage makes the masks and rotary tables too, and is sent what the first one looks up. It keeps
            # that input for the backward, where the traced model frees an unsaved one twice: as the embedding's output
            # and as this layer's input.
            copies = 2 * (not first.saves_input) - (self._job.pp_buffers == "all")
            start = self._profile.segments[0].growth + copies * first.input_bytes
        # A layer's saved tensors leave for the host during the next layer, and return during that one's backward.
        away = [0, *(segment.offloaded(self._job.offload) for segment in stage.segments)]
        changes = (segment.growth - gone for segment, gone in zip(stage.segments[:-1], away, strict=False))
        return list(itertools.accumulate(changes, initial=start))

    def _play(self, rank: int) -> None:
        job, ledger, state = self._job, self._ledger, self._state
        bases = [self._bases(stage) for stage in self._stages]
        passes = order_of_passes(job, rank, enough_micro_batches(job, rank, job.micro_batches))
        alive, skipped = 0, job.micro_batches - len(passes) // (2 * job.chunks)
        # torch's 1F1B waits for each send in turn. Its other schedules hold what they have sent to the step's end.
        holds_sent = job.pp_buffers == "all" and job.pp_schedule != "1f1b"
        ledger.add(Category.OTHER, holds_sent * skipped * sum(map(self._crossing, self._stages)))
        for position, (phase, chunk) in enumerate(passes):
            stage, is_forward = self._stages[chunk], phase == "forward"
            waiting = bases[chunk][-1] + stage.segments[-1].waiting
            kept = self._profile.step.cuts.logit_bytes * (stage.is_last and job.pp > 1)  # A stage keeps its output.
            if job.chunks == 1 and passes[max(position - 2, 0) : position + 2] == [(phase, chunk)] * 4:
                # In a run of like passes, the peak is at one of its ends. Those between only add or free their own.
                alive += 1 if is_forward else -1
                ledger.add(Category.SAVED, (waiting + kept) * (1 if is_forward else -1))
                ledger.add(Category.OTHER, self._crossing(stage) * (holds_sent and not is_forward))
                continue
            alive += is_forward
            ledger.begin(phase, alive / job.chunks)
            held = 0 if is_forward else waiting  # What the ledger has of this micro-batch.
            received = 0 if is_forward or job.pp_buffers == "all" else stage.output_bytes
            ledger.add(Category.TEMPORARY, received)
            state.start_pass(stage.segments, phase, is_last=position == len(passes) - 1)
            pairs = list(zip(stage.segments, bases[chunk], strict=True))
            for segment, base in pairs if is_forward else reversed(pairs):
                held = self._play_segment(segment, base, held, is_forward=is_forward)
            ledger.add(Category.SAVED, (waiting if is_forward else 0) - held)
            state.end_pass()
            ledger.add(Category.SAVED, kept if is_forward else -kept)
            if holds_sent and not is_forward:
                ledger.add(Category.OTHER, self._crossing(stage))
            ledger.add(Category.TEMPORARY, -received)
            alive -= not is_forward
        state.end_step()
        if job.optimizer != "none":
            ledger.begin("optimizer", 0)
            ledger.touch(("", ""))
            ledger.touch(("", "update"), self._update.scratch)

    def _play_segment(self, segment: Segment, base: int, held: int, *, is_forward: bool) -> int:
        """`held` is what the ledger counts for this micro-batch. Returns the same for the end of the segment."""
        ledger, state = self._ledger, self._state
        level = 0 if is_forward else segment.waiting  # What the ledger counts beyond `base`.
        ledger.add(Category.SAVED, base + level - held)
        state.enter(segment)
        for span in [segment.forward] if is_forward else segment.backward:
            ledger.run(span, level)
            level = span.after
            for weight in span.finished:
                state.receive_gradient(weight)
        state.leave(segment)
        return base + level

    def moments(self, phase: str) -> list[Moment]:
        """The pass in which a phase peaks."""
        return self._ledger.peaks[phase].moments

    def describe(self) -> RankMemory:
        job, peaks = self._job, self._ledger.peaks
        peak = max(peaks.values(), key=lambda each: each.total)
        busiest = max(peaks["forward"], peaks["backward"], key=lambda each: each.total)
        saved = [each for segment in self._segments for each in segment.saved]
        site, held = CallSite(*peak.site), dict(peak.held)
        if peak.span is not None:
            site = self._profile.step.memory.call_site_at(_tick_of(peak)) or site
            in_span = sum(job.device.rounded(each.nbytes) for each in self._alive_at(peak) if _is_temporary(each))
            held[Category.TEMPORARY] += min(in_span, held[Category.SAVED])
            held[Category.SAVED] -= min(in_span, held[Category.SAVED])
        waiting = saved * (round(busiest.micro_batches) - 1)
        parameter_bytes = sum(weight.shard_numel(job) * weight.stored_itemsize(job) for weight in self._weights)
        gradient_bytes = self._state.gradient_bytes(self._updated)
        alive = max(each.micro_batches for each in peaks.values())
        offloaded = round(alive * sum(segment.offloaded(job.offload) for segment in self._segments))
        return RankMemory(
            timeline={phase: _levels(each) for phase, each in peaks.items()},
            held=held,
            site=site,
            activations=[*self._alive_at(busiest), *waiting] if busiest.span else [*saved, *waiting],
            saved=saved,
            parameter_bytes=parameter_bytes * self._on_device,
            gradient_bytes=gradient_bytes * self._on_device,
            optimizer_bytes=sum(self._update.state),
            host_bytes=self._update.host_bytes + offloaded + (parameter_bytes + gradient_bytes) * (not self._on_device),
            layers=[stage.layers for stage in self._stages],
            micro_batches_alive=alive,
        )

    def _alive_at(self, peak: Peak) -> list[Allocation]:
        """The traced allocations at the peak, less what the layers of other ranks have saved."""
        own = {(each.made_by, each.saved_by) for segment in self._segments for each in segment.saved}
        alive = self._profile.step.memory.alive_at(_tick_of(peak))
        return [each for each in alive if _is_temporary(each) or (each.made_by, each.saved_by) in own]


def _is_temporary(allocation: Allocation) -> bool:
    return allocation.category is Category.TEMPORARY


def _tick_of(peak: Peak) -> int:
    assert peak.span is not None
    return peak.span.start + peak.span.levels.index(peak.span.peak)


def _levels(peak: Peak) -> list[int]:
    return [total + level for total, span in peak.moments for level in (span.levels if span else [0])]
