"""Reads a job from a LLaMA-Factory YAML, with the defaults of release 0.9.5."""

from collections.abc import Mapping
from typing import Any

from hp_census._errors import CensusError
from hp_census._inputs import adapters, parsing, quantization_keys, trainer_yaml
from hp_census._inputs.files import read_mapping
from hp_census._inputs.job import VENDOR, FreezeTuning, Job
from hp_census._inputs.job_file import JobFile
from hp_census._inputs.launch_files import find_file
from hp_census._inputs.layout import MOST_LAYERS
from hp_census._inputs.unpriced import UNKNOWN_LENGTH, Adds

_HARMLESS = (
    *("trust_remote_code", "cache_dir", "use_fast_tokenizer", "low_cpu_mem_usage", "train_from_scratch", "use_cache"),
    *("use_kv_cache", "infer_backend", "create_new_adapter", "split_special_tokens", "*profile*"),
    *("dataset", "dataset_dir", "media_dir", "max_samples", "overwrite_cache", "preprocessing_*", "val_size"),
    *("buffer_size", "mix_strategy", "interleave_probs", "tokenized_path", "train_on_prompt", "mask_history"),
    *("default_system", "tool_format", "*_thinking", "ignore_pad_token_for_loss", "data_shared_file_system"),
    *("packing", "disable_shuffling", "plot_loss", "compute_accuracy", "early_stopping_steps", "print_param_status"),
    *("use_reentrant_gc", "rope_scaling", "loraplus_*", "pissa_*", "ray_*", "master_*", "image_min_pixels", "video_*"),
    *("pref_beta", "pref_ftx", "dpo_label_smoothing", "simpo_gamma", "kto_*_weight"),
)
_OFF_BY_DEFAULT = (
    *("use_unsloth", "use_unsloth_gc", "shift_attn", "fp8"),
    *("upcast_layernorm", "upcast_lmhead_output", "use_badam", "use_apollo", "use_muon", "use_adam_mini"),
    *("use_llama_pro", "use_asft_loss", "neat_packing"),
)
_ATTENTION = {"auto": None, "disabled": "eager", "sdpa": "sdpa", "fa2": "flash_attention_2", "fa3": "flash_attention_3"}
_FREEZES = {
    "tower": "freeze_vision_tower",
    "projector": "freeze_multi_modal_projector",
    "language": "freeze_language_model",
}


def is_llamafactory(keys: Mapping[str, Any]) -> bool:
    return "model_name_or_path" in keys and "model_type" not in keys


def read_llamafactory(file: JobFile) -> None:
    trainer_yaml.read_arguments(file)
    if all(file.peek(key) is None for key in ("dataset", "tokenized_path", "stage")):
        raise CensusError(f"{file.path} is no training job of LLaMA-Factory: it has neither dataset nor stage")
    read_data(file)
    if file.is_on("use_v1_kernels"):
        file.settings["plan"] = VENDOR
    if file.is_on("enable_liger_kernel") | file.is_on("use_liger_kernel"):
        file.settings["liger"] = "loss"
    for key in _OFF_BY_DEFAULT:
        file.assume(key)
    file.settings = {"batch_size": 8} | file.settings
    _read_padding(file)
    has_data = bool(file.peek("eval_dataset")) or str(file.peek("val_size") or 0) not in ("0", "0.0")
    trainer_yaml.read_evaluation(file, has_data=has_data, default_batch=8)
    _read_checkpointing(file)

    file.assume("finetuning_type", ["full", "lora", "freeze"])
    tuner = str(file.peek("finetuning_type") or "lora").lower()
    if is_lora := tuner == "lora":
        trainer_yaml.read_lora(file, "lora_target", dropout=0.0)
        file.settings["modules_to_save"] = file.parse("lora_targets", "additional_target") or ()
        file.settings["dora"] = file.is_on("use_dora")
    else:
        file.ignore("lora_*", "additional_target")
    if tuner == "freeze":
        _read_freeze_tuning(file)
    _read_new_tokens(file, is_lora)
    # With a new adapter, whether the stored one is merged depends on the sharding and the base. It then stays listed.
    if is_lora and not file.is_on("create_new_adapter"):
        adapters.read_stored(file, "adapter_name_or_path")
    _read_objective(file)
    _read_token_weights(file)
    _read_precision(file, file.checkpoint.dtype, is_lora)

    attention = _attention(file)
    if attention.startswith("fa"):  # Without flash attention, its packed samples get a square mask.
        file.ignore("neat_packing")
    read_encoders(file)
    trainer_yaml.read_launch(file)
    if "fsdp" in file.settings:  # The releases of accelerate that it allows widen the whole model, frozen or not.
        file.settings["fp32_frozen"] = True
        file.settings["reshards_root"] = True  # They also give the root the layers' own settings.
    quantization_keys.read_llamafactory(file)
    file.config_changes["attn_implementation"] = _ATTENTION[attention]
    trainer_yaml.finish(file, "llamafactory", "model_name_or_path")


def read_data(file: JobFile) -> None:
    file.ignore(*_HARMLESS)
    file.settings["seq_len"] = 2048
    file.read("seq_len", "cutoff_len")
    if file.peek("tokenized_path") and not file.peek("dataset") and "seq_len" not in file.overridden:
        file.unpriced.append(f"{UNKNOWN_LENGTH} in tokenized_path, which cutoff_len does not limit (--seq-len)")


def _read_padding(file: JobFile) -> None:
    """Only SFT and pre-training pack. Outside the latter, a batch of one has padding too, to a multiple of 8."""
    stage, packs = str(file.peek("stage") or "sft").lower(), file.switch("packing")
    if stage == "pt":
        file.settings["padded_from"] = 2 if packs is False else None
    else:
        file.settings["padded_from"] = None if packs and stage == "sft" else 1


def _read_checkpointing(file: JobFile) -> None:
    """Its own checkpointing skips a layer that has nothing to train. `Trainer`'s takes over only if that one is off."""
    is_own = not file.is_on("disable_gradient_checkpointing") and not file.checkpoint.model_type.startswith("gemma3n")
    is_trainers = file.is_on("gradient_checkpointing")
    file.settings["recompute"] = "full" if is_own or is_trainers else "none"
    file.settings["recomputes_frozen"] = is_trainers and not is_own
    if not is_trainers:
        file.search_keys["recompute"] = "disable_gradient_checkpointing"


def _attention(file: JobFile) -> str:
    """The value of `flash_attn`, which it changes for some families."""
    asked = parsing.choice(f"{file.path}: flash_attn", file.take("flash_attn") or "auto", _ATTENTION)
    family, on_gpu = file.checkpoint.model_type, file.overridden.get("device", Job.device).type == "cuda"
    if family == "gpt_oss" and on_gpu:
        file.savings.append("the FlashAttention kernel that LLaMA-Factory loads for gpt-oss")
    if family == "gemma2" and asked == "auto" and on_gpu:
        file.savings.append("FlashAttention, which Gemma 2 gets where it is installed (flash_attn: fa2)")
    if family == "gemma2" and (asked == "auto" or (asked == "fa2" and not on_gpu)):
        return "disabled"
    return "disabled" if family.startswith("youtu") and asked in ("auto", "sdpa") else asked


def read_encoders(file: JobFile, *, prices_images: bool = True) -> None:
    pixels = file.parse("image_pixels", "image_max_pixels") or 768 * 768
    file.ignore(*_FREEZES.values())
    if file.checkpoint.has_vision:
        has_images = _has_images(file)
        trainer_yaml.read_encoders(file, _FREEZES, pixels, None if has_images and not prices_images else has_images)


def _read_freeze_tuning(file: JobFile) -> None:
    key = "freeze_trainable_layers"
    text = "2" if (given := file.take(key)) is None else str(given)
    layers = parsing.count(f"{file.path}: {key}", text.removeprefix("-"), least=0, most=MOST_LAYERS)
    modules, others = (
        parsing.items(file.take(each) or ()) for each in ("freeze_trainable_modules", "freeze_extra_modules")
    )
    file.settings["freeze_tuning"] = FreezeTuning(
        -layers if text.startswith("-") else layers, () if "all" in modules else tuple(modules), tuple(others)
    )


def _read_new_tokens(file: JobFile, is_lora: bool) -> None:
    """New tokens turn `resize_vocab` on. With that, LoRA trains the embedding and the head unless it names others."""
    keys = ("add_tokens", "add_special_tokens")
    tokens = {token for key in keys for token in parsing.items(file.peek(key) or ())}
    if tokens and file.checkpoint.vocabulary:
        file.ignore(*keys, "init_special_tokens")
        trainer_yaml.add_tokens(file, len(tokens), multiple=64)
    if (file.is_on("resize_vocab") or tokens) and is_lora and not file.settings["modules_to_save"]:
        file.settings["modules_to_save"] = ("embed_tokens", "lm_head")


def _read_token_weights(file: JobFile) -> None:
    """These losses take the labels from the model, so neither Liger's loss nor ours runs. Only SFT has them."""
    names = [name for name, key in (("dft", "use_dft_loss"), ("eaft", "use_eaft_loss")) if file.is_on(key)]
    file.ignore("eaft_alpha")
    if names and str(file.peek("stage") or "sft").lower() == "sft":
        file.settings["token_weights"] = names[0]
        if "liger" in file.settings:
            file.settings["liger"] = "layers"


def _read_objective(file: JobFile) -> None:
    file.assume("stage", ["sft", "pt", "dpo", "kto", "rm"])
    file.assume("pref_loss", ["sigmoid", "hinge", "ipo", "kto_pair", "orpo", "simpo"])
    stage = str(file.peek("stage")).lower()
    file.settings |= {"objective": stage if stage in ("dpo", "kto") else "sft", "head": "llamafactory"}
    file.settings["reference"] = stage == "kto" or str(file.peek("pref_loss")).lower() not in ("orpo", "simpo")
    if stage == "rm":
        file.settings |= {"classes": 1, "classifier": "value", "has_pairs": True}
    if stage in ("dpo", "kto"):  # These trainers switch dropout off.
        file.settings["lora_dropout"] = 0.0
    # With LoRA, naming any reference makes it load a second model.
    if file.peek("ref_model") == file.peek("model_name_or_path") and file.peek("finetuning_type") == "full":
        file.ignore("ref_model")
    file.settings["reads_logits"] = file.take("ld_alpha") is not None and stage == "dpo"


def _read_precision(file: JobFile, stored: str, is_lora: bool) -> None:
    """Weights are loaded in the checkpoint's dtype. Those that train are then widened to fp32, but for `pure_bf16`."""
    dtype, is_pure = trainer_yaml.half_dtype(file), file.is_on("pure_bf16")
    is_wide = stored == "float32" or not (is_pure or is_lora)
    if dtype is None:
        file.settings |= {"dtype": "float32" if is_wide else stored, "precision": "pure"}
    else:
        file.settings |= {"dtype": dtype, "precision": "mixed" if is_wide or not is_pure else "pure"}
    file.settings |= {"fp32_frozen": stored == "float32", "frozen_dtype": stored}


def _has_images(file: JobFile) -> bool | None:
    """What dataset_info.json says of the job's data sets, or None if it does not describe them all."""
    path = find_file(f"{file.peek('dataset_dir') or 'data'}/dataset_info.json", *file.places)
    info = {} if path is None else read_mapping(path)
    entries = [info.get(name) for name in parsing.items(file.peek("dataset") or ())]
    columns = [entry.get("columns") or {} for entry in entries if isinstance(entry, Mapping)]
    if not entries or len(columns) < len(entries) or not all(isinstance(each, Mapping) for each in columns):
        return None
    kinds = {kind for each in columns for kind in each}
    if "audios" in kinds:
        file.unpriced.append(Adds("the data's audios"))
    if "videos" in kinds and "images" in file.overridden:  # Until then, its frames count as images.
        file.unpriced.append(Adds("the data's videos"))
    return bool(kinds & {"images", "videos"})
