"""The keys of verl's training engines. `engine`, `optimizer` and `model` name the sections that hold them."""

from typing import Any

from hp_census._inputs import adapters, megatron, parsing, swift
from hp_census._inputs.job import STOCK, VENDOR, Job
from hp_census._inputs.job_file import JobFile
from hp_census._inputs.launch_files import part_of
from hp_census._inputs.layout import MOST_RANKS
from hp_census._inputs.unpriced import Adds
from hp_census._inputs.verl_options import VerlOptions

_ALSO_PATCHED = ("qwen2_5_vl", "qwen3_next")  # On an NPU it patches these, beside the types that ms-swift does.
# What Megatron-SWIFT calls these.
_RENAMED = {
    "num_layers_in_first_pipeline_stage": "decoder_first_pipeline_num_layers",
    "num_layers_in_last_pipeline_stage": "decoder_last_pipeline_num_layers",
}
_HARMLESS_IN_MEGATRON = (
    *("*mbridge", "use_dist_checkpointing", "dist_c*", "distrib_optim_*", "*_offload", "use_remove_padding", "pad_*"),
    *("use_fused_*", "use_flash_attn", "use_naive_l2norm", "swiglu", "normalization", "persist_layer_norm", "muon_*"),
    *("overlap_cpu_optimizer_*", "deallocate_pipeline_outputs", "moe_router_*bias*", "entropy_*", "forward_only"),
    "use_checkpoint_opt_param_scheduler",
)


def read_fsdp(file: JobFile, engine: str, optimizer: str, model: str, strategy: str) -> None:
    owner = optimizer.removesuffix("optim")  # The actor, which may give some of the engine's keys itself.

    def spellings(key: str) -> tuple[str, str]:
        return f"{owner}{key}", f"{engine}.{key}"

    def is_on(key: str) -> bool:
        return file.is_on(f"{owner}{key}") | file.is_on(f"{engine}.{key}")

    if strategy == "fsdp":
        file.unpriced.append("FSDP 1, for which FSDP2's buffers are priced")
    elif strategy != "fsdp2":
        file.unpriced.append(f"the engine {strategy}, for which FSDP2 is priced")
        file.ignore(f"{owner}{strategy}", f"{owner}engine")
    file.ignore(*(f"{engine}.{key}" for key in ("use_orig_params", "strategy", "forward_only", "turbo_config")))
    file.ignore(f"{engine}.pad_to_length_bucket", f"{engine}.mixed_precision.buffer_dtype", f"{engine}.dtype")
    file.assume(f"{engine}.pad_to_length")
    file.assume(f"{engine}.wrap_policy.min_num_params", ["0"])
    _read_sharding(file, engine, spellings("ulysses_sequence_parallel_size"))
    _read_precision(file, engine, optimizer)
    _read_model(file, model, owner)
    keeps_on_host = file.is_on(f"{engine}.offload_policy") and strategy == "fsdp2"
    offload = {"parameters": keeps_on_host, "activations": file.is_on(f"{model}.enable_activation_offload")}
    file.settings["offload"] = tuple(name for name, is_used in offload.items() if is_used)
    # These two switches move the state only while the actor is not being updated.
    idle = {"model": f"{engine}.param_offload", "optimizer": f"{engine}.optimizer_offload"}
    file.settings["rollout_offloads"] = tuple(part for part, key in idle.items() if file.is_on(key))
    chunk = file.parse("seq_len", *spellings("entropy_from_logits_chunk_size")) or 2048
    file.settings["verl"] = VerlOptions(
        has_fused_kernels=file.is_on(f"{model}.use_fused_kernels") | file.is_on(f"{owner}use_fused_kernels"),
        entropy_chunk=chunk if is_on("entropy_from_logits_with_chunking") else None,
        recomputes_entropy=is_on("entropy_checkpointing"),
        is_compiled=file.switch(f"{engine}.use_torch_compile") is not False,
    )
    file.ignore(f"{owner}use_torch_compile")  # The actor does not pass this one on to its engine.
    backend = f"{model}.fused_kernel_options.impl_backend"
    if not file.settings["verl"].has_fused_kernels or file.overridden.get("plan", STOCK) not in (STOCK, VENDOR):
        file.ignore(backend)  # `hp-fuse` stands in for either.
    file.assume(backend, ["torch"])
    file.settings["head"] = "verl"


def _read_sharding(file: JobFile, engine: str, ulysses_keys: tuple[str, str]) -> None:
    """The embedding and the head are units of their own."""
    file.settings["cp"] = max(file.parse("cp", key) or 1 for key in ulysses_keys)
    ranks = file.overridden.get("world_size") or file.settings.get("world_size") or file.overridden.get("fsdp")
    key = f"{engine}.fsdp_size"
    size = -1 if (value := file.take(key)) is None or str(value) == "-1" else value
    most = ranks or file.overridden.get("cp", file.settings["cp"])
    file.settings["fsdp"] = (
        most if size == -1 else min(parsing.count(f"{file.path}: {key}", size, most=MOST_RANKS), most)
    )
    defers = file.is_on(f"{engine}.use_no_sync_for_gradient_accumulation")
    file.settings |= {"grad_sync": "last" if defers else "every", "fsdp_units": ("embedding", "head")}
    file.read("reshard_after_forward", f"{engine}.reshard_after_forward")
    if file.is_on(f"{engine}.forward_prefetch"):
        file.settings["prefetch"] = 2


def _read_precision(file: JobFile, engine: str, optimizer: str) -> None:
    """The weights, frozen or not, are kept and updated in `model_dtype`."""
    stored = file.parse("dtype", f"{engine}.model_dtype") or "float32"
    dtype = file.parse("dtype", f"{engine}.mixed_precision.param_dtype") or "bfloat16"
    file.settings |= {"dtype": dtype, "precision": "mixed" if stored == "float32" else "pure", "fp32_frozen": True}
    file.settings["reduce_dtype"] = file.parse("dtype", f"{engine}.mixed_precision.reduce_dtype") or "float32"
    file.assume(f"{optimizer}.optimizer", ["adamw"])
    file.assume(f"{optimizer}.optimizer_impl", ["torch.optim"])
    if file.is_on(f"{optimizer}.override_optimizer_config.fused"):
        file.settings["optimizer_kernel"] = "fused"
    elif file.switch(f"{optimizer}.override_optimizer_config.foreach") is False:
        file.settings["optimizer_kernel"] = "loop"


def _read_model(file: JobFile, model: str, owner: str) -> None:
    is_patched = swift.is_patched(file) or file.checkpoint.model_type in _ALSO_PATCHED
    file.settings["plan"] = VENDOR if is_patched else STOCK
    file.assume(f"{model}.use_liger")
    key = f"{model}.enable_gradient_checkpointing"
    file.settings["recompute"] = "none" if file.switch(key) is False else "full"
    file.search_keys["recompute"] = key
    packs = file.switch(f"{model}.use_remove_padding") is not False
    file.ignore(f"{owner}use_remove_padding", "engine.use_remove_padding")
    if not packs and not str(file.config_changes["attn_implementation"]).startswith("flash"):
        file.settings["padded_from"] = 2
    if not packs:
        file.unpriced.append(Adds(f"{model}.use_remove_padding: false, under which the logits are copied again"))
    if str(file.peek(f"{model}.lora_rank") or 0) == "0" and "lora" not in file.overridden:
        file.ignore(f"{model}.lora_rank", f"{model}.target_modules", f"{model}.exclude_modules")
    else:
        file.read("lora", f"{model}.lora_rank")
        file.read("lora_targets", f"{model}.target_modules")
        adapters.read_stored(file, f"{model}.lora_adapter_path")
    file.ignore(f"{model}.lora")  # That section is Megatron's.


def read_megatron(file: JobFile, engine: str, optimizer: str, model: str) -> None:
    """Its keys are mostly those of Megatron-SWIFT, in several sections."""
    keys: dict[str, Any] = {"sequence_parallel": True, "recompute_granularity": "none"}
    for section in (engine, optimizer):
        for key, value in file.leaves(section):
            name = key[len(section) + 1 :]
            name = name.partition(".")[2] if name.startswith("override_") else name
            keys[_RENAMED.get(name, name)] = value
        file.ignore(section)
    if file.is_on(f"{model}.mtp.enable") & file.is_on(f"{model}.mtp.enable_train"):
        keys.setdefault("mtp_num_layers", 1)
    lora = f"{model}.lora"
    if str(file.peek(f"{lora}.rank") or 0) != "0":
        keys |= {f"lora_{key}": file.peek(f"{lora}.{key}") for key in ("rank", "dropout", "target_modules")}
        file.assume(f"{lora}.type", ["lora"])
        file.ignore(*(f"{lora}.{key}" for key in ("rank", "dropout", "target_*", "alpha", "merge", "*_init_method")))
    else:
        file.ignore(lora)
    file.ignore(*(f"{model}.{key}" for key in ("mtp", "use_remove_padding", "enable_gradient_checkpointing")))
    file.ignore(f"{model}.target_modules", f"{model}.fused_kernel_options", "*.use_remove_padding")
    for key in ("use_fused_kernels", "use_liger", "enable_activation_offload", "lora_rank"):
        file.assume(f"{model}.{key}")
    file.assume(f"{optimizer.removesuffix('optim')}use_fused_kernels")
    with part_of(file, file.path, keys) as part:
        part.checkpoint = file.checkpoint
        megatron.start(part)
        part.ignore(*_HARMLESS_IN_MEGATRON)
        for key in (
            "account_for_loss_in_pipeline_split",
            "dynamic_context_parallel",
            "use_layer_wise_distributed_optimizer",
        ):
            part.assume(key)
        part.settings["dtype"] = part.parse("dtype", "dtype") or Job.dtype
        if "lora_rank" in keys:
            megatron.read_lora(part, "lora_target_modules", dropout=0.0)
        megatron.read_layout(part, default_recompute="none")
        file.config_changes |= part.config_changes
