"""What the writers for LLaMA-Factory, ms-swift and TRL share: the arguments of `Trainer`, and DeepSpeed's file."""

import abc
import json
import math
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

from hp_census._errors import CensusError, LayoutError
from hp_census._inputs.devices import Device
from hp_census._inputs.files import read_mapping
from hp_census._inputs.job import OBJECTIVES, Job
from hp_census._inputs.launch_files import find_file
from hp_census._write.edits import REMOVED, Edits
from hp_census._write.launch import Nodes, as_argument, as_options
from hp_census._write.writer import Changes, Settings, Writer

_BATCH_IN_DEEPSPEED = ("train_micro_batch_size_per_gpu", "train_batch_size", "gradient_accumulation_steps")


class Sharding(NamedTuple):
    """With neither ZeRO nor FSDP, it is DDP."""

    zero: int
    is_fsdp: bool
    reshards: bool
    offload: tuple[str, ...]

    def __str__(self) -> str:
        if self.is_fsdp:
            return "FSDP2" if self.reshards else "FSDP2 without resharding"
        return f"ZeRO-{self.zero}" if self.zero else "DDP"

    def runs_on(self, device: Device) -> bool:
        """accelerate turns DeepSpeed and FSDP on only among accelerators."""
        return device.type != "cpu" or not (self.zero or self.is_fsdp)

    @classmethod
    def of(cls, job: Job, settings: Settings) -> "Sharding":
        """The job's own, as far as the settings do not change it."""
        is_fsdp = job.trainer is not None and job.trainer.shards_over_all and not settings.get("zero")
        is_fsdp = settings["fsdp"] > 1 if "fsdp" in settings else is_fsdp
        reshards = settings.get("reshard_after_forward", job.reshard_after_forward) or not is_fsdp
        return cls(
            0 if is_fsdp else settings.get("zero", job.zero), is_fsdp, reshards, settings.get("offload", job.offload)
        )


class TrainerWriter(Writer):
    uses_hp_fuse = True
    plain_keys: ClassVar[Mapping[str, str]]  # The key of each setting whose value is written as it is.
    cpu_keys: ClassVar[Edits] = {"use_cpu": True, "ddp_backend": "gloo"}

    @abc.abstractmethod
    def keys_for(self, name: str, value: Any, changes: Changes, settings: Settings, job: Job) -> Edits:
        """For any other setting."""

    @abc.abstractmethod
    def precision_keys(self, dtype: str, precision: str, has_half_base: bool) -> Edits: ...

    @abc.abstractmethod
    def shard(self, changes: Changes, sharding: Sharding, ranks: int, dtype: str) -> None:
        """Replace the job's own sharding."""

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
            changes.accelerate = None
            changes.set(dict.fromkeys(("deepspeed", "fsdp", "fsdp_config"), REMOVED))
            self.shard(changes, sharding, settings.get("world_size") or job.ranks, settings.get("dtype", job.dtype))
        if settings.get("batch_size", job.batch_size) != job.batch_size:
            _free_the_batch(changes)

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
            _free_the_batch(changes)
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

    def notes(self, job: Job) -> list[str]:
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


def deepspeed_file(changes: Changes, sharding: Sharding) -> str:
    """`Trainer` fills in each "auto", from its own arguments and from the model's width."""
    zero: dict[str, Any] = {"stage": sharding.zero, "reduce_bucket_size": "auto"}
    if sharding.zero == 3:
        zero |= dict.fromkeys(("stage3_prefetch_bucket_size", "stage3_param_persistence_threshold"), "auto")
        zero["stage3_gather_16bit_weights_on_model_save"] = True
    if {"optimizer", "parameters"} & set(sharding.offload):
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": True}
    if "parameters" in sharding.offload:
        zero["offload_param"] = {"device": "cpu", "pin_memory": True}
    document: dict[str, Any] = dict.fromkeys((*_BATCH_IN_DEEPSPEED, "gradient_clipping"), "auto")
    document |= {"bf16": {"enabled": "auto"}, "fp16": {"enabled": "auto"}, "zero_optimization": zero}
    return json_file(changes, "deepspeed.json", document)


def json_file(changes: Changes, ending: str, document: Mapping[str, Any]) -> str:
    return changes.beside(ending, f"{json.dumps(document, indent=2)}\n".encode())


def _free_the_batch(changes: Changes) -> None:
    """A DeepSpeed file may fix the batch. Other jobs may use that file, so the job gets a copy that does not."""
    own = changes.peek("deepspeed")
    path = find_file(own, changes.target) if isinstance(own, str) else None
    if path in changes.files or not (path or isinstance(own, Mapping)):
        return
    document = read_mapping(path) if path else own
    fixed = [key for key in _BATCH_IN_DEEPSPEED if document.get(key, "auto") != "auto"]
    if fixed and path is None:
        changes.set({f"deepspeed.{key}": "auto" for key in fixed})
    elif fixed:
        changes.set({"deepspeed": json_file(changes, "deepspeed.json", document | dict.fromkeys(fixed, "auto"))})
