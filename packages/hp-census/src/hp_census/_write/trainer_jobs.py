"""What the writers for LLaMA-Factory, ms-swift and TRL share: the arguments of `Trainer`."""

import abc
import math
from collections.abc import Mapping
from typing import Any, ClassVar

from hp_census._errors import CensusError, LayoutError
from hp_census._inputs.job import OBJECTIVES, Job
from hp_census._write import deepspeed
from hp_census._write.edits import REMOVED, Edits
from hp_census._write.launch import Nodes, as_argument, as_options
from hp_census._write.sharding import Sharding
from hp_census._write.writer import Changes, Settings, Writer


class TrainerWriter(Writer):
    uses_hp_fuse = True
    plain_keys: ClassVar[Mapping[str, str]]  # The key of each setting whose value is written as it is.
    cpu_keys: ClassVar[Edits] = {"use_cpu": True, "ddp_backend": "gloo"}
    deepspeed_presets: ClassVar[Mapping[tuple[int, tuple[str, ...]], str]] = {}  # By stage and offload.

    @abc.abstractmethod
    def keys_for(self, name: str, value: Any, changes: Changes, settings: Settings, job: Job) -> Edits:
        """For any other setting."""

    @abc.abstractmethod
    def precision_keys(self, dtype: str, precision: str, has_half_base: bool) -> Edits: ...

    @abc.abstractmethod
    def shard(self, changes: Changes, sharding: Sharding, ranks: int, dtype: str) -> None:
        """Write what a new sharding needs besides DeepSpeed's config."""

    @abc.abstractmethod
    def attention_keys(self, implementation: str) -> Edits: ...

    def common_keys(self, job: Job, settings: Settings, usual_batch: int) -> dict[str, Any]:
        """A micro-batch that is not given is the trainer's usual one, if that divides the global batch."""
        share = settings.get("global_batch", 0) // job.dp
        keys: dict[str, Any] = {"per_device_train_batch_size": math.gcd(usual_batch, share), "output_dir": "output"}
        return keys | (self.cpu_keys if job.device.type == "cpu" else {})

    def change(self, changes: Changes, settings: Settings, job: Job) -> None:
        for name, value in settings.items():
            if name not in ("plan", "seq_len") and value == getattr(job, name):
                continue
            if name in self.plain_keys:
                changes.set({self.plain_keys[name]: value} if value != getattr(job, name) else {})
            elif name == "optimizer_kernel":
                changes.set({"optim": "adamw_torch_fused" if value == "fused" else "adamw_torch"})
            else:
                changes.set(self.keys_for(name, value, changes, settings, job))
        if (sharding := Sharding.of(job, settings)) != Sharding.of(job, {}):
            own = deepspeed.own_config(changes)
            if "scheduler" in own and not sharding.zero:
                raise CensusError(f"under {sharding} the job would lose the scheduler in its DeepSpeed config")
            changes.accelerate = None
            changes.set(dict.fromkeys(("deepspeed", "fsdp", "fsdp_config"), REMOVED))
            if sharding.zero:
                preset = None if own else self.deepspeed_presets.get((sharding.zero, sharding.offload))
                changes.set({"deepspeed": preset or deepspeed.new_config(changes, sharding, own)})
            self.shard(changes, sharding, settings.get("world_size") or job.ranks, settings.get("dtype", job.dtype))
        if settings.get("batch_size", job.batch_size) != job.batch_size:
            deepspeed.free_the_batch(changes)

    def adjust(self, changes: Changes, settings: Settings, job: Job) -> None:
        wanted = {name: settings.get(name, getattr(job, name)) for name in ("dtype", "precision", "fp32_frozen")}
        if any(value != getattr(job, name) for name, value in wanted.items()):
            has_half_base = bool(job.lora) and not settings.get("fp32_frozen")
            changes.set(self.precision_keys(wanted["dtype"], wanted["precision"], has_half_base))
        rows = job.batch_size * job.dp
        whole = settings.get("global_batch") or rows * job.micro_batches
        if whole % rows:
            raise LayoutError(
                f"{job.dp} ranks run {rows} sequences at once, which does not divide --global-batch, {whole}"
            )
        if whole != rows * job.micro_batches:
            changes.set({"gradient_accumulation_steps": whole // rows})
            deepspeed.free_the_batch(changes)
        if "batch_size" in settings and any("per_device_eval_batch_size" in each for each in job.unpriced):
            changes.set({"per_device_eval_batch_size": job.batch_size})
        if job.objective in ("grpo", "rloo") and job.rollout_batch is None and (changes.is_new or changes.keys):
            group = int(changes.peek("num_generations") or (8 if job.objective == "grpo" else 2))
            # TRL's command checks the arguments in one process first, as if that were the only rank.
            samples = whole // job.dp if self.name == "trl" and changes.accelerate is None else whole
            if samples % group and changes.is_new and math.gcd(samples, group) > 1:
                changes.set({"num_generations": math.gcd(samples, group)})
            elif samples % group:
                raise CensusError(f"{self.title} needs num_generations, {group}, to divide the {samples} samples")

    def notes(self, changes: Changes, job: Job) -> list[str]:
        notes = ["the launch needs DeepSpeed in the trainer's environment"] if job.zero else []
        if not (sharding := Sharding.of(job, {})).runs_on(job.device):
            notes.append(f"accelerate turns {sharding} on only among accelerators, so this job will not shard on CPUs")
        return notes


def under_accelerate(changes: Changes, nodes: Nodes, *module: object) -> tuple[dict[str, object], list[object]]:
    options = {"config_file": changes.accelerate, **nodes.for_accelerate()}
    return {}, ["accelerate", "launch", *as_options(options), "-m", *module, as_argument(changes.target)]


def half_keys(dtype: str) -> Edits:
    """The switches of autocast."""
    return {"bf16": dtype == "bfloat16", "fp16": True if dtype == "float16" else REMOVED}


def generates(settings: Settings, job: Job) -> bool:
    return OBJECTIVES[settings.get("objective", job.objective)].generates
