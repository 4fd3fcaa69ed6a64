"""Lists the layouts of a job that its settings, its model and its trainer allow."""

import dataclasses
import itertools
import math
from collections.abc import Collection, Iterator
from typing import Any

from hp_census._errors import LayoutError
from hp_census._inputs.job import MOST_BATCH_TOKENS, Job
from hp_census._setup.structure import Outline

# The settings that spread a job over its ranks. `grad_sync` stands for `reshard_after_backward` too.
DEGREES = frozenset(
    {"fsdp", "expert_fsdp", "grad_sync", "tp", "sequence_parallel", "loss_parallel", "ep", "cp", "cp_scheme", "pp"}
    | {"pp_split"}
)
SEARCHED = DEGREES | {"batch_size", "recompute", "recompute_layers"}
_MOST_TP, _MOST_CP = 16, 64


def divisors(number: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})


class Space:
    """A *mesh* is a choice of the TP, EP, CP and PP degrees and the micro-batch. Each has several ways to shard."""

    def __init__(self, job: Job, free: Collection[str], outline: Outline, *, only_relieves: bool = False) -> None:
        """`free` names the settings that may change. With `only_relieves`, none changes towards more memory."""
        self.job, self.outline, self.only_relieves = job, outline, only_relieves
        possible = {
            "tp": outline.has_tp_plan,
            "ep": bool(outline.experts),
            "cp": outline.takes_tokens and bool(outline.heads),
            "batch_size": outline.takes_tokens and job.global_batch is not None,
            "recompute": outline.depth > 0,
        }
        offered = SEARCHED if job.trainer is None else job.trainer.keys
        self.free = {name for name in free if name in offered and possible.get(name, True)}
        if job.zero:  # It shards over all ranks, and goes with no other degree.
            self.free -= DEGREES

    def meshes(self, world_size: int) -> Iterator[Job]:
        """Each is sharded as widely as it can be."""
        job, outline = self.job, self.outline
        depths = (pp for pp in divisors(world_size) if pp <= max(outline.depth, 1))
        for pp in self._options("pp", depths):
            stage = world_size // pp
            widths = (tp for tp in divisors(math.gcd(stage, *outline.heads)) if tp <= _MOST_TP)
            experts = self._options("ep", divisors(math.gcd(stage, outline.experts or 1)))
            for tp in self._options("tp", widths):
                lengths = (cp for cp in divisors(math.gcd(stage // tp, job.seq_len)) if cp <= _MOST_CP)
                for cp in self._options("cp", lengths):
                    if not (dp := stage // (tp * cp)):
                        continue
                    shared = self._context(tp, cp) | {"world_size": world_size, "pp": pp, "tp": tp, "cp": cp}
                    shared["pp_split"] = job.pp_split if pp == job.pp else ()
                    for ep, batch_size, tensors in itertools.product(experts, self._batches(dp, cp), self._tensors(tp)):
                        fsdp, expert_fsdp = (each[-1] for each in self._shards(stage, tp, ep))
                        changes: dict[str, Any] = {**shared, **tensors, "fsdp": fsdp, "expert_fsdp": expert_fsdp}
                        if self._is_valid(mesh := dataclasses.replace(job, ep=ep, batch_size=batch_size, **changes)):
                            yield dataclasses.replace(mesh, **self._syncing(mesh)[-1]) if pp > 1 else mesh

    def shardings(self, mesh: Job) -> Iterator[Job]:
        dense, experts = self._shards(mesh.ranks // mesh.pp, mesh.tp, mesh.ep)
        for fsdp, expert_fsdp in itertools.product(dense, experts):
            job = dataclasses.replace(mesh, fsdp=fsdp, expert_fsdp=expert_fsdp)
            yield from (dataclasses.replace(job, **changes) for changes in self._syncing(job))

    def _options(self, name: str, values: Any) -> list[int]:
        own: int = getattr(self.job, name)
        return [each for each in values if each >= own or not self.only_relieves] if name in self.free else [own]

    def _batches(self, dp: int, cp: int) -> list[int]:
        job = self.job
        sequences, left_over = divmod(job.global_batch or dp * job.batch_size, dp)
        sizes = [] if left_over else divisors(sequences)
        if "batch_size" not in self.free:
            return [job.batch_size] * (job.batch_size in sizes)
        most = job.batch_size if self.only_relieves else MOST_BATCH_TOKENS * cp // job.seq_len
        # Halving both the micro-batch and CP leaves a rank the same tokens, with less traffic.
        return [size for size in sizes if size <= most and not ("cp" in self.free and math.gcd(size, cp) > 1)]

    def _context(self, tp: int, cp: int) -> dict[str, Any]:
        """Ulysses needs less memory and traffic than gathering, but the ranks must divide the heads."""
        job = self.job
        changes: dict[str, Any] = {} if job.trainer is None or cp == job.cp else {"ulysses_degree": None}
        if "cp_scheme" in self.free and cp > 1 and not job.ulysses_degree:
            changes["cp_scheme"] = "ulysses" if self._splits_heads(tp, cp) else "gather"
        return changes

    def _splits_heads(self, tp: int, groups: int) -> bool:
        queries, *keys = (max(heads // tp, 1) for heads in self.outline.heads or (groups * tp,))
        return queries % groups == 0 and all(heads % groups == 0 or groups % heads == 0 for heads in keys)

    def _tensors(self, tp: int) -> list[dict[str, bool]]:
        """Tensor parallelism is tried with sequence and loss parallelism, and with neither."""
        names = self.free & {"sequence_parallel", "loss_parallel"}
        return [dict.fromkeys(names, on) for on in ((True, False) if tp > 1 and names else (False,))]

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
        least = job.expert_shards if self.only_relieves and ep == job.ep else 1
        shards = [each for each in divisors(max(stage // ep, 1)) if least <= each <= (experts or 1) // ep]
        return dense, [*shards] or [least]

    def _syncing(self, job: Job) -> list[dict[str, Any]]:
        """A pipeline keeps weights and gradients unsharded through the step, unless it is told not to."""
        own = {"grad_sync": self.job.grad_sync, "reshard_after_backward": self.job.reshard_after_backward}
        if "grad_sync" not in self.free or job.pp == 1 or not job.uses_fsdp:
            return [own]
        return [own, {"grad_sync": "every", "reshard_after_backward": True}]

    def _is_valid(self, mesh: Job) -> bool:
        try:
            mesh.check()
            mesh.stage_layers(max(self.outline.depth, 1))
        except LayoutError:
            return False
        return self._splits_heads(mesh.tp, mesh.head_groups)
