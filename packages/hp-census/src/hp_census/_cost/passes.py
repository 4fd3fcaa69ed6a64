"""The time of one micro-batch's pass through one stage, with the transfers that run beside its kernels."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from hp_census._cost.links import exposed, host_seconds
from hp_census._cost.work import TracedWork, Work
from hp_census._inputs.job import Job
from hp_census._schedule.pipeline import Stage
from hp_census._schedule.profile import Segment
from hp_census._schedule.sharding import Unit, make_units
from hp_census._setup.axes import Ranks
from hp_census._setup.objectives import objective_of


class Duties(NamedTuple):
    """What a pass does beside running the model."""

    phase: str
    gathers_layers: bool
    gathers_root: bool
    reduces: bool
    accumulates: bool


class StageTimer:
    def __init__(
        self,
        stage: Stage,
        job: Job,
        groups: Mapping[str, Ranks],
        updated: frozenset[str],
        work_of: Callable[[Segment, str], TracedWork],
    ) -> None:
        self._stage, self._job, self._speed, self._groups, self._work_of = stage, job, job.speeds, groups, work_of
        unit_of = make_units((weight for segment in stage.segments for weight in segment.weights), updated, job)
        self._units = list(dict.fromkeys(unit_of.values()))
        self._root = [unit for unit in self._units if not unit.name]
        self._units_in = {
            segment: [unit for unit in dict.fromkeys(unit_of[weight.name] for weight in segment.weights) if unit.name]
            for segment in stage.segments
        }
        self._known: dict[Duties, Work] = {}

    def time_pass(self, duties: Duties) -> Work:
        if duties not in self._known:
            self._known[duties] = self._time_pass(duties)
        return self._known[duties]

    def time_reduction(self) -> Work:
        """Of all the stage's gradients, with no kernels beside it."""
        work = Work()
        return work.add(self._reduce(self._units, work))

    def _time_pass(self, duties: Duties) -> Work:
        """A segment's kernels run beside the gathering of the next one's weights, and the sending of the last one's."""
        work, is_forward = Work(), duties.phase == "forward"
        segments = self._stage.segments if is_forward else [s for s in reversed(self._stage.segments) if s.backward]
        if duties.gathers_root:
            work.add(self._gather(self._root, work))
        transfers, leaving, beside = Work(), Work(), 0.0
        for segment in segments:
            units = self._units_in[segment]
            if duties.gathers_layers:
                transfers.add(self._gather(units, work))
            swapped = host_seconds(self._speed, segment.offloaded(self._job.offload))
            transfers.seconds["offload"] += swapped
            self._overlap(work, transfers, beside)
            kernels = self._work_of(segment, duties.phase).among(self._groups)
            work.add(kernels)
            # Gradients can leave only after their segment, so they travel beside the one after it.
            transfers, beside = leaving, kernels.total
            leaving = self._reduce(units, work) if duties.reduces else Work()
        self._overlap(work, transfers, beside)
        # The reference's forward is in the last segment.
        if is_forward and self._job.uses_fsdp and objective_of(self._job).reference_forwards:
            self._overlap(work, self._gather([unit for unit in self._units if unit.name], work), beside)
        work.add(leaving)
        if duties.reduces:
            work.add(self._reduce(self._root, work))
        if duties.accumulates:
            sums = sum(unit.shard_gradient if duties.reduces else unit.summed_gradient for unit in self._units)
            work.launch(self._speed, "memory_bound", 3 * sums, sum(unit.trained for unit in self._units))
        return work

    def _overlap(self, work: Work, transfers: Work, kernels: float) -> None:
        if self._job.zero and not self._job.zero_config.overlap_comm:
            kernels = 0
        if total := transfers.total:
            share = exposed(self._speed, total, kernels) / total
            transfers.seconds.update({part: seconds * share for part, seconds in transfers.seconds.items()})
            work.add(transfers)

    def _start(self, work: Work, transfers: Work, kind: str, nbytes: int, group: Ranks, weights: int) -> None:
        """Start a unit's collective, which without `comm_fusion` is one for each of its weights."""
        if group.size > 1:
            calls = 1 if self._job.comm_fusion else weights
            work.start_collectives(self._speed, "data_parallel", calls)
            transfers.transfer(self._speed, "data_parallel", kind, nbytes / calls, group, calls)

    def _gather(self, units: list[Unit], work: Work) -> Work:
        """Returns the transfers. FSDP's copies into and out of its buffers are kernels, and are added to `work`."""
        transfers = Work()
        for unit in units:
            shards = self._groups["expert shards" if unit.is_expert else "shards"]
            self._start(work, transfers, "all_gather", unit.gather_bytes, shards, unit.size)
            work.launch(self._speed, "data_parallel", 2 * unit.gather_bytes + unit.gather_input, 2)
            if "parameters" in self._job.offload:
                transfers.seconds["offload"] += host_seconds(self._speed, unit.gather_input)
        return transfers

    def _reduce(self, units: list[Unit], work: Work) -> Work:
        transfers = Work()
        for unit in (unit for unit in units if unit.trained):
            shards, replicas = (self._groups["expert " * unit.is_expert + axis] for axis in ("shards", "replicas"))
            self._start(work, transfers, "reduce_scatter", unit.reduce_bytes, shards, unit.trained)
            self._start(work, transfers, "all_reduce", unit.reduce_bytes // shards.size, replicas, unit.trained)
            if self._job.uses_fsdp:
                work.launch(self._speed, "data_parallel", unit.gradient_bytes + unit.reduce_bytes)
            if "parameters" in self._job.offload:
                transfers.seconds["offload"] += host_seconds(self._speed, unit.shard_gradient)
        return transfers
