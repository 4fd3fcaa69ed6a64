"""Reads a job from an ms-swift YAML or JSON, with the defaults of release 4.6."""

import math
from collections.abc import Mapping
from typing import Any

from hp_census._errors import CensusError
from hp_census._inputs import adapters, environment, launch_files, parsing, quantization_keys, trainer_yaml
from hp_census._inputs.files import read_bytes, read_mapping
from hp_census._inputs.job import MOST_ROWS, VENDOR, Job, read_setting
from hp_census._inputs.job_file import JobFile
from hp_census._inputs.layout import MOST_RANKS
from hp_census._inputs.parsing import count, shown
from hp_census._inputs.swift_rlhf import read_objective
from hp_census._inputs.unpriced import UNKNOWN_LENGTH, Adds
from hp_census._inputs.zero import ZeroConfig

_HARMLESS = (
    *("model_type", "model_name", "model_author", "use_hf", "check_model", "system", "add_version"),
    *("load_from_cache_file", "agent_template", "response_prefix", "max_shard_size"),
    *("dataset", "val_dataset", "cached_dataset", "cached_val_dataset"),
    *("dataset_*", "split_dataset_ratio", "columns", "strict", "lazy_tokenize", "custom_dataset_info"),
    *("truncation_strategy", "padding_side", "padding_free", "packing", "packing_num_proc", "*_shuffle", "*_thinking"),
    *("acc_strategy", "max_epochs", "use_logits_to_keep", "*_lr", "lorap_lr_ratio"),
    *("early_stop_interval", "create_checkpoint_symlink", "resume_only_model", "rope_scaling", "max_model_len"),
    *("use_chat_template", "shuffle_buffer_size", "add_non_thinking_prefix", "temperature", "top_k", "top_p"),
    # Each weighs the tokens' losses. The logits and their cross-entropy are those of the model's own loss.
    *("loss_scale", "enable_dft_loss", "enable_channel_loss"),
    *(f"env.{key}" for key in environment.HARMLESS),
)
# The first values of `loss_scale` only mask labels. The others give weights besides 0 and 1.
_MASKING_SCALES = ("default", "last_round", "all", "ignore_empty_think", "ignore_think_prefix")
_WEIGHING_SCALES = ("react", "hermes", "qwen", "agentflan", "alpha_umi")
# Whether the data has videos does not follow from these, and the sequence's length limits their frames anyway.
_VIDEO_LIMITS = ("video_*", "fps", "fps_*")
_ATTENTION = {"eager": "eager", "sdpa": "sdpa", "flash_attn": "flash_attention_2"}
_ATTENTION |= {f"flash_attention_{version}": f"flash_attention_{version}" for version in (2, 3)}
# On an NPU it patches these types with the vendor's kernels, unless it is told not to.
_PATCHED = ("qwen2", "qwen3", "qwen3_moe", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
_ON_ONE_DEVICE = ("use_vllm", "use_liger_kernel")
_FREEZES = {"tower": "freeze_vit", "projector": "freeze_aligner", "language": "freeze_llm"}
# Each preset's stage, and what it keeps on the host.
_PRESETS: dict[str, tuple[int, tuple[str, ...]]] = {f"zero{stage}": (stage, ()) for stage in (1, 2, 3)}
_PRESETS |= {"zero2_offload": (2, ("optimizer",)), "zero3_offload": (3, ("parameters",))}


def is_swift(keys: Mapping[str, Any]) -> bool:
    has_data = any(isinstance(keys.get(key), str | list) for key in ("dataset", "cached_dataset"))
    return isinstance(keys.get("model"), str) and has_data


def read_swift(file: JobFile) -> None:
    trainer_yaml.read_arguments(file)
    if file.switch("enable_npu_model_patch") is not False and is_patched(file):
        file.settings["plan"] = VENDOR
    file.assume("use_ray")
    file.assume("loss_type", ["cross_entropy"])
    read_data(file, padding_free=False)
    read_task(file)
    _read_reranker(file)
    has_data = bool(file.peek("val_dataset") or file.peek("cached_val_dataset"))
    has_data |= str(file.peek("split_dataset_ratio") or 0) not in ("0", "0.0")
    trainer_yaml.read_evaluation(file, has_data=has_data, default_batch=1)
    if file.is_on("eval_use_evalscope"):
        file.unpriced.append(Adds("evaluation with eval_use_evalscope, which generates"))
    if "accumulation" not in file.settings:
        file.settings["global_batch"] = 16
    file.settings["recompute"] = "none" if file.switch("gradient_checkpointing") is False else "full"
    file.search_keys["recompute"] = "gradient_checkpointing"

    for key in ("tuner_type", "train_type"):
        file.assume(key, ["full", "lora", "lora_llm"])
    tuner = str(file.peek("tuner_type") or file.peek("train_type") or "lora").lower()
    is_lora = tuner in ("lora", "lora_llm")
    if tuner == "lora_llm":  # Of LoRA's keys it takes the rank alone, and it overrides those that freeze.
        file.ignore("lora_dropout", "target_modules", "modules_to_save")
        file.settings |= {"lora": 8, "trains_encoders": True}
        file.read("lora", "lora_rank")
    elif is_lora:
        trainer_yaml.read_lora(file, "target_modules", dropout=0.05)
        file.settings["modules_to_save"] = file.parse("lora_targets", "modules_to_save") or ()
        file.settings["dora"] = file.is_on("use_dora")
        # A job that takes a checkpoint's optimizer too must have that checkpoint's settings.
        is_resumed = file.is_on("resume_only_model") and file.peek("resume_from_checkpoint")
        adapters.read_stored(file, "resume_from_checkpoint" if is_resumed else "adapters")
    else:
        file.ignore("lora_*", "target_modules", "modules_to_save")
    _read_precision(file, file.checkpoint.dtype, is_lora)

    read_encoders(file)
    if is_lora and file.checkpoint.has_vision and _names_targets(file):
        file.settings["freeze"] = ()
    trainer_yaml.read_launch(file, is_preset=_read_sharding(file))
    read_tower_checkpoints(file, default=None)
    if "fsdp" in file.settings and file.overridden.get("device", Job.device).type == "npu":
        file.settings["fp32_frozen"] = True  # On an NPU it widens the whole model before FSDP2 shards it.
    _read_visible_devices(file)
    quantization_keys.read_swift(file)
    read_objective(file)
    _read_sequence_parallelism(file)
    _read_liger(file)
    file.assume("attn_impl", _ATTENTION)
    file.config_changes["attn_implementation"] = _ATTENTION.get(str(file.peek("attn_impl")).lower())
    file.config_changes["experts_implementation"] = file.take("experts_impl")
    if parsing.literal(str(file.take("router_aux_loss_coef"))) and file.checkpoint.has_experts:
        file.config_changes["output_router_logits"] = True
    trainer_yaml.finish(file, "ms-swift", "model")


def _names_targets(file: JobFile) -> bool:
    """The keys that freeze a part only shape `all-linear`. Other targets are adapted wherever they are."""
    targets = file.overridden.get("lora_targets", file.settings.get("lora_targets"))
    return bool(targets) and "all-linear" not in targets


def is_patched(file: JobFile) -> bool:
    return file.checkpoint.model_type.removesuffix("_text") in _PATCHED


def read_data(file: JobFile, *, padding_free: bool) -> None:
    """The keys that Megatron-SWIFT has too. `padding_free` is the default of that key."""
    file.ignore(*_HARMLESS)
    for key in ("load_args", "load_data_args"):
        file.assume(key)
    for key, usual in (("lora_bias", "none"), ("tuner_backend", "peft")):
        file.assume(key, [usual])
    file.assume("init_weights", ["true", "false", "gaussian", "pissa", "olora"])
    _read_new_tokens(file)
    # Packing turns `padding_free` on, under which the samples are joined, and attention gets no mask.
    packs, joins = file.is_on("packing"), file.switch("padding_free")
    file.settings["padded_from"] = None if packs or (padding_free if joins is None else joins) else 2
    file.ignore("packing_length")
    file.read("seq_len", "max_length")
    if packs and "seq_len" not in file.overridden and (pack := file.parse("seq_len", "packing_length")):
        # A pack counts both sequences of a pair, and a sample that is longer than a pack gets one of its own.
        if str(file.peek("rlhf_type")).lower() == "dpo":
            pack = -(-pack // 2)
        if "seq_len" not in file.settings:
            file.unpriced.append(Adds(f"{UNKNOWN_LENGTH} of samples beyond packing_length (max_length, or --seq-len)"))
        file.settings["seq_len"] = max(pack, file.settings.get("seq_len", 0))
    if "seq_len" not in file.settings and "seq_len" not in file.overridden:
        file.unpriced.append(f"{UNKNOWN_LENGTH}, which the file does not give (--seq-len)")


def _read_new_tokens(file: JobFile) -> None:
    """Each item is a token, or a text file of them. The key stays listed if such a file cannot be read."""
    given, tokens = file.peek("new_special_tokens"), set()
    for item in map(str, given if isinstance(given, list) else [given] if given else []):
        if not item.endswith(".txt"):
            tokens.add(item.encode(errors="replace"))
        elif path := launch_files.find_file(item, *file.places):
            try:
                tokens.update(read_bytes(path).split())
            except (OSError, ValueError):
                return
        else:
            return
    if tokens and file.checkpoint.vocabulary:
        file.ignore("new_special_tokens")
        trainer_yaml.add_tokens(file, len(tokens), multiple=128)


def pad_length(file: JobFile, degree: int) -> None:
    """A batch is padded, so that this many ranks can divide its tokens."""
    if "seq_len" in file.settings:
        file.settings["seq_len"] += -file.settings["seq_len"] % degree


def read_task(file: JobFile) -> None:
    """An embedding's sample has as many texts as the data gives it, so that task stays listed."""
    file.assume("task_type", ["causal_lm", "seq_cls"])
    task, labels = str(file.peek("task_type")).lower(), file.parse("batch_size", "num_labels")
    if str(file.peek("rlhf_type")).lower() == "rm":
        file.ignore("rlhf_type", "center_rewards_coefficient")
        file.settings |= {"classes": 1, "has_pairs": True}
    elif task in ("seq_cls", "embedding", "reranker", "generative_reranker") or (task == "none" and labels):
        file.ignore("problem_type")
        file.settings["classes"] = labels or 1


def _read_reranker(file: JobFile) -> None:
    """The collator takes so many positive documents of a sample at most, and so many negative ones for each."""
    task = str(file.peek("task_type")).lower()
    if task not in ("reranker", "generative_reranker"):
        return
    file.ignore("task_type")
    file.assume("loss_type", ["pointwise_reranker", "listwise_reranker"])
    file.ignore("env.listwise_reranker_*", "env.generative_reranker_*")
    limits = {"env.max_positive_samples": 1, "env.max_negative_samples": 7}
    positives, negatives = (
        default if (value := file.take(key)) is None else count(f"{file.path}: {key}", value, least=0, most=MOST_ROWS)
        for key, default in limits.items()
    )
    file.settings["documents"] = documents = max(positives, 1) * (1 + negatives)
    file.settings["classifier"] = "tokens" if task == "generative_reranker" else "layer"
    file.notes.append(f"a sample is priced with {documents} documents, the most that MAX_NEGATIVE_SAMPLES allows")


def read_encoders(file: JobFile) -> None:
    """ms-swift puts `model_kwargs` into the environment, from which its processors take their limits."""
    sections = ("env", "model_kwargs")
    file.ignore(*_FREEZES.values(), *(f"{section}.{key}" for section in sections for key in _VIDEO_LIMITS))
    pixels = file.parse("image_pixels", "max_pixels", *(f"{section}.max_pixels" for section in sections))
    tokens = file.parse("seq_len", *(f"{section}.image_max_token_num" for section in sections))
    if tokens:
        pixels = tokens * (28 if file.checkpoint.model_type.startswith("qwen2") else 32) ** 2
    if file.checkpoint.has_vision:
        trainer_yaml.read_encoders(file, _FREEZES, pixels, has_images=None)
    if file.settings.get("trains_encoders"):
        file.settings["freeze"] = ()


def read_tower_checkpoints(file: JobFile, *, default: bool | None) -> None:
    """The census recomputes the tower if it does the decoder. A `default` of None stands for the same."""
    key, settings = "vit_gradient_checkpointing", {**file.settings, **file.overridden}
    given = file.switch(key)
    wanted = default if given is None else given
    # The projector is part of the tower's module, which runs without gradients only if all of it is frozen.
    is_frozen = {"tower", "projector"} <= set(settings.get("freeze", _FREEZES))
    if wanted is None or is_frozen or file.overridden.get("images") == 0:
        return
    if wanted != (settings["recompute"] == "full"):
        file.unpriced.append(f"{key}: {str(wanted).lower()}, for which the decoder's setting is priced")


def read_ranks(file: JobFile) -> None:
    """Without NPROC_PER_NODE, ms-swift starts one process on a node, however many devices it sees."""
    per_node, nodes = file.take("env.nproc_per_node"), file.take("env.nnodes") or 1
    if per_node is not None:
        counts = [count(f"{file.path}: ENV", each, most=MOST_RANKS) for each in (per_node, nodes)]
        file.settings["world_size"] = counts[0] * counts[1]
    elif listed := [value for key, value in file.leaves("env") if environment.is_device_list(key)]:
        # A job that shards over several devices must get its ranks from outside the file.
        shards = any(file.peek(key) for key in ("deepspeed", "fsdp", "micro_batch_size"))
        if not shards or max(map(environment.count_devices, listed)) == 1:
            file.settings["world_size"] = count(f"{file.path}: ENV", nodes, most=MOST_RANKS)


def _read_sequence_parallelism(file: JobFile) -> None:
    """It is Ulysses over as many ranks as divide the key heads, and ring attention across the rest."""
    key, settings = "sequence_parallel_size", {**file.settings, **file.overridden}
    if str(file.take("env.celoss_parallel_size")) != "0":
        file.settings["split_loss_chunk"] = file.parse("seq_len", "env.celoss_parallel_size")
    degree = file.overridden.get("cp") or file.parse("cp", key) or 1
    if settings["objective"] != "sft" or settings.get("images"):
        file.ignore(key)
        if degree > 1:
            file.unpriced.append(f"{key}: {degree}, which is priced only for SFT on text")
        return
    file.read("cp", key)
    file.settings["splits_half_loss"] = bool(settings.get("zero"))  # Without DeepSpeed, accelerate widens the logits.
    has_ring = file.settings["padded_from"] is None and str(file.peek("attn_impl")).lower().startswith("flash")
    if degree > 1 or has_ring:
        file.search_keys["cp"] = key
    if degree == 1:
        return
    pad_length(file, degree)
    if "accumulation" not in file.settings:  # Its default counts every rank as having samples of its own.
        file.settings["global_batch"] = -(-16 // degree)
    heads, key_heads = file.checkpoint.heads, file.checkpoint.key_heads or file.checkpoint.heads
    if key_heads % degree == 0:
        return
    if heads % degree == 0 and degree % key_heads == 0:
        file.notes.append("ms-swift's ring attention is priced as Ulysses, with the key heads repeated")
    else:
        file.settings["ulysses_degree"] = math.gcd(key_heads, degree)
        file.unpriced.append(f"the ring attention of {key}: {degree}, for which gathered keys and a mask are priced")


def _read_liger(file: JobFile) -> None:
    """Where ms-swift needs each token's loss, it takes the labels from the model, which then builds the logits."""
    scales = set(str(file.peek("loss_scale") or "default").lower().split("+"))
    if not scales <= {*_MASKING_SCALES, *_WEIGHING_SCALES} or not file.is_on("use_liger_kernel"):
        return
    needs_logits = file.is_on("enable_dft_loss") or file.is_on("enable_channel_loss") or file.peek("loss_type")
    file.settings["liger"] = "layers" if needs_logits or scales & set(_WEIGHING_SCALES) else "loss"


def _read_precision(file: JobFile, checkpoint_dtype: str, is_lora: bool) -> None:
    """Weights in bf16 are trained as they are. Adapters, and trained weights in fp16, are widened to fp32."""
    stored = file.parse("dtype", "torch_dtype") or checkpoint_dtype
    autocasts = file.peek("fp16" if stored != "bfloat16" else "bf16") is None
    dtype = trainer_yaml.half_dtype(file) or (
        ("bfloat16" if stored == "bfloat16" else "float16") if autocasts else None
    )
    is_mixed = dtype is not None and (is_lora or stored != "bfloat16")
    file.settings |= {"dtype": dtype or stored, "precision": "mixed" if is_mixed else "pure"}
    file.settings["fp32_frozen"] = stored == "float32"


def _read_visible_devices(file: JobFile) -> None:
    """Where a process sees several devices of its own, ms-swift spreads the model's layers over them."""
    settings = {**file.settings, **file.overridden}
    is_single = str(file.take("env.swift_single_device_mode")) == "1"
    listed = [
        environment.count_devices(value) for key, value in file.leaves("env") if key.lower().endswith("visible_devices")
    ]
    file.ignore("env.*visible_devices")
    if listed or "device_map" in file.overridden:  # Without a list, these would take all that the machine has.
        file.assume("device_map", ["auto", "balanced"])
    if is_single or settings.get("zero") == 3 or "fsdp" in file.settings:
        return
    per_node = file.peek("env.nproc_per_node")
    if per_node is None:
        nodes = count(f"{file.path}: ENV", file.peek("env.nnodes") or 1, most=MOST_RANKS)
        processes = max(settings.get("world_size", 1) // nodes, 1)
    else:
        processes = count(f"{file.path}: ENV", per_node, most=MOST_RANKS)
    # Where the ranks come from outside the file, each is taken to get one device.
    if not listed and (per_node is not None or "world_size" not in settings):
        _read_unlisted_devices(file, processes)
    if (devices := max(listed, default=0) // processes) < 2:
        return
    if settings.get("zero") or settings.get("cp", 1) > 1:
        file.unpriced.append(f"the split of the model over the {devices} devices that a process sees; one is priced")
    else:
        file.settings["device_map"] = read_setting("device_map", devices, f"{file.path}: the devices of a process")


def _read_unlisted_devices(file: JobFile, processes: int) -> None:
    """A process may then see more of its node. With DeepSpeed, vLLM or Liger, ms-swift refuses to start if it does."""
    settings = {**file.settings, **file.overridden}
    device = settings.get("device", Job.device)
    is_refused = settings.get("zero") or "true" in (str(file.peek(key)).lower() for key in _ON_ONE_DEVICE)
    if "device_map" in settings or device.type == "cpu" or is_refused:
        return
    size = min(settings.get("node_size") or device.per_server, 16)
    if (devices := size // processes) > 1:
        file.savings.append(
            f"the devices that a process sees, over which ms-swift spreads the model: {devices} on a node of {size} "
            "(--device-map N); one is priced"
        )


def _read_sharding(file: JobFile) -> bool:
    """The ranks, and the presets that stand for a DeepSpeed or an FSDP file. Returns whether DeepSpeed has one."""
    read_ranks(file)
    preset = str(file.launch.deepspeed or file.peek("deepspeed")).strip().lower()
    if preset in _PRESETS:
        stage, offload = _PRESETS[preset]
        if stage == 3:
            sizes = ZeroConfig(None, None, None, overlap_comm=False)
        else:
            sizes = ZeroConfig(reduce_bucket_size=200_000_000)
        file.settings |= {"zero": stage, "offload": offload, "zero_config": sizes}
    elif preset == "zero0":
        file.unpriced.append("deepspeed: zero0")
    name = file.take("fsdp")
    if str(name).strip().lower() == "fsdp2":
        launch_files.read_fsdp(file, default_version=2)
        file.settings["recompute"] = "full"
        del file.search_keys["recompute"]
    elif name:
        path = launch_files.find_file(name, *file.places)
        if path is None:
            raise CensusError(f"{file.path}: fsdp must be fsdp2 or a file, and there is no file {shown(name)}")
        with launch_files.part_of(file, path, read_mapping(path)) as part:
            part.ignore("_*", *launch_files.HARMLESS_IN_ACCELERATE, "distributed_type", "mixed_precision", "num_*")
            part.assume("fsdp", ["full_shard auto_wrap"])
            launch_files.read_fsdp(part, default_version=2)
    return preset in (*_PRESETS, "zero0")
