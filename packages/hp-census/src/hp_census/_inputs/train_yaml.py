"""Reads a job from a HyperParallel train.yaml. `train_plan` reads its `plan_overrides`."""

import itertools
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from hp_census._errors import CensusError
from hp_census._inputs import parsing
from hp_census._inputs.job import Trainer, read_setting
from hp_census._inputs.job_file import NO_FILES, OFF, JobFile
from hp_census._inputs.train_plan import read_plan
from hp_census._inputs.unpriced import UNKNOWN_LENGTH

MODEL_KEYS = (
    *("model.pretrained_model_name_or_path", "model.config_path", "model.config.pretrained_model_name_or_path"),
    *("model.config.config_path", "model.model_name_or_path", "model.weights_path"),
)
# The keys that give a setting as it stands. The first one that the file has is used.
KEYS = {
    "batch_size": ("training.micro_batch_size",),
    "global_batch": ("training.global_batch_size",),
    "dense_mask": ("dataset.data_config.create_attention_mask_in_dataloader",),
    "recompute": ("activation_checkpoint.mode", "gradient_checkpointing.activation_checkpoint"),
    "recompute_layers": (
        *("activation_checkpoint.selection.layer_count", "activation_checkpoint.selection.layer_indices"),
        "activation_checkpoint.layers",
    ),
    "fsdp": ("fsdp_config.dp_shard_size",),
    "comm_fusion": ("fsdp_config.comm_fusion",),
    "expert_fsdp": ("fsdp_config.edp_shard_size",),
    "reshard_after_forward": ("fsdp_config.reshard_after_forward",),
    **{degree: (f"accelerator.{degree}_size",) for degree in ("tp", "ep", "cp", "pp")},
    "sequence_parallel": ("accelerator.sequence_parallel",),
    "loss_parallel": ("accelerator.loss_parallel",),
    "pp_split": ("pipeline.split_points",),
    "pp_chunks": ("pipeline.virtual_stages_per_rank",),
}
# These keys, and all keys below them, leave the memory of a steady step as it is.
_HARMLESS = (
    *("lr_scheduler", "checkpoint", "debug", "wandb", "tensorboard", "profiling", "profiler", "memory", "monitor"),
    *("logging", "model_integration", "stress_detect", "dry_run", "seed", "output_dir", "flops_estimator"),
    # Code generation writes the same model and the same plan out as a source file.
    *("codegen", "codegen_artifact_dir", "model.codegen", "model.codegen_artifact_dir"),
    "model.load_base_model",
    *(f"model.{key}" for key in ("force_hf", "local_files_only", "trust_remote_code", "validate_placement")),
    *(f"model.{key}" for key in ("ignore_mismatched_sizes", "expected_model_type", "load_pretrained", "revision")),
    *(f"model.{key}" for key in ("low_cpu_mem_usage", "use_safetensors", "cache_dir", "tokenizer_path")),
    *(f"model.config.{key}" for key in ("_target_", "local_files_only", "trust_remote_code")),
    *(f"training.{key}" for key in ("*_iters", "*_steps", "*_epochs", "train_samples", "backend", "init_device")),
    *(f"training.{key}" for key in ("seed", "max_grad_norm", "loss_aggregation", "enable_full_determinism")),
    "training.empty_cache_before_backward",
    *(f"fsdp_config.{key}" for key in ("comm_fusion_zero_copy", "mix_precision.cast_forward_inputs")),
    *(f"pipeline.{key}" for key in ("enabled", "p2p_*", "dynamic_shape")),
    *(
        f"optimizer.*{key}"
        for key in ("lr", "weight_decay", "betas", "eps", "no_decay_params", "nesterov", "dampening")
    ),
    *(f"optimizer.*{key}" for key in ("ns_steps", "ns_variant", "ns_coefficients", "adamw_rms", "maximize")),
    *("loss_fn.ignore_index", "loss_fn.reduction"),
)
_DATA_SECTIONS = ("dataset", "dataloader", "data", "data_transform", "collate_fn", "tokenizer")
# The data sections are mostly paths and workers. Of their keys, only these can change what a batch holds.
_LENGTH = re.compile(r"(max_)?(seq|sequence|pack|packed|packing)_(len|length)|max_(len|length)|cutoff_len|block_size")
_SHAPES_A_BATCH = re.compile(r"image|pixel|video|audio|frames|max_\w*tokens|token_budget|tokens_per|batch_size")
_BUILDERS = re.compile(r"from_pretrained|from_config|build_hf_causal_lm|build_qwen_vlm|build_cropped_qwen3(_moe)?")
_BUILDS_ENCODERS = re.compile(r"ImageTextToText|ConditionalGeneration|_vlm$")


def read_train_yaml(file: JobFile) -> None:
    if file.launch != NO_FILES:
        raise CensusError(
            f"--deepspeed and --accelerate go with a model or a Trainer's job, and {file.path} is neither"
        )
    if isinstance(file.document.get("optimizer"), str):
        file.document = {**file.document, "optimizer": {"_target_": file.document["optimizer"]}}
    # A count of steps is harmless, unless it counts micro-batches.
    file.unpriced += [
        f"{key}: {value}" for key, value in file.leaves("training") if "accum" in key.lower() and value != 1
    ]
    file.ignore(*_HARMLESS)
    # These defaults differ from the flags'.
    file.settings |= {"expert_fsdp": 1, "pp_buffers": "in-flight", "comm_fusion": False}
    file.settings |= {"regather": False, "ep_by_node": False, "ep_overlap": False}
    for setting, keys in KEYS.items():
        file.read(setting, *keys)
    for read in (_length, _precision, _optimizer, _fsdp, _pipeline, _recompute_and_swap, _loss, _data):
        read(file)
    file.settings["trainer"] = _trainer(file, read_plan(file, file.document))
    file.config_changes = _config_changes(file)
    file.read_model(*MODEL_KEYS)


def _trainer(file: JobFile, planned: Collection[str]) -> Trainer:
    """What HyperParallel can run of this file. It needs an entry of the plan for CP and for EP: `planned` has those."""
    settings = {**file.settings, **file.overridden}
    names = {"fsdp", "expert_fsdp", "tp", "sequence_parallel", "loss_parallel", "batch_size", "global_batch"}
    names |= {degree for degree in ("cp", "ep") if degree in planned or settings.get(degree, 1) > 1}
    swaps_attention = "attention" in settings["offload"]
    if not swaps_attention and not settings.get("loss_chunk"):
        names |= {"pp", "pp_split"}
    if not swaps_attention and "recompute_layers" not in settings:  # Only some of its releases can choose the layers.
        names.add("recompute")
    modes = {"none": "off", "alternate": "selective"}
    keys = {
        name: next((key for key in spellings if file.peek(key) is not None), spellings[0])
        for name, spellings in KEYS.items()
        if name in names
    }
    return Trainer(keys, lambda name, value: modes.get(value, value) if name == "recompute" else value)


def _config_changes(file: JobFile) -> dict[str, Any]:
    builder = str(file.peek("model._target_"))
    if _BUILDERS.fullmatch(builder.rpartition(".")[2]):
        file.ignore("model._target_")
    if _BUILDS_ENCODERS.search(builder):
        file.settings["vision"] = True
    keys = ("attn_implementation", "experts_implementation", "num_hidden_layers")
    changes = {key: file.take(f"model.{key}", f"model.config.{key}") for key in keys}
    if "register_npu_packed_attention" in str(changes["attn_implementation"]):
        changes["attn_implementation"] = "sdpa"
        file.notes.append("packed attention is priced as sdpa on one whole sequence, which saves the same tensors")
    for key in ("modeling_backend", "model.modeling_backend"):  # "custom" would be a model of HyperParallel's own.
        file.assume(key, ["hf", "gen"])
    changes |= {key.split(".", 2)[-1]: value for key, value in file.leaves("model.config_overrides")}
    if isinstance(file.peek("model.config_overrides"), Mapping):
        file.ignore("model.config_overrides")
    return changes


def length_keys(file: JobFile) -> list[str]:
    """Each data class has its own key for the length."""
    keys = [key.lower() for section in _DATA_SECTIONS for key, _ in file.leaves(section)]
    return [key for key in keys if _LENGTH.fullmatch(key.rpartition(".")[2])]


def _length(file: JobFile) -> None:
    """Where a file has several, the longest is priced."""
    keys = length_keys(file)
    file.ignore(*keys)
    if "seq_len" in file.overridden:
        return
    if lengths := [length for key in keys if (length := file.parse("seq_len", key))]:
        file.settings["seq_len"] = max(lengths)
    else:
        file.unpriced.append(f"{UNKNOWN_LENGTH}, which the file does not give")


def _precision(file: JobFile) -> None:
    policy = "fsdp_config.mix_precision"
    stored = file.parse("dtype", "model_init_dtype", "model.model_init_dtype", "model.torch_dtype", "model.dtype")
    stored = stored or "bfloat16"
    computed = file.parse("dtype", f"{policy}.param_dtype") or stored
    reduced = file.parse("dtype", f"{policy}.reduce_dtype")
    has_main_copy = file.is_on("optimizer.fp32_main_params")
    file.assume(f"{policy}.output_dtype", [computed])
    if "dtype" in file.overridden:  # --dtype overrides all of the file's dtypes.
        file.settings["precision"] = "master" if has_main_copy else "pure"
        return
    if stored not in (computed, "float32"):
        file.unpriced.append(f"{policy}.param_dtype: {computed}, with weights in {stored}")
        computed = stored
    if stored == "float32":  # Weights in fp32 get no main copy.
        precision = "pure" if computed == stored else "mixed"
    else:
        precision = "master" if has_main_copy else "pure"
    file.settings |= {"dtype": computed, "precision": precision}
    if "precision" not in file.overridden:
        file.settings["reduce_dtype"] = reduced or ("float32" if precision == "master" else computed)


def _optimizer(file: JobFile) -> None:
    """Recognise the optimizer by its `_target_`. If that only combines others, go by the rest of its section."""
    target = str(file.take("optimizer._target_", "optimizer.name") or "")
    names = {"muon": "muon", "sgd": "sgd", "adam": "adamw", "adamw": "adamw"}
    name = names.get(target.rpartition(".")[2].lower())
    if name is None:
        words = {word for text in _in_use(file.peek("optimizer")) for word in re.split(r"[\W_]", text.lower())}
        name = next((names[word] for word in names if word in words), None)
    if name is None and target and "optimizer" not in file.overridden:
        file.unpriced.append(f"optimizer._target_: {target}, for which AdamW is priced")
    file.settings["optimizer"] = name or "adamw"
    if target.startswith(("hyper_parallel.", "hyper_models.")):
        file.settings["optimizer_kernel"] = "fused"
    for key, value in list(file.leaves("optimizer")):
        option = re.sub(r"^(adamw|muon|sgd)_", "", key.lower().rpartition(".")[2])
        is_on = str(value).lower() not in (*OFF, "0.0")
        if option in ("momentum", "amsgrad"):
            file.settings[option] = is_on and (option == "amsgrad" or name == "sgd")
        elif option in ("fused", "foreach"):
            if is_on and file.settings.get("optimizer_kernel") != "fused":
                file.settings["optimizer_kernel"] = option
        elif option not in ("use_muon", "_target_"):
            continue
        file.ignore(key.lower())
    if "optimizer" in file.overridden:
        file.ignore("optimizer.*_config")


def _in_use(section: Any) -> Iterator[str]:
    """The keys and strings in a section, leaving out whatever is switched off, as in `use_muon: false`."""
    if isinstance(section, Mapping):
        for key, value in section.items():
            if value:
                yield str(key)
                yield from _in_use(value)
    elif isinstance(section, str):
        yield section


def _fsdp(file: JobFile) -> None:
    keys = (f"fsdp_config.{key}" for key in ("wrapper_class", "extra_wrap_modules", "root_wrap_modules"))
    file.settings["fsdp_units"] = tuple(unit for key in keys for unit in file.parse("fsdp_units", key) or ())
    # Where these two are true, a pipeline still overrides them, so only false is passed on.
    if file.parse("reshard_after_backward", "fsdp_config.reshard_after_backward") is False:
        file.settings["reshard_after_backward"] = False
    if file.parse("reshard_after_backward", "fsdp_config.requires_grad_sync") is False:
        file.settings["grad_sync"] = "last"
    # The revisions that have this key defer the reduction whatever it says.
    if file.switch("fsdp_config.defer_fsdp_grad_sync") is not None:
        file.settings["grad_sync"] = "last"
    keys = (f"fsdp_config.{direction}_prefetch_depth" for direction in ("forward", "backward"))
    depths = (parsing.count(f"{file.path}: {key}", file.take(key) or 0, least=0, most=4096) for key in keys)
    file.settings["prefetch"] = max(1, *depths)


def _pipeline(file: JobFile) -> None:
    if file.settings.get("pp", 1) == 1 and "pp" not in file.overridden:
        file.ignore("pipeline")
        return
    if str(file.peek("pipeline.schedule")).lower() == "mpipe":  # The key stays unread, and so is listed as unpriced.
        file.settings["pp_schedule"] = "interleaved"
    else:
        file.read("pp_schedule", "pipeline.schedule")
    if counts := file.parse("pp_split", "pipeline.split"):
        file.settings["pp_split"] = tuple(itertools.accumulate(counts[:-1]))
    if "pp" in file.overridden:  # The file's cut is for another number of stages.
        file.settings.pop("pp_split", None)
    file.assume("pipeline.pp_microbatch_size", [str(file.settings.get("batch_size", 1))])


def _recompute_and_swap(file: JobFile) -> None:
    if file.settings.get("recompute") == "selective":
        file.settings["recompute"] = "alternate"
    if file.overridden.get("recompute", file.settings.get("recompute", "none")) == "none":
        file.ignore("activation_checkpoint.selection")
        file.settings.pop("recompute_layers", None)
    file.assume("activation_checkpoint.selection.source", ["default"])
    offload = ["parameters"] if file.is_on("fsdp_config.enable_offload") else []
    if file.is_on("optimizer.swap.enabled"):
        offload.append("optimizer")
        file.ignore("optimizer.swap.packed_swap")
        for key, default in (("swap_times", "16"), ("min_numel", "1024"), ("include_master_params", "false")):
            file.assume(f"optimizer.swap.{key}", [default])
    file.assume("activation_swap")
    if str(file.peek("activation_swap")).lower() == "attention":
        offload.append(file.take("activation_swap").lower())
    swaps_inputs, mode = file.is_on("activation_checkpoint.swap_inputs"), file.settings.get("recompute")
    if swaps_inputs and mode == "alternate":
        offload.append("activations")
    elif swaps_inputs and mode == "full":
        file.notes.append(
            "swap_inputs is priced as off, because for full recompute HyperParallel prefers Transformers' "
            "checkpointing, which ignores it; --offload activations prices it as on"
        )
    file.settings["offload"] = read_setting("offload", offload)


def _loss(file: JobFile) -> None:
    name = str(file.peek("loss_fn._target_")).rpartition(".")[2]
    if name == "ChunkedCausalLMLoss":
        file.settings["loss_chunk"] = 1024
        file.read("loss_chunk", "loss_fn.chunk_size")
    if name in ("ChunkedCausalLMLoss", "ModelOutputLoss"):
        file.ignore("loss_fn._target_")


def _data(file: JobFile) -> None:
    if str(file.peek("dataloader.get_batch.attention_mode")).lower() == "compressed":
        file.settings.pop("dense_mask", None)  # The batch then holds the samples' lengths in the mask's place.
    for section in _DATA_SECTIONS:
        for key, value in list(file.leaves(section)):
            if key.endswith("_target_") and re.search(r"omni|vlm", str(value), re.IGNORECASE):
                images = "images: the data has them, and the batch that is priced is text alone"
                file.unpriced += [images] * (images not in file.unpriced)
            if not _SHAPES_A_BATCH.search(key.lower().rpartition(".")[2]):
                file.ignore(key.lower())


def no_model_error(path: str, document: Mapping[str, Any]) -> CensusError:
    advice = "; to use it as a plan, name a model and add --plan FILE" if "plan_overrides" in document else ""
    return CensusError(f"{path} has neither a config's model_type nor a train.yaml's {MODEL_KEYS[0]}{advice}")
