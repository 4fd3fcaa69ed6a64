"""What DeepSpeed's ZeRO allocates around each segment, and in its update. The tests hold it to real DeepSpeed."""

import bisect
import itertools
from collections.abc import Sequence

from hp_census._inputs.job import Job
from hp_census._schedule.ledger import Ledger
from hp_census._schedule.profile import Segment
from hp_census._schedule.sharding import GATHERED, GRADIENT, TEMPORARY, Whole
from hp_census._schedule.update import Update
from hp_census._schedule.zero_gathering import gathered_by_segment
from hp_census._setup.weights import Weight

_FP32, _FP64 = 4, 8


class Zero(Whole):
    """A rank's gradients and gathered weights. In stages 1 and 2 it is the rank whose partition holds the most."""

    def __init__(self, job: Job, ledger: Ledger, segments: Sequence[Segment], updated: Sequence[Weight]) -> None:
        super().__init__(job, ledger)
        config, weights = job.zero_config, [weight for segment in segments for weight in segment.weights]
        width = next((weight.shape[-1] for weight in weights if weight.is_embedding), 0)
        self._bucket_size = width**2 if config.reduce_bucket_size is None else config.reduce_bucket_size
        self._itemsize = max(updated, key=lambda weight: weight.numel).itemsize
        self._on_host = bool({"optimizer", "parameters"} & set(job.offload))
        if job.zero == 3:
            pieces = [weight.shard_numel(job) for weight in updated]
            self._partition = self._kept = sum(pieces)
            self._largest_piece, self._group = max(pieces), _largest_group(pieces, config.sub_group_size)
        else:
            self._partition = self._group = -(-sum(weight.numel for weight in updated) // job.ranks)
            self._kept = _fullest_partition([weight.numel for weight in updated], job)
            self._largest_piece = min(max(weight.numel for weight in updated), self._partition)
        self._gathering = gathered_by_segment(segments, job, width) if job.zero == 3 else {}
        self._bucket: list[int] = []  # The elements of each gradient that waits to be reduced.
        self._unreduced: dict[str, Weight] = {}
        self._buffers = self._gathered = self._copies = 0
        self._has_new_copy = False
        if job.zero == 3:
            ledger.add(GRADIENT, (self._bucket_size + self._kept * (not self._on_host)) * self._itemsize)
        elif self._on_host:  # Gradients come back from the host through one buffer, to be accumulated.
            ledger.add(GRADIENT, max(weight.numel for weight in updated) * self._itemsize)

    def gradient_bytes(self, updated: Sequence[Weight]) -> int:
        if self._job.zero == 1:
            return sum(weight.numel for weight in updated) * self._itemsize
        return 0 if self._on_host and "parameters" not in self._job.offload else self._partition * self._itemsize

    def price_update(self) -> Update:
        """The optimizer sees flat fp32 partitions, one group at a time."""
        job = self._job
        if job.optimizer == "none":
            return Update([], 0, 0)
        moments = int(job.momentum) if job.optimizer == "sgd" else 2 + job.amsgrad
        if self._on_host:  # The host also has the main copy and the gradients, in fp32.
            return Update([], (moments + 2) * self._partition * _FP32, 0)
        has_main_copy = job.zero < 3 or self._itemsize < _FP32  # Stage 3 updates an fp32 partition where it is.
        state = [self._partition * _FP32] * (has_main_copy + moments)
        temporaries = 0 if job.optimizer == "sgd" else {"fused": 0, "foreach": 1, "loop": 2}[job.update_kernel]
        flattened = self._itemsize + _FP32 * (self._itemsize < _FP32)
        scratch = max(self._largest_piece * _FP64, self._group * max(flattened, _FP32 * (1 + temporaries)))
        return Update(state, 0, scratch)

    def start_pass(self, segments: Sequence[Segment], phase: str, *, is_last: bool) -> None:
        self._phase, self._is_last = phase, is_last

    def enter(self, segment: Segment) -> None:
        if (gathering := self._gathering.get((id(segment), self._phase))) is not None:
            self._hold_gathered(gathering.most)

    def leave(self, segment: Segment) -> None:
        if (gathering := self._gathering.get((id(segment), self._phase))) is not None:
            self._hold_gathered(gathering.after)

    def receive_gradient(self, weight: Weight) -> None:
        job = self._job
        if job.zero < 3 and not self._buffers:
            self._buffers = self._bucket_size * self._itemsize * (1 + job.zero_config.overlap_comm)
            self._ledger.add(TEMPORARY, self._buffers)
        if weight.name not in self._unreduced:
            self._ledger.add(GRADIENT, weight.numel * self._itemsize)
            self._unreduced[weight.name] = weight
        self._ledger.touch((weight.name, "gradient"))
        if job.zero > 1 or (job.zero_config.overlap_comm and self._is_last):
            self._add_to_bucket(self._unreduced.pop(weight.name))

    def end_pass(self) -> None:
        if self._phase == "forward" or (self._job.zero == 1 and not self._is_last):
            return
        while self._unreduced:  # Stage 1 reduces only now, and in the order of the model's parameters.
            self._add_to_bucket(self._unreduced.popitem()[1])
        self._reduce()
        # A later micro-batch's partition has been added to the first one's.
        freed = (self._copies > 1) * self._kept * self._itemsize
        self._ledger.add(GRADIENT, -freed)
        self._ledger.add(TEMPORARY, -self._buffers)
        self._buffers, self._copies, self._has_new_copy = 0, min(self._copies, 1), False

    def end_step(self) -> None:
        self._hold_gathered(0)

    def _hold_gathered(self, nbytes: int) -> None:
        self._ledger.add(GATHERED, nbytes - self._gathered)
        self._gathered = nbytes

    def _add_to_bucket(self, weight: Weight) -> None:
        """A gradient moves into the bucket. One that is larger waits where it is, for the next reduction."""
        if sum(self._bucket) + weight.numel > self._bucket_size:
            self._reduce()
        self._bucket.append(weight.numel)
        if weight.numel <= self._bucket_size:
            self._ledger.add(GRADIENT, -weight.numel * self._itemsize)

    def _reduce(self) -> None:
        if not self._bucket:
            return
        job, nbytes, site = self._job, sum(self._bucket) * self._itemsize, ("", "reduce")
        # The gradients are copied into one tensor, in stage 3 only if there are several. Gloo copies that once more.
        self._ledger.touch(site, nbytes * (1 if job.zero < 3 else (len(self._bucket) > 1) + (job.device.type == "cpu")))
        if self._on_host:  # The norm of a rank's piece of each gradient is taken in fp64, before the piece leaves.
            piece = -(-max(self._bucket) // job.ranks) if job.zero == 3 else min(max(self._bucket), self._partition)
            self._ledger.touch(("", "gradient norm"), piece * (_FP64 + self._itemsize * (job.zero == 3)))
        if job.zero < 3 and not self._on_host and not self._has_new_copy:
            self._copies, self._has_new_copy = self._copies + 1, True
            self._ledger.add(GRADIENT, self._kept * self._itemsize)
            self._ledger.touch(site)
        if sum(self._bucket) > self._bucket_size:
            self._ledger.add(GRADIENT, -nbytes)
        self._bucket = []


def _fullest_partition(sizes: list[int], job: Job) -> int:
    """Stages 1 and 2 cut the weights as one flat tensor. A rank keeps the whole gradient of any that it has part of."""
    if job.zero_config.round_robin_gradients:
        sizes = [size for rank in range(job.ranks) for size in sizes[rank :: job.ranks]]
    edges = list(itertools.accumulate(sizes, initial=0))
    each = -(-edges[-1] // job.ranks)
    return max(
        edges[bisect.bisect_left(edges, min(start + each, edges[-1]))] - edges[bisect.bisect_right(edges, start) - 1]
        for start in range(0, edges[-1], each)
    )


def _largest_group(sizes: list[int], limit: int) -> int:
    """Stage 3 ends a group of partitions once it has `limit` elements."""
    return max(itertools.accumulate(sizes, lambda group, size: size + group * (group < limit)))
