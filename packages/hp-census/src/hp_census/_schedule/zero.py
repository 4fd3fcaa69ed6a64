"""The events of DeepSpeed's ZeRO. The tests hold its memory and its traffic to real DeepSpeed."""

import bisect
import functools
import itertools
from collections.abc import Sequence

from hp_census._inputs.job import Job
from hp_census._schedule.events import Collective, Kernels, Overlap, Update
from hp_census._schedule.fsdp import GATHERED, GRADIENT, TEMPORARY
from hp_census._schedule.pipeline import Stage
from hp_census._schedule.profile import Segment
from hp_census._schedule.replicas import Replicas, Unit
from hp_census._schedule.update import count_moments
from hp_census._schedule.zero_gathering import gathered_by_segment, persistent_weights
from hp_census._setup.objectives import objective_of
from hp_census._setup.weights import Weight

_FP32, _FP64 = 4, 8


class Zero(Replicas):
    """In stages 1 and 2, the rank is the one whose partition holds the most."""

    def __init__(self, job: Job, stages: Sequence[Stage], updated: frozenset[str], idle: Sequence[Weight] = ()) -> None:
        super().__init__(job, stages, updated, idle)
        config, sizes = job.zero_config, [weight.numel for weight in self.updated] or [1]  # A stage may be frozen.
        # A later stage of a pipeline has no embedding, and ends with a norm or the head.
        width = next((weight for weight in self.weights if weight.is_embedding), self.weights[-1]).shape[-1]
        self._bucket_size = width**2 if config.reduce_bucket_size is None else config.reduce_bucket_size
        self._itemsize = max(self.updated or self.weights, key=lambda weight: weight.numel).itemsize
        self._on_host = bool({"optimizer", "parameters"} & set(job.offload))
        if job.zero == 3:
            pieces = [weight.shard_numel(job) for weight in self.updated]
            self._partition = self._kept = sum(pieces)
            self._largest_piece, self._group = max(pieces), _largest_group(pieces, config.sub_group_size)
        else:
            self._partition = self._group = -(-sum(sizes) // job.replicas)
            self._kept, self._largest_piece = _fullest_partition(sizes, job), min(max(sizes), self._partition)
        self._gathering = gathered_by_segment(self.segments, job, width) if job.zero == 3 else {}
        self._resent = persistent_weights(self.updated, job, width) if job.zero == 3 else self.updated
        self._overlaps = config.overlaps(job.zero)
        self._buffers = 0 if job.zero == 3 else self._bucket_size * self._itemsize * (2 if self._overlaps else 1)
        self._bucket: list[int] = []  # The elements of each gradient that waits to be reduced.

    @property
    def reduces_once(self) -> bool:
        """The later stages keep no whole gradients, so they cannot wait."""
        return self.job.zero == 1

    def resident_gradients(self) -> int:
        if self.job.zero == 3:
            return (self._bucket_size + (0 if self._on_host else self._kept)) * self._itemsize
        # Gradients come back from the host through one buffer, to be accumulated.
        return max((each.numel for each in self.updated), default=0) * self._itemsize if self._on_host else 0

    def gradient_bytes(self) -> int:
        if self.job.zero == 1:
            return sum(weight.numel for weight in self.updated) * self._itemsize
        return 0 if self._on_host and "parameters" not in self.job.offload else self._partition * self._itemsize

    @functools.cached_property
    def update(self) -> Update:
        """The optimizer sees flat fp32 partitions, one group at a time."""
        job = self.job
        update = Update(self.updated, [], partitions=1 if job.zero == 3 else job.replicas)
        if job.optimizer == "none":
            return update
        if self._on_host:  # The host also has the main copy and the gradients, in fp32.
            return update._replace(host_bytes=(count_moments(job) + 2) * self._partition * _FP32)
        state = [self._partition * _FP32] * count_moments(job)
        if job.zero < 3 or self._itemsize < _FP32:  # Stage 3 updates an fp32 partition where it is, with no main copy.
            state.append(self._partition * _FP32)
        temporaries = 0 if job.optimizer == "sgd" else {"fused": 0, "foreach": 1, "loop": 2}[job.update_kernel]
        flattened = self._itemsize + _FP32 if self._itemsize < _FP32 else self._itemsize
        scratch = max(self._largest_piece * _FP64, self._group * max(flattened, _FP32 * (1 + temporaries)))
        return update._replace(state=state, scratch=scratch)

    def accumulated_bytes(self, unit: Unit) -> int:
        return unit.gradient_bytes if self.job.zero == 1 else unit.gradient_bytes // self.job.replicas

    def start_pass(self, segments: Sequence[Segment]) -> None:
        self._has_buffers, self._new_partition = bool(self.summed), 0

    def enter(self, segment: Segment) -> None:
        if (gathering := self._gathering.get((segment, self.phase))) is not None:
            self._hold_gathered(gathering.most)
            self._gather(gathering.on_demand, None)

    def leave(self, segment: Segment) -> None:
        if (gathering := self._gathering.get((segment, self.phase))) is not None:
            self._gather(gathering.prefetched, "previous" if self._overlaps else None)
            self._hold_gathered(gathering.after)

    def receive_gradient(self, weight: Weight) -> None:
        if not self._has_buffers:
            self._has_buffers = True
            self.allocate(TEMPORARY, self._buffers)
        if weight.name not in self.summed:
            self.summed[weight.name] = weight.numel * self._itemsize
            self.allocate(GRADIENT, self.summed[weight.name])
        self.scratch(weight.name, "gradient")
        if self.reduces and (self.job.zero > 1 or self._overlaps):
            self._add_to_bucket(self.summed.pop(weight.name))

    def end_pass(self, units: list[Unit]) -> None:
        if self.reduces:
            self._reduce_the_rest()
        elif self.is_forward:  # An objective's passes without gradients have no segments of their own.
            for (_, phase), gathering in [*self._gathering.items()] * objective_of(self.job).frozen_forwards:
                if phase == "forward":
                    self._gather(gathering.on_demand + gathering.prefetched, "previous" if self._overlaps else None)

    def end_flush(self, *, is_last: bool) -> None:
        self._hold_gathered(0)
        if is_last and self.summed:  # A pipeline reduces its gradients only now.
            self._has_buffers, self._new_partition = True, 0
            self._reduce_the_rest()
        if is_last and self.job.optimizer != "none":  # The ranks exchange the updated parts of what they hold whole.
            self._gather([sum(weight.numel * weight.itemsize for weight in self._resent)], None)

    def _reduce_the_rest(self) -> None:
        while self.summed:  # Stage 1 reduces only now, and in the order of the model's parameters.
            self._add_to_bucket(self.summed.popitem()[1])
        self._reduce()
        if self.reduced:  # A later micro-batch's partition has been added to the first one's.
            self.allocate(GRADIENT, -self._new_partition)
        self.reduced[""] = self._new_partition
        self.allocate(TEMPORARY, -self._buffers if self._has_buffers else 0)

    def _gather(self, sizes: list[int], overlap: Overlap) -> None:
        """`sizes` are the bytes of each collective."""
        if nbytes := sum(sizes):
            self.events.append(Collective("all_gather", nbytes, "replicas", len(sizes), overlap))
            if self.job.zero == 3:  # It copies the ranks' pieces into whole weights.
                self.events.append(Kernels("data_parallel", 2 * nbytes, len(sizes)))

    def _hold_gathered(self, nbytes: int) -> None:
        self.allocate(GATHERED, nbytes - self.gathered.get("", 0))
        self.gathered[""] = nbytes

    def _add_to_bucket(self, nbytes: int) -> None:
        """A gradient moves into the bucket. One that is larger waits where it is, for the next reduction."""
        numel = nbytes // self._itemsize
        if sum(self._bucket) + numel > self._bucket_size:
            self._reduce()
        self._bucket.append(numel)
        if numel <= self._bucket_size:
            self.allocate(GRADIENT, -nbytes)

    def _reduce(self) -> None:
        if not self._bucket:
            return
        job, nbytes = self.job, sum(self._bucket) * self._itemsize
        # The gradients are copied into one tensor, in stage 3 only if there are several. Gloo copies that once more.
        flat = nbytes if job.zero < 3 or len(self._bucket) > 1 else 0
        self.scratch("", "reduce", flat + nbytes if job.zero == 3 and job.device.type == "cpu" else flat)
        # The norm of a rank's piece of each gradient is taken in fp64, before the piece leaves for the host.
        if self._on_host and job.zero == 3:
            self.scratch("", "gradient norm", -(-max(self._bucket) // job.ranks) * (_FP64 + self._itemsize))
        elif self._on_host:
            self.scratch("", "gradient norm", min(max(self._bucket), self._partition) * _FP64)
        elif job.zero < 3 and not self._new_partition:
            self._new_partition = self._kept * self._itemsize
            self.allocate(GRADIENT, self._new_partition)
            self.scratch("", "reduce")
        if sum(self._bucket) > self._bucket_size:
            self.allocate(GRADIENT, -nbytes)
        kind = "reduce_scatter" if job.zero == 3 else "all_reduce"
        self.events.append(Kernels("data_parallel", 4 * nbytes, len(self._bucket)))  # Into the bucket, and out of it.
        self.events.append(Collective(kind, nbytes, "replicas", 1, "later" if self._overlaps else None))
        self._bucket = []


def _fullest_partition(sizes: list[int], job: Job) -> int:
    """Stages 1 and 2 cut the weights as one flat tensor. A rank keeps the whole gradient of any that it has part of."""
    if job.zero_config.round_robin_gradients:
        sizes = [size for rank in range(job.replicas) for size in sizes[rank :: job.replicas]]
    edges = list(itertools.accumulate(sizes, initial=0))
    each = -(-edges[-1] // job.replicas)
    return max(
        edges[bisect.bisect_left(edges, min(start + each, edges[-1]))] - edges[bisect.bisect_right(edges, start) - 1]
        for start in range(0, edges[-1], each)
    )


def _largest_group(sizes: list[int], limit: int) -> int:
    """Stage 3 ends a group of partitions once it has `limit` elements."""
    return max(itertools.accumulate(sizes, lambda group, size: group + size if group < limit else size))
