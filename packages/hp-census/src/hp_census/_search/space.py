"""Lists the layouts of a job that its settings, its model and its trainer allow."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Collection, Iterator
from typing import Any

from hp_census._errors import LayoutError
from hp_census._inputs.job import MOST_BATCH_TOKENS, Job
from hp_census._setup.axes import AXES, Axis
from hp_census._setup.axes.axis import divisors
from hp_census._setup.quantized_layers import can_be_sharded
from hp_census._setup.structure import Outline

SYNCING = ("grad_sync", "reshard_after_forward", "reshard_after_backward")
_SHARDED: dict[str, Any] = {"grad_sync": "every", "reshard_after_backward": True}
# The settings that spread a job over its ranks.
DEGREES = frozenset({"fsdp", *SYNCING, *(name for axis in AXES for name in (axis.name, *axis.searched))})
_WITH_ZERO_1 = {name for axis in AXES if axis.name in ("tp", "pp") for name in (axis.name, *axis.searched)}
SEARCHED = DEGREES | {"batch_size", "recompute", "recompute_layers"}


class Space:
    """A *mesh* is a choice of each axis's degree and the micro-batch. Each has several ways to shard."""

    def __init__(
        self,
        job: Job,
        free: Collection[str],
        outline: Outline,
        *,
        only_reduces_memory: bool = False,
        as_read: Callable[[Job], Job | None] | None = None,
    ) -> None:
        """`free` names the settings that may change. With `only_reduces_memory`, none changes towards more memory.

        `as_read` gives a mesh as its trainer would run it, or None if that cannot.
        """
        self._as_read = as_read or (lambda mesh: mesh)
        self.job, self.outline, self.only_reduces_memory = job, outline, only_reduces_memory
        possible = {
            **{axis.name: bool(axis.degrees(Job(), outline)) for axis in AXES},
            "batch_size": outline.takes_tokens and job.global_batch is not None,
            "recompute": outline.depth > 0,
        }
        if job.trainer is not None and job.trainer.name == "torchrun":  # It has no parallel code of its own.
            possible |= {"ep": possible["ep"] and outline.has_ep_plan, "cp": possible["cp"] and job.is_ours}
        offered = SEARCHED if job.trainer is None else job.trainer.keys
        self.free = {name for name in free if name in offered and possible.get(name, True)}
        if job.device_map > 1:  # It goes with replicas alone.
            self.free -= DEGREES
        if job.quantize != "none" and not can_be_sharded(job) and not outline.experts and not job.uses_fsdp:
            self.free.discard("fsdp")  # Such weights stay whole, and their sharding is not priced.
        if job.zero:  # It shards over all the replicas, and only its first stage goes with other degrees.
            own = {"cp"} if job.trainer is not None and job.trainer.is_data_parallel else set()
            self.free -= DEGREES - own - (_WITH_ZERO_1 if job.zero == 1 else set())

    def meshes(self, world_size: int) -> Iterator[Job]:
        """Each is sharded as widely as it can be."""
        jobs = [dataclasses.replace(self.job, world_size=world_size)]
        for axis in AXES:
            jobs = [candidate for job in jobs for candidate in self._along(axis, job)]
        for job in (job for job in jobs if job.dp):
            dense, experts = self._shards(world_size // job.pp, job.tp, job.ep)
            for batch_size in self._batches(job.dp, job.cp):
                mesh = dataclasses.replace(job, batch_size=batch_size, fsdp=dense[-1], expert_fsdp=experts[-1])
                if self._is_valid(mesh) and (read := self._as_read(mesh)) is not None:
                    yield self._sharding_most(read)

    def _sharding_most(self, mesh: Job) -> Job:
        if mesh.pp == 1 or not mesh.uses_fsdp:
            return mesh
        return dataclasses.replace(mesh, **{name: _SHARDED[name] for name in self.free & set(_SHARDED)})

    def _along(self, axis: Axis, job: Job) -> Iterator[Job]:
        for degree in self._options(axis.name, axis.degrees(job, self.outline)):
            yield from axis.candidates(job, degree, self.outline, self.free)

    def shardings(self, mesh: Job) -> Iterator[Job]:
        dense, experts = self._shards(mesh.ranks // mesh.pp, mesh.tp, mesh.ep)
        for fsdp, expert_fsdp in itertools.product(dense, experts):
            job = dataclasses.replace(mesh, fsdp=fsdp, expert_fsdp=expert_fsdp)
            yield from (dataclasses.replace(job, **changes) for changes in self._syncing(job))

    def _options(self, name: str, values: Any) -> list[int]:
        own: int = getattr(self.job, name)
        return [each for each in values if each >= own or not self.only_reduces_memory] if name in self.free else [own]

    def _batches(self, dp: int, cp: int) -> list[int]:
        job = self.job
        sequences, left_over = divmod(job.global_batch or dp * job.batch_size, dp)
        sizes = [] if left_over else divisors(sequences)
        if "batch_size" not in self.free:
            return [job.batch_size] if job.batch_size in sizes else []
        most = job.batch_size if self.only_reduces_memory else MOST_BATCH_TOKENS * cp // job.seq_len
        # Halving both the micro-batch and CP leaves a rank the same tokens, with less traffic.
        return [size for size in sizes if size <= most and not ("cp" in self.free and math.gcd(size, cp) > 1)]

    def _shards(self, stage: int, tp: int, ep: int) -> tuple[list[int], list[int | None]]:
        """The choices of --fsdp and of --expert-fsdp, in rising order. Beyond one expert a rank, FSDP only pads."""
        job, experts = self.job, self.outline.experts
        dense = self._options("fsdp", divisors(stage // tp)) or [job.fsdp]
        if job.trainer is not None and job.trainer.shards_over_all:
            dense = [stage]
        if ep == 1 and experts and "fsdp" in self.free:
            dense = [each for each in dense if each <= experts] or dense[:1]
        if ep == 1 or "expert_fsdp" not in self.free:
            return dense, [job.expert_fsdp]
        least = job.expert_shards if self.only_reduces_memory and ep == job.ep else 1
        shards = [each for each in divisors(max(stage // ep, 1)) if least <= each <= (experts or 1) // ep]
        return dense, [*shards] or [least]

    def _syncing(self, job: Job) -> list[dict[str, Any]]:
        """What FSDP keeps unsharded between passes: as in the job itself, or more, or in a pipeline less."""
        own = {name: getattr(self.job, name) for name in SYNCING}
        gathered: dict[str, Any] = {"reshard_after_forward": False}
        if not job.uses_fsdp or self.only_reduces_memory:
            changes = []
        elif job.pp > 1 or job.micro_batches == 1:  # A pipeline keeps the rest by default.
            changes = [gathered]
        else:
            gathered |= {"reshard_after_backward": False}
            changes = [gathered, {"grad_sync": "last"}, gathered | {"grad_sync": "last"}]
        if job.uses_fsdp and job.pp > 1:
            changes.append(_SHARDED)
        found = [own, *(own | {name: each[name] for name in each if name in self.free} for each in changes)]
        return [each for index, each in enumerate(found) if each not in found[:index]]

    def _is_valid(self, mesh: Job) -> bool:
        try:
            mesh.check()
            mesh.stage_layers(max(self.outline.depth, 1))
        except LayoutError:
            return False
        return True
