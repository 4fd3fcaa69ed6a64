"""Reads a job of Megatron-SWIFT, with the defaults of release 4.6, or of LLaMA-Factory's Megatron back ends.

Megatron has its own model code. Transformers' model stands in for it, on an NPU with the vendor's kernels.
"""

import itertools
from typing import Any

from hp_census._errors import CensusError
from hp_census._inputs import llamafactory, parsing, swift, swift_rlhf, trainer_yaml
from hp_census._inputs.job import STOCK, VENDOR, MegatronOptimizer, Trainer
from hp_census._inputs.job_file import NO_FILES, JobFile
from hp_census._inputs.layout import MOST_LAYERS
from hp_census._inputs.unpriced import UNKNOWN_RANKS, Adds

_DEGREES = {
    "tp": "tensor_model_parallel_size",
    "pp": "pipeline_model_parallel_size",
    "ep": "expert_model_parallel_size",
    "cp": "context_parallel_size",
}
# These choose among the kernels of Megatron's model, all of which are approximated alike.
_KERNELS = ("*_fusion", "cross_entropy_fusion_impl", "moe_grouped_gemm", "moe_router_dtype", "env.use_mcore_gdn")
_HARMLESS = (
    *("lr", "lr_*", "min_lr", "*weight_decay*", "clip_grad", "train_iters", "finetune", "calculate_per_token_loss"),
    *(
        "no_save_*",
        "no_load_*",
        "load_optim",
        "load_rng",
        "load_safetensors",
        "async_save",
        "merge_lora",
        "dist_ckpt_*",
    ),
    *("mcore_model", "mcore_ref_model", "perform_initialization", "use_cpu_initialization", "manual_gc*"),
    *("tensorboard_*", "wandb_*", "data_sharding", "mtp_loss_scaling_factor", "export_hf_on_finish", "use_mca"),
    *("use_megatron_bridge", "megatron_pretrained_checkpoint", "moe_*_loss_coeff", "moe_router_load_balancing_type"),
    # They reorder transfers, within buffers that are there in any case.
    *("overlap_grad_reduce", "overlap_param_gather*", "overlap_p2p_comm", "align_*", "moe_shared_expert_overlap"),
)
_USUAL = {
    "expert_tensor_parallel_size": ["1"],
    "moe_token_dispatcher_type": ["alltoall"],
    "optimizer": ["adam"],
    "main_params_dtype": ["fp32"],
    "mixed_precision": ["bf16_mixed"],
    "bridge_backend": ["mcore-bridge"],
    "attention_backend": ["flash", "fused", "auto", "unfused", "flash_2", "flash_3"],
}
_OFF_BY_DEFAULT = ("use_megatron_fsdp", "moe_pad_expert_input_to_capacity", "moe_layer_recompute", "offload_bridge")
_LINEAR_LAYERS = {
    "linear_qkv": ("q_proj", "k_proj", "v_proj"),
    "linear_proj": ("o_proj",),
    "linear_fc1": ("gate_proj", "up_proj"),
    "linear_fc2": ("down_proj",),
}


def read_megatron_swift(file: JobFile) -> None:
    if file.is_on("use_ray") or file.peek("train") is not None:
        raise CensusError(f"{file.path} is a job of Megatron-SWIFT under Ray, whose groups of workers are not read")
    start(file)
    swift.read_data(file, padding_free=True)
    swift.read_task(file)
    swift.read_ranks(file)
    file.ignore("env.*visible_devices")
    file.settings["global_batch"] = 16
    file.read("batch_size", "micro_batch_size")
    file.read("global_batch", "global_batch_size")
    stored = file.parse("dtype", "torch_dtype") or file.checkpoint.dtype
    if stored == "float32" and file.peek("fp16") is None:  # Megatron-SWIFT then turns fp16 on.
        stored = "float16"
    file.settings["dtype"] = trainer_yaml.half_dtype(file) or stored
    for key in ("tuner_type", "train_type"):
        file.assume(key, ["full", "lora"])
    if str(file.peek("tuner_type") or file.peek("train_type") or "full").lower().startswith("lora"):
        read_lora(file, "target_modules", dropout=0.05)
    else:
        file.ignore("lora_*", "target_modules", "modules_to_save")
    swift.read_encoders(file)
    read_layout(file, default_recompute="selective")
    trains_tower = "tower" not in file.overridden.get("freeze", file.settings.get("freeze", ()))
    swift.read_tower_checkpoints(file, default=trains_tower or None)
    _read_objective(file)
    settings = {**file.settings, **file.overridden}
    swift.pad_length(file, settings.get("cp", 1) * (settings.get("tp", 1) if settings["sequence_parallel"] else 1))
    _finish(file, "model", "micro_batch_size")


def read_llamafactory_megatron(file: JobFile) -> None:
    start(file)
    llamafactory.read_data(file)
    file.ignore("use_packed_sequences")
    file.settings |= {"batch_size": 8, "padded_from": None}
    file.read("batch_size", "per_device_train_batch_size")
    file.settings["accumulation"] = file.parse("global_batch", "gradient_accumulation_steps") or 1
    file.settings["dtype"] = trainer_yaml.half_dtype(file) or file.checkpoint.dtype
    file.assume("stage", ["sft", "pt"])
    file.assume("finetuning_type", ["full", "lora"])
    if str(file.peek("finetuning_type") or "lora").lower() == "lora":
        read_lora(file, "lora_target", dropout=0.0)
    else:
        file.ignore("lora_*")
    read_layout(file, default_recompute="none")
    if not file.is_on("use_megatron_bridge"):
        _read_mcore_defaults(file)
    settings = {**file.settings, **file.overridden}
    llamafactory.read_encoders(file, prices_images=settings.get("pp", 1) == settings.get("cp", 1) == 1)
    _finish(file, "model_name_or_path", "per_device_train_batch_size")


def _read_mcore_defaults(file: JobFile) -> None:
    """mcore_adapter's defaults need more memory than Megatron Bridge's, and a YAML does not say which runs it."""
    options = file.settings["megatron"]
    if file.peek("optimizer_offload_fraction") is None:
        file.settings.pop("offload", None)
    if file.peek("use_distributed_optimizer") is None:
        file.settings["megatron"] = options._replace(is_distributed=False)
        if not file.is_on("use_mca"):
            file.savings.append("use_distributed_optimizer, which is on by default only under USE_MEGATRON_BRIDGE")


def start(file: JobFile) -> None:
    if file.launch != NO_FILES or file.overridden.get("zero") or file.overridden.get("fsdp", 1) > 1:
        raise CensusError(f"{file.path} is a job of Megatron, which runs with neither DeepSpeed, accelerate nor FSDP")
    if file.overridden.get("plan", STOCK) not in (STOCK, VENDOR) or file.overridden.get("activation_budget"):
        raise CensusError(f"{file.path} is a job of Megatron, whose models hp-fuse cannot fuse")
    if file.overridden.get("quantize", "none") != "none" or file.overridden.get("device_map", 1) > 1:
        raise CensusError(f"{file.path} is a job of Megatron, which takes neither --quantize nor --device-map")
    file.ignore(*trainer_yaml.HARMLESS, *_HARMLESS, *_KERNELS, "do_train")
    for key, values in _USUAL.items():
        file.assume(key, values)
    for key in _OFF_BY_DEFAULT:
        file.assume(key)
    file.settings["plan"] = VENDOR if swift.is_patched(file) or file.checkpoint.model_type == "llama" else STOCK
    file.notes.append("Megatron's own model code is approximated by Transformers' model, so activations will differ")
    file.notes.append("a batch is priced at the full length, and evaluation is not priced")


def read_lora(file: JobFile, key: str, *, dropout: float) -> None:
    trainer_yaml.read_lora(file, key, dropout=dropout)
    names = (_LINEAR_LAYERS.get(name, (name,)) for name in file.settings.get("lora_targets", ()))
    file.settings["lora_targets"] = tuple(itertools.chain(*names))
    if file.checkpoint.has_experts:  # PEFT's adapters stand in for Megatron's, and on stacked experts take no dropout.
        file.settings["lora_dropout"] = 0.0


def read_layout(file: JobFile, default_recompute: str) -> None:
    file.settings |= {"precision": "master", "fp32_frozen": False, "optimizer_kernel": "fused"}
    file.settings |= {"pp_buffers": "in-flight", "ep_overlap": False, "ep_by_node": False}
    for name, key in _DEGREES.items():
        file.read(name, key)
    settings = {**file.settings, **file.overridden}
    file.settings["sequence_parallel"] = file.is_on("sequence_parallel") and settings.get("tp", 1) > 1
    file.settings["loss_parallel"] = settings.get("tp", 1) > 1 and not settings.get("classes")
    file.read("mtp_layers", "mtp_num_layers")
    if settings.get("cp", 1) > 1:
        file.notes.append("Megatron's ring attention is priced as Ulysses, which saves tensors of the same size")
    if settings.get("world_size") is None:
        file.unpriced.append(f"{UNKNOWN_RANKS} (--world-size); the fewest that the degrees need are priced")
    # A capacity of at least a fair share drops no token of a balanced routing.
    if (parsing.literal(str(file.peek("moe_expert_capacity_factor"))) or 0) >= 1:
        file.ignore("moe_expert_capacity_factor", "moe_token_drop_policy")
    _read_pipeline(file, settings.get("pp", 1))
    _read_recomputation(file, default_recompute, settings.get("pp", 1))
    _read_optimizer(file)


def _read_pipeline(file: JobFile, stages: int) -> None:
    chunks = file.parse("pp_chunks", "virtual_pipeline_model_parallel_size") or 1
    if chunks > 1 and stages > 1:
        file.settings |= {"pp_schedule": "interleaved", "pp_chunks": chunks}
    keys = ["decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers"]
    depth = file.checkpoint.layers
    if chunks > 1 or stages == 1 or not depth or all(file.peek(key) is None for key in keys):
        return
    ends = {
        stage: parsing.count(f"{file.path}: {key}", file.take(key), most=MOST_LAYERS)
        for stage, key in zip((0, stages - 1), keys, strict=True)
        if file.peek(key) is not None
    }
    rest, others = depth - sum(ends.values()), stages - len(ends)
    if rest < others or (rest % others if others else rest):
        named = " and ".join(key for key in keys if file.peek(key) is not None)
        raise CensusError(f"{file.path}: the model's {depth} layers do not divide among {stages} stages with {named}")
    sizes = [ends.get(stage) or rest // others for stage in range(stages - 1)]
    file.settings["pp_split"] = tuple(itertools.accumulate(sizes))


def _read_recomputation(file: JobFile, default: str, stages: int) -> None:
    key = "recompute_granularity"
    granularity = parsing.choice(f"{file.path}: {key}", file.take(key) or default, ("none", "selective", "full"))
    file.settings["recompute"] = "full" if granularity == "full" else "none"
    is_unfused = str(file.peek("attention_backend")).lower() == "unfused"
    file.config_changes["attn_implementation"] = "eager" if is_unfused else "flash_attention_2"
    if granularity == "selective":  # By default it recomputes attention's scores, which a fused kernel does not save.
        if parsing.items(file.peek("recompute_modules") or "core_attn") == ["core_attn"]:
            file.ignore("recompute_modules")
        if is_unfused:
            file.unpriced.append("selective recomputation of unfused attention")
    else:
        file.ignore("recompute_modules")
    if granularity != "full":
        file.ignore("recompute_method", "recompute_num_layers")
    elif str(file.peek("recompute_method")).lower() == "block" and stages == 1:
        file.ignore("recompute_method")
        file.read("recompute_layers", "recompute_num_layers")
    else:
        file.assume("recompute_method", ["uniform"])
        file.assume("recompute_num_layers", ["1"])


def _read_optimizer(file: JobFile) -> None:
    def itemsize(key: str) -> int:
        name = parsing.choice(f"{file.path}: {key}", file.take(key) or "fp32", sizes)
        return sizes[name] if is_aware else 4

    sizes, is_aware = {"fp32": 4, "bf16": 2, "fp16": 2, "fp8": 1}, file.is_on("use_precision_aware_optimizer")
    key = "optimizer_offload_fraction"
    share = 1.0 if file.take(key) is None else parsing.number(f"{file.path}: {key}", file.peek(key), least=0, most=1)
    if file.is_on("optimizer_cpu_offload"):
        file.settings["offload"] = ("optimizer",)
    file.settings["megatron"] = options = MegatronOptimizer(
        file.switch("use_distributed_optimizer") is not False,
        itemsize("main_grads_dtype"),
        (itemsize("exp_avg_dtype"), itemsize("exp_avg_sq_dtype")),
        is_aware,
        share,
    )
    if options.gradient_itemsize == 2:
        file.settings["reduce_dtype"] = file.settings["dtype"]


def _read_objective(file: JobFile) -> None:
    """The census has no other objective than SFT under some degrees. There, SFT on as many tokens is priced."""
    kind = file.peek("rlhf_type")
    if kind is None and not {"dpo", "objective"} & set(file.overridden):
        return
    swift_rlhf.read_objective(file)
    file.settings.pop("accumulation", None)
    file.settings["global_batch"] = file.parse("global_batch", "global_batch_size") or 16
    settings = {**file.settings, **file.overridden}
    name = settings["objective"]
    barred = ("pp", "cp") if name in ("dpo", "kto") else _DEGREES
    degrees = [_DEGREES[degree] for degree in barred if settings.get(degree, 1) > 1]
    if name == "sft":
        return
    if degrees and not {"dpo", "objective"} & set(file.overridden):
        file.unpriced.append(Adds(f"rlhf_type: {kind} with {degrees[0]}, for which a step of SFT is priced"))
        for each in ("objective", "teacher", "completion_len", "rollout", "rollout_share", "rollout_batch"):
            file.settings.pop(each, None)
        file.settings["has_pairs"] = name == "dpo"


def _finish(file: JobFile, model_key: str, batch_key: str) -> None:
    settings: dict[str, Any] = {**file.settings, **file.overridden}
    if file.checkpoint.has_experts and settings.get("lora") and settings["recompute"] != "full":
        file.unpriced.append("Megatron's adapters on experts, for which PEFT's are priced, with their saved copies")
    # Its stages must be even, and TP goes with two more keys, so a search leaves those degrees alone.
    keys = {"ep": _DEGREES["ep"], "batch_size": batch_key}
    keys |= {"accumulation": "gradient_accumulation_steps"} if "accumulation" in settings else {}
    file.settings["trainer"] = Trainer(keys, lambda name, value: value, "megatron")
    file.read_model(model_key)
    if file.model is None:
        raise CensusError(f"{file.path}: {model_key} must name a model, not {parsing.shown(file.peek(model_key))}")
