"""Reads the files that spread a `Trainer` job over its ranks: a DeepSpeed JSON, and an accelerate config.

Each function adds to the `JobFile` of the job.
"""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from hp_census._errors import CensusError
from hp_census._inputs import parsing
from hp_census._inputs.files import is_file, read_mapping, with_keys
from hp_census._inputs.job import MOST_ROWS, read_setting
from hp_census._inputs.job_file import OFF, JobFile
from hp_census._inputs.scripts.script import known
from hp_census._inputs.unpriced import UNKNOWN_RANKS, Adds
from hp_census._inputs.zero import ZeroConfig

_MOST_ELEMENTS = 10**15
_BESIDE_LORA = ("modules_to_save", "trains_encoders")
_HARMLESS_IN_DEEPSPEED = (
    *("gradient_clipping", "steps_per_print", "wall_clock_breakdown", "scheduler", "zero_allow_untested_optimizer"),
    *("zero_force_ds_cpu_optimizer", "tensorboard", "wandb", "csv_monitor", "comms_logger", "checkpoint", "dump_state"),
    *("_*", "comms_config", "monitor_config"),
    *("fp16.*loss_scale*", "fp16.initial_scale_power", "fp16.*hysteresis", "optimizer.params"),
    *(f"zero_optimization.{key}" for key in ("allgather_*", "*gather_*_weights_on_model_save", "offload_*.pin_memory")),
)
HARMLESS_IN_ACCELERATE = (
    *("compute_environment", "debug", "downcast_bf16", "machine_rank", "main_*", "num_machines", "rdzv_*", "gpu_ids"),
    *(
        "max_restarts",
        "monitor_interval",
        "tee",
        "log_dir",
        "num_cpu_threads_per_process",
        "same_network",
        "tpu_*",
        "use_cpu",
        "enable_cpu_affinity",
    ),
    *(f"deepspeed_config.{key}" for key in ("deepspeed_*launcher", "deepspeed_hostfile", "gradient_clipping")),
    *("deepspeed_config.zero3_init_flag", "deepspeed_config.zero3_save_16bit_model"),
)
_HARMLESS_IN_FSDP = (
    *("state_dict_type", "cpu_ram_efficient_loading", "sync_module_states", "use_orig_params", "backward_prefetch"),
    *("forward_prefetch", "limit_all_gathers"),
)


def find_file(name: object, *beside: Path) -> Path | None:
    """Trainers run from their repository's root, so a relative path may start in any folder above the job's file."""
    relative = os.path.expanduser(str(name).strip().replace("\\", "/"))
    folders = (folder for path in beside for folder in path.absolute().parents)
    candidates = (folder / relative for folder in (Path(), *folders))
    return next((path for path in candidates if is_file(path)), None)


@contextlib.contextmanager
def part_of(job: JobFile, path: Path, document: Mapping[str, Any]) -> Iterator[JobFile]:
    """Another document of the same job. Its unread keys join the job's `unpriced`, under the document's name."""
    part = JobFile(path, document, job.overridden)
    part.settings, part.notes, part.search_keys = job.settings, job.notes, job.search_keys
    yield part
    job.unpriced += [type(entry)(f"{path.name}: {entry}") for entry in part.finish()["unpriced"]]


def read_accumulation(file: JobFile, key: str) -> None:
    value = file.take(key)
    if value is not None and str(value).lower() != "auto":
        file.settings["accumulation"] = parsing.count(f"{file.path}: {key}", value, most=MOST_ROWS)
        file.settings.pop("global_batch", None)


def read_deepspeed_file(job: JobFile, name: object) -> None:
    path = find_file(name, *job.places)
    if path is None:
        raise CensusError(f"there is no DeepSpeed file {parsing.shown(str(name))}; --deepspeed FILE gives it")
    read_deepspeed(job, path, read_mapping(path))


def read_deepspeed(job: JobFile, path: Path, document: Mapping[str, Any]) -> None:
    with part_of(job, path, document) as file:
        file.ignore(*_HARMLESS_IN_DEEPSPEED)
        _read_stage(file, "zero_optimization.stage")
        file.read("batch_size", "train_micro_batch_size_per_gpu")
        file.read("global_batch", "train_batch_size")
        read_accumulation(file, "gradient_accumulation_steps")
        _read_dtype(file)
        if str(file.peek("optimizer.type")).lower() in ("adam", "adamw"):
            file.ignore("optimizer.type")
            file.settings["optimizer_kernel"] = "foreach" if file.is_on("optimizer.params.torch_adam") else "fused"
        _read_offload(file, *(f"zero_optimization.offload_{what}.device" for what in ("optimizer", "param")))
        for key in ("contiguous_gradients", "reduce_scatter"):
            file.assume(f"zero_optimization.{key}", ["true"])
        for key in ("zero_quantized_weights", "zero_quantized_gradients"):
            file.assume(f"zero_optimization.{key}")
        fields: dict[str, Any] = {}
        for name in ZeroConfig()._asdict():
            value = file.take(f"zero_optimization.stage3_{name}", f"zero_optimization.{name}")
            origin = f"{path}: {name}"
            if value is not None and name in ("overlap_comm", "round_robin_gradients"):
                fields[name] = parsing.boolean(origin, value)
            elif str(value).lower() == "auto" and name.endswith(("bucket_size", "threshold")):
                fields[name] = None
            elif value is not None:
                fields[name] = _elements(origin, value)
        file.settings["zero_config"] = ZeroConfig(**fields)


def _read_dtype(file: JobFile) -> None:
    """DeepSpeed trains in fp32 unless this file, or the trainer, turns half precision on."""
    halves = {"bf16.enabled": "bfloat16", "bfloat16.enabled": "bfloat16", "fp16.enabled": "float16"}
    for key, dtype in halves.items():
        if file.switch(key):
            file.settings["dtype"] = dtype
    if all(str(file.peek(key)).lower() != "auto" for key in halves):
        file.settings.setdefault("dtype", "float32")


def _elements(origin: str, value: object) -> int:
    """These sizes are written as 5e8, which JSON reads as a float and YAML as text."""
    with contextlib.suppress(ValueError, OverflowError):
        value = int(float(str(value)))
    return parsing.count(origin, value, least=0, most=_MOST_ELEMENTS)


def _read_stage(file: JobFile, key: str) -> None:
    file.read("zero", key)
    if not file.overridden.get("zero", file.settings.get("zero")):
        file.unpriced.append("DeepSpeed without ZeRO, whose optimizer keeps other buffers than those priced")


def _read_offload(file: JobFile, optimizer: str, parameters: str) -> None:
    chosen = [key for key in (optimizer, parameters) if str(file.take(key)).lower() not in OFF]
    if chosen == [parameters]:
        file.unpriced.append(f"{parameters}, with the optimizer on the device")
    elif chosen:
        is_stage_3 = file.overridden.get("zero", file.settings.get("zero")) == 3
        file.settings["offload"] = ("parameters",) if parameters in chosen and is_stage_3 else ("optimizer",)


def read_accelerate_file(job: JobFile, name: str | None, changes: Mapping[str, Any] | None = None) -> None:
    """`changes` are the dotted keys that the flags of `accelerate launch` give. They need no file."""
    path = Path("accelerate launch") if name is None else find_file(known(name, "accelerate's config"), *job.places)
    if path is None:
        raise CensusError(f"--accelerate: there is no file {parsing.shown(name)}")
    with part_of(job, path, with_keys({} if name is None else read_mapping(path), changes or {})) as file:
        kind = str(file.take("distributed_type") or "").upper()
        if not kind:
            raise CensusError(f"{path} is no accelerate config: it has no distributed_type")
        file.ignore(*HARMLESS_IN_ACCELERATE)
        file.read("world_size", "num_processes")
        file.assume("mixed_precision", [*OFF, "no"])
        if str(file.peek("mixed_precision")).lower() in ("bf16", "fp16"):
            autocast(file, file.parse("dtype", "mixed_precision"))
        if kind == "FSDP":
            read_fsdp(file, default_version=1, offload_key="offload_params")
            if file.peek("fsdp_config.fsdp_auto_wrap_policy") is None:
                file.unpriced.append(Adds("no fsdp_auto_wrap_policy, so that the whole model is one unit"))
        elif kind == "DEEPSPEED" and (own := file.take("deepspeed_config.deepspeed_config_file")):
            read_deepspeed_file(file, own)
        elif kind == "DEEPSPEED":
            file.settings["zero"] = 2
            _read_stage(file, "deepspeed_config.zero_stage")
            _read_offload(file, "deepspeed_config.offload_optimizer_device", "deepspeed_config.offload_param_device")
            read_accumulation(file, "deepspeed_config.gradient_accumulation_steps")
        elif kind not in ("NO", "FALSE") and not kind.startswith("MULTI_"):
            file.unpriced.append(f"distributed_type: {kind}")


def autocast(file: JobFile, dtype: str) -> None:
    """The launcher's mixed precision. The job's own comes first, and half-precision weights stay as they are."""
    if file.settings.get("dtype", "float32") == "float32":
        file.settings |= {"dtype": dtype, "precision": "mixed"}


def read_fsdp(file: JobFile, *, default_version: int, offload_key: str = "cpu_offload") -> None:
    """The section `fsdp_config`, whose keys may begin with `fsdp_`. The default `offload_key` is `Trainer`'s."""

    def keys(name: str) -> tuple[str, str]:
        return f"fsdp_config.fsdp_{name}", f"fsdp_config.{name}"

    file.ignore(*(key for name in _HARMLESS_IN_FSDP for key in keys(name)))
    strategy, older = (file.take(*keys(name)) for name in ("reshard_after_forward", "sharding_strategy"))
    if str(file.take(*keys("version")) or default_version) != "2":
        file.unpriced.append("FSDP 1, for which FSDP2's buffers are priced")
        strategy = older or strategy  # FSDP2 passes over the older key.
    strategy = str(strategy).lower()
    if strategy in ("true", "full_shard", "false", "shard_grad_op"):
        file.settings["reshard_after_forward"] = strategy in ("true", "full_shard")
    elif strategy != "none":
        file.unpriced.append(f"FSDP's strategy {strategy}")
    for key in keys("auto_wrap_policy"):
        file.assume(key, ["transformer_based_wrap"])
    file.read("fsdp_units", *keys("transformer_layer_cls_to_wrap"))
    if any(map(file.is_on, keys(offload_key))):
        file.settings["offload"] = read_setting("offload", "parameters")
    if any(map(file.is_on, keys("activation_checkpointing"))):
        file.settings["recompute"] = "full"
        file.search_keys.pop("recompute", None)
    file.settings["fsdp"] = None  # The degree is set once the number of ranks is known.


def settle_ranks(file: JobFile) -> None:
    """Work out what follows from the number of ranks, once every file is read."""
    settings, given = file.settings, file.overridden
    if given.get("zero"):
        settings.pop("fsdp", None)
    elif given.get("fsdp", 1) > 1:
        for name in ("world_size", *(("zero", "offload") if settings.get("zero") else ())):
            settings.pop(name, None)
        settings["fsdp"] = None
    ranks = given.get("world_size") or settings.get("world_size") or given.get("fsdp")
    trains_whole = not given.get("lora", settings.get("lora")) or any(map(settings.get, _BESIDE_LORA))
    if ranks is None and ("fsdp" in settings or given.get("zero", settings.get("zero"))):
        file.unpriced.append(f"{UNKNOWN_RANKS}, which the files do not give (--world-size); one is priced")
    elif ranks is None and not trains_whole:
        file.notes.append("one device is priced; --world-size N prices DDP, and --accelerate FILE reads its config")
    elif ranks is None:  # DDP's buckets are as large as the gradients.
        file.unpriced.append(Adds(f"{UNKNOWN_RANKS} (--world-size, or --accelerate FILE); one is priced, without DDP"))
    if "fsdp" in settings:
        settings["fsdp"] = max((ranks or 1) // given.get("tp", 1) // given.get("pp", 1), 1)
        settings["grad_sync"] = "last"  # `Trainer` runs the other micro-batches under `no_sync`.
        if settings.get("dtype", "float32") != "float32":  # accelerate widens half-precision weights for FSDP.
            settings["precision"] = "mixed"
        if settings.get("precision") == "mixed" and "precision" not in given:  # accelerate reduces in half precision.
            settings["reduce_dtype"] = given.get("dtype") or settings.get("dtype")
    settings["ddp_buckets"] = True
