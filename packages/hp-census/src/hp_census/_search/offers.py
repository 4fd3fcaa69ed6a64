"""What a search may offer: only layouts that the job's trainer can run, in each way in which it can shard."""

import dataclasses
import importlib.util
from collections.abc import Callable, Collection
from typing import Any

from hp_census._errors import CensusError
from hp_census._inputs.job import STOCK, VENDOR, Job
from hp_census._inputs.options import flag_of
from hp_census._inputs.unpriced import UNKNOWN_RANKS, may_lower
from hp_census._search.changes import changed_settings, describe_layout
from hp_census._search.layouts import PricedLayout
from hp_census._search.trainers import Trainers, stated_settings
from hp_census._write import hyperparallel
from hp_census._write.drafts import Draft, Drafts
from hp_census._write.edits import REMOVED, Appended
from hp_census._write.settings import as_flags, in_effect
from hp_census._write.sharding import Sharding
from hp_census._write.trainer_jobs import TrainerWriter

_LOSS_CHUNK = 1024  # As in HyperParallel's recipes.


@dataclasses.dataclass
class Offers:
    """Without `drafts`, as for a model with no trainer, there is only the job's own way, and every layout stands."""

    own: Job
    given: Collection[str]  # The options that flags fix.
    depth: int
    drafts: Drafts | None = None
    finish: Callable[[Job], Job] = lambda job: job  # Adds what the model's config says of a job.
    is_named: bool = False  # Whether --trainer or --write is given.
    trainers: Trainers | None = None  # For a model with no trainer.

    def ways(self, job: Job, ranks: int, *, fused: bool = False, shards_most: bool = False) -> list[Job]:
        """The job in each way that its trainer has to spread it over `ranks`. Its own way comes first.

        With `fused`, they are under hp-fuse, if the job is not yet and could be. `shards_most` leaves out the other
        ways that keep the weights whole.
        """
        if self.drafts is None or not isinstance(self.drafts.writer, TrainerWriter):
            return [] if fused else self._with_entries(job)
        may_fuse = job.plan in (STOCK, VENDOR) and "plan" not in self.given and importlib.util.find_spec("hp_modules")
        if fused and not (may_fuse and self.is_named):
            return []
        found = [] if fused else [job]
        for sharding in [*([{}] if fused else []), *self._shardings(job, ranks, shards_most)]:
            settings = {"world_size": ranks, "global_batch": None, **sharding} | ({"plan": Job.plan} if fused else {})
            way = self._job_of(settings)
            # DDP may train the half-precision weights themselves, which is another job than one with fp32 weights.
            if way is not None and (way.precision != "pure" or job.precision == "pure"):
                found.append(dataclasses.replace(way, global_batch=job.global_batch, activation_budget=None))
        return list(map(_with_sequence_parallelism, found))

    def as_read(self, job: Job) -> Job | None:
        """The layout as its trainer's reader finds it in the file that would be written, or None if there is none."""
        if self.drafts is None:
            return job
        read = self._job_of(self._settings(job))
        return read and dataclasses.replace(
            read, global_batch=job.global_batch, activation_budget=job.activation_budget
        )

    def stands(self, job: Job) -> bool:
        """Whether the file that would be written is this very job."""
        if self.drafts is None:
            return True
        read = self._job_of(self._settings(job))
        return read is not None and self._compared(read) == self._compared(job)

    def draft(self, job: Job) -> Draft:
        assert self.drafts is not None
        return self.drafts.make(self._settings(job))

    def outline(self, layout: PricedLayout) -> dict[str, Any]:
        """An entry of the JSON's `tried`."""
        entry, trainer = describe_layout(self.own, layout, self.depth), self.own.trainer
        if trainer is None:
            return entry
        if trainer.name == "torchrun" or (self.drafts is not None and self.drafts.is_new):  # Flags say it all.
            return entry | {"keys": None}
        if trainer.is_data_parallel and (sharding := Sharding.of(layout.job, {})) != Sharding.of(self.own, {}):
            entry["sharding"] = str(sharding)
            if not self.is_named:  # Only with it do the flags stand for the files that would be written.
                entry["flags"] += ["--trainer", trainer.name]
        return entry

    def describe(self, layout: PricedLayout, *, names_trainers: bool = True, is_remedy: bool = False) -> dict[str, Any]:
        """An entry of the JSON's `search`, or its `remedy`."""
        entry = self.outline(layout)
        if self.own.trainer is not None:
            entry["trainers"] = [self.own.trainer.name]
        elif names_trainers:
            entry["trainers"] = self.trainers.of(layout) if self.trainers else []
        if self.own.trainer is None and set(entry["trainers"] or ()) - {"torchrun"} and not is_remedy:
            stated = {name: each for name, each in stated_settings(layout.job).items() if name not in self.given}
            entry["flags"] += as_flags(
                {name: each for name, each in stated.items() if flag_of(name) not in entry["flags"]}
            )
        if self.drafts is not None and entry["keys"] is not None:
            before = self.drafts.make({"global_batch": None}, is_searched=True).keys
            keys = {key: value for key, value in self.draft(layout.job).keys.items() if before.get(key) != value}
            entry["keys"] |= {key: _shown(value) for key, value in keys.items() if not _is_of_launch(key)}
        return entry

    def _settings(self, job: Job) -> dict[str, Any]:
        """The global batch is stated where the job's own keys may not give it.

        A search's --global-batch is no flag of the drafts. A DeepSpeed config that the layout replaces may have set
        the batch. And a train.yaml's is priced rounded up, where it does not divide among the ranks.
        """
        total = {"global_batch": self.own.global_batch} if "global_batch" in self.given else {}
        if job.dp and (self.own.zero or (job.global_batch or 0) % (job.batch_size * job.dp)):
            total = {"global_batch": in_effect(job)["global_batch"]}
        return total | changed_settings(self.own, job, self.depth)

    def _job_of(self, settings: dict[str, Any]) -> Job | None:
        assert self.drafts is not None
        try:
            job = self.finish(self.drafts.make(settings).job)
        except CensusError:
            return None
        known = [item for item in self.own.unpriced if UNKNOWN_RANKS not in item]
        if len([item for item in job.unpriced if UNKNOWN_RANKS not in item]) > len(known):
            return None
        return dataclasses.replace(job, speed=self.own.speed)

    def _compared(self, job: Job) -> dict[str, Any]:
        """A pipeline's even cut and the recomputation of all layers can each be said in two ways."""
        layers = job.recompute != "none" and tuple(job.recompute_layers or range(self.depth))
        return in_effect(job) | {"pp_split": job.stage_layers(self.depth), "recompute_layers": layers}

    def _shardings(self, job: Job, ranks: int, shards_most: bool) -> list[dict[str, Any]]:
        """The settings for each other way of `Trainer`: DDP, the stages of ZeRO, and FSDP2."""
        unknown = [item for item in job.unpriced if UNKNOWN_RANKS not in item]
        # An option that is not priced, such as another optimizer, may not work under another sharding.
        if ranks == 1 or may_lower(unknown) or {"accelerate", "deepspeed", "offload"} & set(self.given):
            return []
        ways = [] if shards_most else [Sharding(stage, False, True, ()) for stage in (0, 1, 2)]
        if job.quantize == "none":  # To shard quantized weights takes settings of their own.
            ways += [Sharding(3, False, True, ()), Sharding(0, True, True, ())]
            ways += [] if shards_most else [Sharding(0, True, False, ())]
        ways = [way for way in ways if way.runs_on(job.device)]
        own, fields = Sharding.of(job, {}), {"zero": "zero", "fsdp": "is_fsdp", "reshard_after_forward": "reshards"}
        fixed = [field for name, field in fields.items() if name in self.given]
        return [
            {
                "zero": way.zero,
                "fsdp": ranks if way.is_fsdp else 1,
                "reshard_after_forward": way.reshards,
                "offload": (),
            }
            for way in ways
            if way != own and all(getattr(way, field) == getattr(own, field) for field in fixed)
        ]

    def _with_entries(self, job: Job) -> list[Job]:
        """A train.yaml that is to be written can gain the entries for CP and EP, and the chunked loss."""
        if not self.is_named or self.drafts is None or job.trainer is None or job.trainer.name != "hyperparallel":
            return [job]
        changes, keys = self.drafts.changes(), dict(job.trainer.keys)
        for degree in ("cp", "ep"):
            if degree not in keys and hyperparallel.entries_for(degree, changes):
                keys[degree] = f"accelerator.{degree}_size"
                keys |= {"cp_scheme": ""} if degree == "cp" else {}
        job = dataclasses.replace(job, trainer=job.trainer._replace(keys=keys))
        is_split = job.loss_parallel or (job.tp > 1 and "tp" in self.given) or (job.pp > 1 and "pp" in self.given)
        if job.loss_chunk or is_split or "loss_chunk" in self.given or not hyperparallel.has_chunked_loss(changes):
            return [job]
        whole = {name: key for name, key in keys.items() if name not in ("tp", "pp", "pp_split", "loss_parallel")}
        chunked: dict[str, Any] = {
            "tp": 1,
            "pp": 1,
            "pp_split": (),
            "sequence_parallel": False,
            "loss_chunk": _LOSS_CHUNK,
        }
        return [job, dataclasses.replace(job, trainer=job.trainer and job.trainer._replace(keys=whole), **chunked)]


def _with_sequence_parallelism(job: Job) -> Job:
    """ms-swift may get any degree, since its writer refuses one that it cannot run."""
    if job.trainer is None or job.trainer.name != "ms-swift" or job.objective != "sft" or job.images:
        return job
    keys = {"cp": "sequence_parallel_size", **job.trainer.keys}
    return dataclasses.replace(job, trainer=job.trainer._replace(keys=keys))


def _is_of_launch(key: str) -> bool:
    """The flags tell of these already."""
    return key.startswith("ENV.") or key in ("nproc_per_node", "nnodes", "num_processes", "num_machines")


def _shown(value: Any) -> Any:
    return None if value is REMOVED else {"add": value.items} if isinstance(value, Appended) else value
