"""Reads a job from the YAML of TRL's `sft`, `dpo`, `kto`, `grpo` or `rloo`, with the defaults of release 1.20."""

import importlib.metadata
import re
from collections.abc import Mapping
from typing import Any

from hp_census._errors import CensusError
from hp_census._inputs import environment, launch_files, parsing, quantization_keys, trainer_yaml
from hp_census._inputs.files import read_mapping
from hp_census._inputs.job import OBJECTIVES
from hp_census._inputs.job_file import OFF, JobFile
from hp_census._inputs.layout import MOST_RANKS
from hp_census._inputs.objective import objective_in
from hp_census._inputs.unpriced import UNKNOWN_LENGTH, Adds

COMMANDS = ("sft", "dpo", "kto", "grpo", "rloo")
_HARMLESS = (
    *("dataset_*", "datasets", "test_split_size", "shuffle_dataset", "train_sampling_strategy", "trust_remote_code"),
    *("ignore_bias_buffers", "eos_token", "pad_token", "truncation_mode", "completion_only_loss", "assistant_only_*"),
    *("packing_strategy", "router_aux_loss_coef", "torch_empty_cache_steps", "lora_task_type", "bf16_full_eval"),
    *("activation_checkpointing_kwargs.use_reentrant", "model_init_kwargs.trust_remote_code", "chat_template_kwargs"),
    "model_init_kwargs.revision",
    *(f"env.{key}" for key in (*environment.HARMLESS, "*visible_devices")),
    # The command passes these on to torchrun or to accelerate.
    *("master_*", "node_rank", "rdzv_*", "standalone", "machine_rank", "main_process_*", "gpu_ids"),
)
_HARMLESS_IN_PREFERENCES = (
    *("beta", "loss_type", "loss_weights", "label_smoothing", "ld_alpha", "f_*divergence_*", "discopop_tau"),
    *("use_weighting", "*desirable_weight", "ref_model_mixup_alpha", "ref_model_sync_steps"),
    *("precompute_ref_batch_size", "max_prompt_length", "max_completion_length"),
)
_HARMLESS_IN_ROLLOUTS = (
    *("beta", "loss_type", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "num_generations*"),
    *("num_iterations", "epsilon*", "delta", "sapo_*", "vespo_*", "importance_sampling_level", "scale_rewards"),
    *("reward_funcs", "reward_weights", "reward_clip_range", "multi_objective_aggregation", "normalize_advantages"),
    *("mask_truncated_completions", "ref_model_mixup_alpha", "ref_model_sync_steps"),
    *("top_entropy_quantile", "off_policy_mask_threshold", "use_bias_correction_kl", "num_completions_to_print"),
    *("wandb_*", "vllm_*"),  # An engine keeps within its share, however it is set up.
)
_OFF_BY_DEFAULT = (
    *("activation_offloading", "cast_lm_head_to_fp32", "use_adaptive_entropy", "precompute_ref_log_probs"),
    *("use_transformers_continuous_batching", "use_transformers_paged"),
)
# A YAML does not name its command. The first of these patterns that one of its keys matches tells it.
_TELLING_KEYS = (
    ("rloo", r"normalize_advantages|reward_clip_range"),
    ("grpo", r"reward_(funcs|model_name_or_path|weights)|num_generations|use_vllm|vllm_\w+|steps_per_generation"),
    ("kto", r"(un)?desirable_weight"),
    ("sft", r"packing|dataset_text_field|(completion|assistant)_only_loss"),
    ("dpo", r"beta|loss_weights|ld_alpha|label_smoothing|precompute_ref_\w+|use_weighting|f_divergence_type"),
)
_SFT_LOSSES = ("nll", "chunked_nll", "dft")
_ATTENTION = ("eager", "sdpa", "flash_attention_2", "flash_attention_3")
# The accelerate configs that TRL ships. All have bf16, and all but the first have eight processes.
_PRESETS = ("single_gpu", "multi_gpu", "zero1", "zero2", "zero3", "fsdp1", "fsdp2")
_PEFT_ADAPTS_Q_AND_V = ("llama", "llama4", "mistral", "mixtral", "gemma", "gemma2", "gemma3_text", "qwen2", "qwen3")


def read_trl(file: JobFile) -> None:
    trainer_yaml.read_arguments(file)
    file.ignore(*_HARMLESS)
    for key in _OFF_BY_DEFAULT:
        file.assume(key)
    file.assume("pad_to_multiple_of", ["auto", *OFF])
    file.settings = {"batch_size": 8} | file.settings
    has_data = str(file.peek("eval_strategy") or "no").lower() not in ("no", "false")  # YAML reads `no` as false.
    trainer_yaml.read_evaluation(file, has_data=has_data, default_batch=8)
    keys = ("activation_checkpointing", "gradient_checkpointing")
    switches = [value for value in map(file.switch, keys) if value is not None]
    file.settings["recompute"] = "full" if all(switches[:1]) else "none"
    file.search_keys["recompute"] = keys[0] if file.peek(keys[0]) is not None else keys[1]

    _read_lora(file)
    _read_precision(file)
    for key in ("model_init_kwargs.attn_implementation", "attn_implementation"):
        file.assume(key, _ATTENTION)
    attention = str(file.peek("model_init_kwargs.attn_implementation") or file.peek("attn_implementation")).lower()
    file.config_changes["attn_implementation"] = attention if attention in _ATTENTION else None
    file.config_changes["experts_implementation"] = file.take("model_init_kwargs.experts_implementation")
    _read_launcher(file)
    trainer_yaml.read_launch(file)
    _check_half_weights(file)
    quantization_keys.read_trl(file)
    _read_objective(file, is_flash="flash" in attention)
    trainer_yaml.read_reference_sync(file)
    if file.checkpoint.has_vision:  # TRL trains all of a multimodal model.
        trainer_yaml.read_encoders(file, {}, None, has_images=None)
    trainer_yaml.finish(file, "trl", "model_name_or_path")


def _read_lora(file: JobFile) -> None:
    if not file.is_on("use_peft"):
        file.ignore("lora_*")
        return
    file.settings |= {"lora": 16, "lora_dropout": 0.05, "lora_targets": ("q_proj", "v_proj")}
    for setting, key in (("lora", "lora_r"), ("lora_dropout", "lora_dropout"), ("lora_targets", "lora_target_modules")):
        file.read(setting, key)
    is_named = file.peek("lora_target_modules") is not None or "lora_targets" in file.overridden
    if not is_named and file.checkpoint.model_type not in _PEFT_ADAPTS_Q_AND_V:
        file.unpriced.append("PEFT's default lora_target_modules for this model, for which q_proj,v_proj is priced")


def _read_precision(file: JobFile) -> None:
    """TRL loads the weights in fp32 unless it is told otherwise, and autocasts to bf16."""
    keys = ("model_init_kwargs.dtype", "model_init_kwargs.torch_dtype", "dtype", "torch_dtype")
    is_auto = str(file.take(*keys)).lower() == "auto"
    stored = file.checkpoint.dtype if is_auto else file.parse("dtype", *keys) or "float32"
    dtype = trainer_yaml.half_dtype(file) or ("bfloat16" if file.peek("bf16") is None else None)
    is_mixed = dtype is not None and ("lora" in file.settings or stored == "float32")
    file.settings |= {"dtype": dtype or stored, "precision": "mixed" if is_mixed else "pure"}
    file.settings |= {"fp32_frozen": stored == "float32", "frozen_dtype": stored}


def _check_half_weights(file: JobFile) -> None:
    """Autocast copies weights that train in the other half precision. DeepSpeed and FSDP convert them instead."""
    settings = {**file.settings, **file.overridden}
    is_converted = settings.get("zero") or "fsdp" in settings or "dtype" in file.overridden
    if settings["precision"] == "pure" and settings["frozen_dtype"] != settings["dtype"] and not is_converted:
        file.unpriced.append(Adds(f"autocast's {settings['dtype']} copies of {settings['frozen_dtype']} weights"))


def _read_launcher(file: JobFile) -> None:
    """The keys that the command hands to torchrun or to accelerate, and `Trainer`'s own FSDP."""

    def count(key: str) -> int | None:
        value = file.take(key)
        if value in (None, "auto", "gpu", "npu"):  # With these, torchrun counts the machine's devices.
            return None
        return parsing.count(f"{file.path}: {key}", value, most=MOST_RANKS)

    file.assume("mixed_precision", [{"bfloat16": "bf16", "float16": "fp16"}.get(file.settings["dtype"], "no")])
    file.ignore("num_machines")
    per_node, nodes = count("nproc_per_node"), count("nnodes") or 1
    ranks = count("num_processes") or (per_node and per_node * nodes)
    name = file.take("accelerate_config", "config_file")
    name = file.launch.accelerate or name
    if name in _PRESETS and launch_files.find_file(name, *file.places) is None:
        _read_preset(file, name)
        name = None
    file.launch = file.launch._replace(accelerate=name and str(name))
    if ranks and "fsdp" not in file.overridden:  # These come before the number in accelerate's config.
        file.settings["world_size"] = ranks
        file.overridden = {"world_size": ranks, **file.overridden}
    _read_fsdp(file)


def _read_preset(file: JobFile, name: str) -> None:
    file.settings["world_size"] = 1 if name == "single_gpu" else 8
    launch_files.autocast(file, "bfloat16")
    if name.startswith("fsdp"):
        launch_files.read_fsdp(file, default_version=int(name[-1]))
    elif name.startswith("zero"):
        file.settings["zero"] = int(name[-1])
    if name == "zero1":
        file.settings["accumulation"] = 1


def _read_fsdp(file: JobFile) -> None:
    options = [word.lower() for item in parsing.items(file.take("fsdp") or ()) for word in item.split()]
    if not options or options[0] in OFF:
        file.ignore("fsdp_config")
        return
    if "shard_grad_op" in options:
        file.settings["reshard_after_forward"] = False
    usual = ("true", "full_shard", "shard_grad_op", "auto_wrap")
    file.unpriced += [f"fsdp: {option}" for option in options if option not in usual]
    if not isinstance(name := file.peek("fsdp_config"), str):
        launch_files.read_fsdp(file, default_version=_usual_fsdp_version())
        return
    file.ignore("fsdp_config")
    if (path := launch_files.find_file(name, *file.places)) is None:
        raise CensusError(f"{file.path}: fsdp_config: there is no file {parsing.shown(name)}")
    with launch_files.part_of(file, path, {"fsdp_config": read_mapping(path)}) as part:
        launch_files.read_fsdp(part, default_version=_usual_fsdp_version())


def _usual_fsdp_version() -> int:
    """The FSDP version that the installed Transformers' `Trainer` takes if a job names none."""
    major, minor = map(int, importlib.metadata.version("transformers").split(".")[:2])
    return 2 if (major, minor) >= (5, 10) else 1


def _command(file: JobFile) -> str:
    """The script's subcommand, or else the one that the keys, the file's name or the output's folder point to."""
    if file.script is not None:
        return file.script.task
    keys = [str(key).lower() for key in file.document]
    told = next((name for name, pattern in _TELLING_KEYS if any(re.fullmatch(pattern, key) for key in keys)), None)
    words = re.split(r"[\W_]+", f"{file.path.name} {file.peek('output_dir')}".lower())
    named = next((word for word in words if word in COMMANDS), None)
    if told is None or (told, named) in (("grpo", "rloo"), ("dpo", "kto"), ("dpo", "grpo"), ("dpo", "rloo")):
        return named or ("sft" if str(file.peek("loss_type")).lower() in ("none", *_SFT_LOSSES) else "dpo")
    return told


def _read_objective(file: JobFile, *, is_flash: bool) -> None:
    name = objective_in(file.overridden, _command(file))
    if name not in COMMANDS:
        raise CensusError(f"{file.path}: of TRL's commands only {', '.join(COMMANDS)} are read, and not {name}")
    if not {"dpo", "objective"} & set(file.overridden):
        file.notes.append(f"the job is priced for `trl {name}`; --objective prices it for another command")
    file.settings |= {"objective": name, "head": "trl", "padded_from": 2}
    disables_dropout = file.switch("disable_dropout")
    if disables_dropout or (disables_dropout is None and name in ("dpo", "kto")):
        file.settings["lora_dropout"] = 0.0
    if OBJECTIVES[name].generates:
        _read_rollout(file, name)
        return
    _read_router_loss(file)
    file.settings["seq_len"] = 1024
    file.read("seq_len", "max_length", "max_seq_length")
    # The samples are cut while the data set is prepared.
    is_unlimited = _is_null(file.document, "max_length") or _skips_preparation(file)
    if is_unlimited and "seq_len" not in file.overridden:
        file.unpriced.append(f"{UNKNOWN_LENGTH}, which the file does not limit (--seq-len)")
    if name != "sft":
        file.ignore(*_HARMLESS_IN_PREFERENCES)
        file.assume("padding_free")
        return
    file.assume("loss_type", _SFT_LOSSES)
    packs, flattens = file.is_on("packing"), file.is_on("padding_free")
    if packs and file.checkpoint.is_hybrid and str(file.peek("packing_strategy")).lower() != "wrapped":
        flattens = True  # Such a model's packs are joined into one row.
    if packs or flattens:  # Without flash attention, a mask keeps the samples of a row apart.
        file.settings["padded_from"] = 1
    if flattens and not is_flash and file.overridden.get("batch_size", file.settings["batch_size"]) > 1:
        file.unpriced.append(Adds("the mask over all of a padding_free batch, without flash attention"))


def _read_router_loss(file: JobFile) -> None:
    """The router loss has the config's weight by default. Unless it is 0, the forward keeps all router logits."""
    weight = file.peek("router_aux_loss_coef")
    is_on = file.checkpoint.has_router_loss if weight is None else parsing.literal(str(weight)) != 0
    if is_on and file.checkpoint.has_experts:
        file.config_changes["output_router_logits"] = True


def _is_null(document: Mapping[str, Any], key: str) -> bool:
    return key in document and document[key] is None


def _skips_preparation(file: JobFile) -> bool:
    """A command line gives `dataset_kwargs` as the text of a JSON object."""
    return bool(re.search(r"skip_prepare_dataset\W+true", str(file.peek("dataset_kwargs")), re.IGNORECASE))


def _read_rollout(file: JobFile, name: str) -> None:
    file.ignore(*_HARMLESS_IN_ROLLOUTS)
    file.assume("ds3_gather_for_generation", ["true"])
    file.assume("entropy_coef", ["0", "0.0"])
    beta = file.peek("beta")
    file.settings["reference"] = name == "rloo" if beta is None else parsing.literal(str(beta)) != 0
    if file.take("reward_model_name_or_path"):
        file.unpriced.append(Adds("the reward model"))
    completion = file.parse("completion_len", "max_completion_length") or 512
    file.settings["completion_len"] = completion = file.overridden.get("completion_len", completion)
    if _is_null(file.document, "max_completion_length") and "completion_len" not in file.overridden:
        file.unpriced.append("the length of a completion, which the file does not limit (--completion-len)")
    prompt = file.parse("seq_len", "max_prompt_length")  # Older releases have this limit.
    file.settings["seq_len"] = completion + (prompt or 512)
    if prompt is None and "seq_len" not in file.overridden:
        file.unpriced.append(f"{UNKNOWN_LENGTH}, since prompts have no limit (--seq-len); 512 tokens are priced")
    trainer_yaml.read_rollout_batch(file)
    if not file.is_on("use_vllm"):
        return
    if str(file.peek("vllm_mode")).lower() == "server":
        file.settings["rollout"] = "server"
    else:
        share = file.parse("rollout_share", "vllm_gpu_memory_utilization") or 0.3
        sleeps = file.is_on("vllm_enable_sleep_mode")
        file.settings |= {"rollout": "colocate", "rollout_share": share, "rollout_sleeps": sleeps}
