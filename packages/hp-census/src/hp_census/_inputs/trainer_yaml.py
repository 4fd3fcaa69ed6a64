"""What LLaMA-Factory's and ms-swift's files share: the arguments of Transformers' `Trainer`, LoRA and images."""

import re
from collections.abc import Mapping
from typing import Any

from hp_census._errors import CensusError
from hp_census._inputs import adapters, launch_files, parsing
from hp_census._inputs.job import STOCK, Job, Trainer
from hp_census._inputs.job_file import JobFile
from hp_census._inputs.layout import AXIS_NAMES
from hp_census._inputs.unpriced import UNKNOWN_IMAGES, Adds

# These keys leave the memory of a steady training step as it is. `read_evaluation` looks at those of evaluation.
HARMLESS = (
    *("output_dir", "overwrite_output_dir", "run_name", "report_to", "logging_*", "log_*", "disable_tqdm", "save_*"),
    *("seed", "data_seed", "num_train_epochs", "max_steps", "learning_rate", "lr_scheduler_*", "warmup_*"),
    *("weight_decay", "adam_*", "max_grad_norm", "dataloader_*", "ddp_timeout", "ddp_backend", "ddp_find_unused_*"),
    *("do_eval", "do_predict", "eval_*", "evaluation_strategy", "per_device_eval_batch_size", "predict_with_generate"),
    *("load_best_model_at_end", "metric_for_best_model", "greater_is_better", "resume_from_checkpoint", "*hub_*"),
    *("push_to_hub", "remove_unused_columns", "group_by_length", "include_*_second", "include_num_*"),
    *("average_tokens_across_devices", "label_names", "local_rank", "enable_jit_checkpoint", "project", "trackio_*"),
    *("full_determinism", "use_cpu", "tf32", "swanlab_*", "use_swanlab", "model_revision", "template", "streaming"),
    *("lora_alpha", "use_rslora", "gradient_checkpointing_kwargs.use_reentrant", "ignore_data_skip"),
    "skip_memory_metrics",
    "neftune_noise_alpha",  # Its noise is gone before the first layer.
)
_OFF_BY_DEFAULT = ("use_dora", "use_galore", "use_liger_kernel", "torch_compile", "auto_find_batch_size")
_OPTIMIZERS = {"adamw_torch_fused": "fused", "adamw_torch_npu_fused": "fused", "adamw_torch": "auto"}


def read_arguments(file: JobFile) -> None:
    """Read `Trainer`'s own arguments."""
    file.ignore(*HARMLESS)
    for key in _OFF_BY_DEFAULT:
        file.assume(key)
    file.assume("label_smoothing_factor", ["0", "0.0"])
    if file.peek("do_train") is not None and not file.is_on("do_train"):
        raise CensusError(f"{file.path} trains nothing: do_train is false")
    file.settings |= {"plan": STOCK, "fp32_frozen": False}
    if "plan" not in file.overridden and not file.overridden.get("activation_budget"):
        file.notes.append("the job is priced without hp-fuse; --plan fused prices it as hp-fuse runs it")
    file.notes.append("a batch is priced at the full length, and evaluation is not priced")
    file.read("batch_size", "per_device_train_batch_size")
    launch_files.read_accumulation(file, "gradient_accumulation_steps")
    file.search_keys |= {"batch_size": "per_device_train_batch_size", "accumulation": "gradient_accumulation_steps"}
    file.assume("optim", _OPTIMIZERS)
    if file.peek("optim") is None and "optimizer_kernel" not in file.overridden:
        file.notes.append("Trainer's AdamW is fused from torch 2.8; for an older one, give --optimizer-kernel foreach")
    file.settings["optimizer_kernel"] = _OPTIMIZERS.get(str(file.peek("optim")).lower(), "fused")


def half_dtype(file: JobFile) -> str | None:
    """The dtype in which `Trainer` autocasts, if the file asks for one."""
    bf16, fp16 = file.is_on("bf16"), file.is_on("fp16")
    if bf16 and fp16:
        raise CensusError(f"{file.path}: bf16 and fp16 cannot both be true")
    return "bfloat16" if bf16 else "float16" if fp16 else None


def read_evaluation(file: JobFile, *, has_data: bool, default_batch: int) -> None:
    """An evaluation saves nothing for a backward. It can still set the peak, with more logits or with a cache."""
    if not has_data:
        return
    batch = file.parse("batch_size", "per_device_eval_batch_size") or default_batch
    if batch > file.overridden.get("batch_size", file.settings.get("batch_size", 1)):
        file.unpriced.append(Adds(f"evaluation, whose per_device_eval_batch_size of {batch} is above that of training"))
    if file.is_on("predict_with_generate"):
        file.unpriced.append(Adds("evaluation with predict_with_generate"))


def read_lora(file: JobFile, targets_key: str, *, dropout: float) -> None:
    file.settings |= {"lora": 8, "lora_dropout": dropout}
    for setting, key in (("lora", "lora_rank"), ("lora_dropout", "lora_dropout"), ("lora_targets", targets_key)):
        file.read(setting, key)


def add_tokens(file: JobFile, count: int, multiple: int) -> None:
    """The tokenizer is not read, so no spare row of the embedding is counted on."""
    size = file.checkpoint.vocabulary + count
    file.config_changes["vocab_size"] = size = size + -size % multiple
    file.notes.append(f"with the new tokens, the vocabulary is priced at {size:,}, the most that it can become")


def read_rollout_batch(file: JobFile) -> None:
    """How many sequences a rank's own model generates at once. This follows the reading of the batch and the ranks."""
    steps, whole = (file.parse("global_batch", key) for key in ("steps_per_generation", "generation_batch_size"))
    settings = {**file.settings, **file.overridden}
    if file.is_on("use_vllm") and not file.checkpoint.has_vision:  # With an engine, only their images wait here.
        return
    if steps:
        file.settings["rollout_batch"] = steps * settings.get("batch_size", Job.batch_size)
    elif whole:
        file.settings["rollout_batch"] = -(-whole // (settings.get("world_size") or 1))


def read_reference_sync(file: JobFile) -> None:
    """Under ZeRO-3, the callback that moves the reference towards the policy gathers both models whole."""
    settings = {**file.settings, **file.overridden}
    has_reference = settings.get("reference", True) and not settings.get("lora")
    if file.is_on("sync_ref_model") and settings.get("zero") == 3 and has_reference:
        file.unpriced.append(Adds("sync_ref_model, which gathers the policy and the reference"))


def check_engine_share(file: JobFile, key: str) -> None:
    """`key` holds vLLM's own arguments, with two of which it does not go by its share of the device."""
    if found := re.search("kv_cache_memory_bytes|num_gpu_blocks_override", str(file.peek(key)).replace("-", "_")):
        file.unpriced.append(f"{key}: {found[0]}, for which the engine's share is priced")


def read_encoders(file: JobFile, frozen: Mapping[str, str], pixels: int | None, has_images: bool | None) -> None:
    """`frozen` has the key that freezes each part, and `has_images` is None where the data cannot be seen."""
    is_frozen = {part: file.switch(key) for part, key in frozen.items()}
    parts = (part for part, value in is_frozen.items() if (part != "language" if value is None else value))
    file.settings |= {"vision": True, "freeze": tuple(parts), "image_pixels": pixels or 512 * 512}
    if "images" not in file.overridden and has_images is not False:
        file.settings["images"] = 1 if has_images else 0
        # ms-swift's truncation spares the tokens of images, so they can overrun the length.
        is_limited = str(file.peek("truncation_strategy")).lower() not in ("left", "right")
        item = UNKNOWN_IMAGES if is_limited else "the images in a sample, which truncation does not cut (--images N); "
        file.unpriced.append(f"{item}one is priced" if has_images else Adds(f"{item}text alone is priced"))
    elif file.overridden.get("images") and pixels is None and "image_pixels" not in file.overridden:
        file.unpriced.append(
            "the size of an image, which the file does not limit (--image-pixels); 512 x 512 is priced"
        )


def finish(file: JobFile, trainer: str, model_key: str) -> None:
    def spell(name: str, value: Any) -> Any:
        return (value == "none") == file.search_keys[name].startswith("disable") if name == "recompute" else value

    shards_over_all = "fsdp" in file.settings and file.overridden.get("fsdp") in (None, file.settings["fsdp"])
    file.settings["trainer"] = Trainer(file.search_keys, spell, trainer, shards_over_all)
    for degree in AXIS_NAMES:
        if file.overridden.get(degree, 1) > 1 and degree not in file.search_keys:
            raise CensusError(f"--{degree} is not priced for a file of {trainer}: give its model in place of the file")
    if str(file.config_changes["attn_implementation"]).startswith("flash"):
        file.settings["padded_from"] = None
    if file.checkpoint.has_audio and not file.checkpoint.has_vision:
        file.unpriced.append(Adds("the audio encoder"))
    units = file.overridden.get("fsdp_units", file.settings.get("fsdp_units"))
    if file.checkpoint.has_vision and units and not any("vis" in unit.lower() for unit in units):
        file.unpriced.append(Adds("the vision blocks in FSDP's root unit, for which units of their own are priced"))
    file.read_model(model_key)
    adapters.check_model(file)
    if file.model is None:
        raise CensusError(f"{file.path}: {model_key} must name a model, not {parsing.shown(file.peek(model_key))}")


def read_launch(file: JobFile, *, is_preset: bool = False) -> None:
    """Read the launcher's files, whose settings override the job's. A DeepSpeed preset has been read already."""
    launch = file.launch
    if launch.accelerate is not None or launch.accelerate_keys:
        launch_files.read_accelerate_file(file, launch.accelerate, launch.accelerate_keys)
    file.ignore("deepspeed")
    own = None if launch.deepspeed else file.peek("deepspeed")
    if launch.deepspeed is None and isinstance(own, Mapping):
        launch_files.read_deepspeed(file, file.path, own)
    elif (launch.deepspeed or own) and not is_preset:
        launch_files.read_deepspeed_file(file, launch.deepspeed or own)
    launch_files.settle_ranks(file)
