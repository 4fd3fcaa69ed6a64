"""The events of Megatron's optimizer. A rank holds its weights and one buffer of all their gradients."""

import functools

from hp_census._inputs.job import MegatronOptimizer
from hp_census._schedule.events import Collective, Event, Overlap, Update
from hp_census._schedule.replicas import Replicas, Unit
from hp_census._schedule.update import count_moments
from hp_census._setup.weights import Weight

_FP32 = 4


class Megatron(Replicas):
    """The distributed optimizer divides the main copy and the moments evenly among a weight's replicas."""

    @property
    def options(self) -> MegatronOptimizer:
        assert self.job.megatron is not None
        return self.job.megatron

    def resident_gradients(self) -> int:
        return self.gradient_bytes()

    def gradient_bytes(self) -> int:
        return sum(weight.numel for weight in self.updated) * self.options.gradient_itemsize

    def _sharers(self, *, is_expert: bool) -> int:
        job = self.job
        if not self.options.is_distributed:
            return 1
        # Without EP, the ranks of a TP group hold the same experts too.
        return job.ranks // (job.pp * job.ep) if is_expert else job.replicas

    @functools.cached_property
    def update(self) -> Update:
        job, options = self.job, self.options
        update = Update(self.updated, [], partitions=self._sharers(is_expert=False))
        if job.optimizer == "none":
            return update
        values = sum(-(-weight.numel // self._sharers(is_expert=weight.is_expert)) for weight in self.updated)
        main = 0 if job.dtype == "float32" else values * _FP32
        moments = sum(values * size for size in (*options.moment_itemsizes, _FP32)[: count_moments(job)])
        share = options.offloaded_share if "optimizer" in job.offload else 0
        # Only the precision-aware optimizer keeps the main copy where it updates it.
        on_host = int(share * (moments + main if options.is_precision_aware else moments))
        return update._replace(state=[main + moments - on_host], host_bytes=on_host)

    def receive_gradient(self, weight: Weight) -> None:
        self.scratch(weight.name, "main gradient", self.rounded(weight.numel * weight.itemsize))

    def reduction(self, unit: Unit, overlap: Overlap) -> list[Event]:
        """The updated weights are gathered after the update. That is timed here, with the reduction."""
        if not self.options.is_distributed:
            return super().reduction(unit, overlap)
        group = f"{unit.prefix}replicas"
        return [
            Collective("reduce_scatter", unit.reduce_bytes, group, 1, overlap),
            Collective("all_gather", unit.gradient_bytes, group, 1, overlap),
        ]
