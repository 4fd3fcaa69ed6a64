"""Reads the training side of a verl job, with the defaults of release 0.9.1: SFT, or the actor of PPO and its kin."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from hp_census._errors import CensusError
from hp_census._inputs import adapters, hydra, parsing, trainer_yaml, verl_engines
from hp_census._inputs.job import MOST_BATCH_TOKENS, Trainer
from hp_census._inputs.job_file import NO_FILES, JobFile
from hp_census._inputs.layout import MOST_RANKS
from hp_census._inputs.scripts.script import known
from hp_census._inputs.unpriced import UNKNOWN_RANKS, Adds
from hp_census._inputs.verl_options import VerlOptions

_ACTOR, _REFERENCE, _ROLLOUT = (f"actor_rollout_ref.{role}" for role in ("actor", "ref", "rollout"))
_HARMLESS = (
    *("hydra", "*_target_", "*profiler", "*checkpoint", "ray_kwargs", "transfer_queue", "skip", "algorithm"),
    *("custom_reward_function", "sandbox_fusion", "*.nccl_timeout", "*.seed", "*full_determinism", "*.use_shm"),
    *("*.trust_remote_code", "*.custom_chat_template", "*.tokenizer*", "*.lora_alpha", "*.router_replay"),
    *(f"trainer.{key}" for key in ("*_name", "logger", "log_*", "*_freq", "total_*", "*_dir", "resume_*", "val_*")),
    *(f"trainer.{key}" for key in ("*_ckpt_*", "balance_batch", "critic_warmup", "device", "*_time*", "profile_*")),
    *("trainer.use_v1", "trainer.use_legacy_worker_impl", "trainer.v1.*_async", "trainer.v1.sampler"),
    *(f"data.{key}" for key in ("*_files", "*_key", "*_samples", "*shuffle", "*_workers", "filter_*", "truncation")),
    *(f"data.{key}" for key in ("return_*", "custom_cls", "*_template_kwargs", "*_path", "*_batch_size", "*_default")),
    *("data.image_patch_size", "data.ignore_input_ids_mismatch", "data.balance_dp_token"),
    *(f"*optim.{key}" for key in ("*lr*", "betas", "clip_grad", "weight_decay*", "*warmup*", "*_step*", "num_cycles")),
    *(f"{_ACTOR}.{key}" for key in ("clip_ratio*", "tau_*", "policy_loss", "loss_*", "kl_loss_*", "ppo_epochs")),
    *(f"{_ACTOR}.{key}" for key in ("shuffle", "data_loader_seed", "rollout_n", "grad_clip")),
)
_HARMLESS_IN_REFERENCE = (
    *("log_prob_*", "rollout_n", "*strategy", "*use_torch_compile", "*entropy_*", "veomni", "torchtitan"),
    *(f"fsdp_config.{key}" for key in ("*offload*", "*dtype", "mixed_precision", "fsdp_size", "use_orig_params")),
    *(f"fsdp_config.{key}" for key in ("reshard_after_forward", "forward_prefetch", "turbo_config", "*_bucket")),
)
_OWN_CONFIGS = re.compile(r"ppo_(megatron_)?trainer|sft_trainer\w*|hf_model|profiler|legacy_\w+|rollout\w*|reward")
_ENGINES = re.compile(r"megatron|veomni|torchtitan|automodel|mindspeed|mlite|fsdp_turbo")

_OWN_SECTIONS = re.compile(rf"({_ENGINES.pattern}|(fs)?dp)(_(actor|ref|critic|reward_model))?|\$.*|\w+_queue")


class _Batching(NamedTuple):
    """The keys that size a micro-batch: whether it is a budget of tokens, that budget, and else its samples."""

    is_dynamic: str
    tokens: str
    samples: str


def is_verl(keys: Mapping[str, Any]) -> bool:
    has_files = isinstance(keys.get("data"), Mapping) and "train_files" in keys["data"]
    return "actor_rollout_ref" in keys or (has_files and "trainer" in keys)


def read_verl(file: JobFile) -> None:
    if file.launch != NO_FILES or file.overridden.get("zero"):
        raise CensusError(f"{file.path} is a job of verl, which runs with neither DeepSpeed nor accelerate")
    task = file.script.task if file.script else "main_ppo" if file.peek("actor_rollout_ref") else "sft_trainer"
    if not re.search("sft|ppo|async", task):
        raise CensusError(f"{file.path} trains nothing that the census reads: it runs verl's {task}")
    file.document, is_sft = hydra.resolved(file.document), "sft" in task
    file.ignore(*_HARMLESS)
    model, owner = ("model", "") if is_sft else ("actor_rollout_ref.model", f"{_ACTOR}.")
    _read_ranks(file, is_sft)
    _read_model(file, model)
    engine = _engine(file, owner)
    if engine == "megatron":
        verl_engines.read_megatron(file, "engine" if is_sft else f"{owner}megatron", f"{owner}optim", model)
    else:
        verl_engines.read_fsdp(file, "engine" if is_sft else f"{owner}fsdp_config", f"{owner}optim", model, engine)
    if is_sft:
        _read_sft(file)
    else:
        _read_actor(file, is_megatron=engine == "megatron")
        _read_other_models(file)
    file.settings["trainer"] = Trainer(
        file.search_keys,
        lambda name, value: value != "none" if name == "recompute" else value,
        "verl",
        shards_over_all=engine != "megatron" and file.settings["fsdp"] == _setting(file, "world_size"),
    )


def _setting(file: JobFile, name: str, default: int = 1) -> Any:
    return file.overridden.get(name) or file.settings.get(name) or default


def _count(file: JobFile, key: str, default: int, most: int = MOST_BATCH_TOKENS) -> int:
    value = file.take(key)
    return default if value is None else parsing.count(f"{file.path}: {key}", value, most=most)


def _read_ranks(file: JobFile, is_sft: bool) -> None:
    """The SFT trainer takes its ranks from torchrun, and the others ask Ray for them."""
    if "world_size" in file.overridden or (is_sft and file.peek("trainer.n_gpus_per_node") is None):
        file.ignore("trainer.nnodes", "trainer.n_gpus_per_node")
        if "world_size" not in file.overridden:
            file.unpriced.append(f"{UNKNOWN_RANKS}, which the file does not give (--world-size); one is priced")
    else:
        nodes, each = _count(file, "trainer.nnodes", 1, MOST_RANKS), _count(file, "trainer.n_gpus_per_node", 8, 1024)
        file.settings["world_size"] = nodes * each


def _engine(file: JobFile, owner: str) -> str:
    """A config that the job builds on may choose it, as may `model_engine` and the strategy."""
    names = hydra.chosen_configs(file.take("defaults")) + hydra.chosen_configs(file.take("config_name"))
    for name in names:
        if not (_OWN_CONFIGS.fullmatch(name) or _OWN_SECTIONS.fullmatch(name)):
            file.unpriced.append(f"the config {name}, on which the job builds; verl's defaults are priced")
    file.ignore("config_path")
    for key, value in list(file.document.items()):  # As a word, such a key chooses a config.
        if isinstance(value, str) and (key in ("engine", "optim") or "@" in str(key)):
            names.append(value)
            file.document = {**file.document, key: None}
    strategy = str(file.take(f"{owner}strategy" if owner else "engine.strategy") or "fsdp").lower()
    if file.peek(f"{owner}megatron" if owner else "engine.tensor_model_parallel_size") is not None:
        names.append("megatron")
    found = _ENGINES.search(" ".join([str(file.take("model_engine")), strategy, *names]))
    return found[0] if found else strategy


def _read_model(file: JobFile, model: str) -> None:
    file.read_model(f"{model}.hf_config_path", f"{model}.path", f"{model}.partial_pretrain")
    if file.model is None:
        raise CensusError(
            f"{file.path}: {model}.path must name a model, not {parsing.shown(file.peek(f'{model}.path'))}"
        )
    adapters.check_model(file)
    changes = {key.partition("override_config.")[2]: value for key, value in file.leaves(f"{model}.override_config")}
    for key, value in changes.items():
        known(value, f"{file.path}: {model}.override_config.{key}")
    file.ignore(f"{model}.override_config")
    file.config_changes = {"attn_implementation": "flash_attention_2", **changes}
    if file.checkpoint.has_vision:
        file.settings["vision"] = True
        if "images" not in file.overridden:
            file.unpriced.append(Adds("the images in a sample, which the file does not count (--images N)"))
    file.ignore(f"{_ACTOR}.freeze_vision_tower")  # Its configs still have the key, but no engine reads it.
    file.notes.append("a micro-batch is priced at its full length, and validation is not priced")


def _read_sft(file: JobFile) -> None:
    file.assume("data.pad_mode", ["no_padding"])
    batching = _Batching("data.use_dynamic_bsz", "data.max_token_len_per_gpu", "data.micro_batch_size_per_gpu")
    length, samples = _count(file, "data.max_length", 1024), _count(file, "data.train_batch_size", 256)
    if file.switch(batching.is_dynamic) is False:
        _set_samples(file, batching, length, samples, _count(file, batching.samples, 4))
    else:
        _set_budget(file, batching, length, samples, _count(file, batching.tokens, 8192))


def _read_actor(file: JobFile, *, is_megatron: bool) -> None:
    file.ignore(_ROLLOUT)  # Nearly all of an engine's keys leave it within its share.
    trainer_yaml.check_engine_share(file, f"{_ROLLOUT}.engine_kwargs")
    prompt, response = (
        _count(file, f"{_ROLLOUT}.{key}", _count(file, f"data.max_{key}", 512))
        for key in ("prompt_length", "response_length")
    )
    length = prompt + response
    samples = _count(file, f"{_ACTOR}.ppo_mini_batch_size", 256) * _count(file, f"{_ROLLOUT}.n", 1)
    batching = _Batching(*(f"{_ACTOR}.{key}" for key in _keys("", "ppo_")))
    is_dynamic, budget = file.is_on(batching.is_dynamic), _count(file, batching.tokens, 16384)
    if is_dynamic:
        _set_budget(file, batching, length, samples, budget)
    elif file.peek(batching.samples) is None and "batch_size" not in file.overridden:
        raise CensusError(f"{file.path}: verl needs {batching.samples}, or {batching.is_dynamic}")
    else:
        _set_samples(file, batching, length, samples, _count(file, batching.samples, 1))
    has_reference = file.is_on(f"{_ACTOR}.use_kl_loss") | file.is_on("algorithm.use_kl_in_reward")
    # Under LoRA the actor is its own reference, with its adapters off and the old policy's micro-batches.
    has_lora = bool(_setting(file, "lora", 0))
    if has_reference and not is_megatron and not has_lora:
        _check_reference(file)
    else:
        file.ignore(_REFERENCE)
    coefficient = parsing.literal(str(file.take(f"{_ACTOR}.entropy_coeff") or 0))
    trains_entropy = file.is_on(f"{_ACTOR}.calculate_entropy") or coefficient != 0
    for key in ("calculate_sum_pi_squared", "use_prefix_grouper", "pad_to_length"):
        file.assume(f"{_ACTOR}.{key}")
    file.assume("actor_rollout_ref.hybrid_engine", ["true"])
    file.assume("trainer.v1.trainer_mode", ["sync"])
    if file.is_on("trainer.val_only"):
        file.unpriced.append("trainer.val_only, under which the actor is not updated")
    if is_megatron:
        file.ignore(f"{_ACTOR}.entropy_*", f"{_ACTOR}.use_torch_compile")
        others = "the rollout engine, and the scoring of its completions"
        file.unpriced.append(Adds(f"{others}: under Megatron, only the actor's update is priced, as a step of SFT"))
        return

    def scored_tokens(role: str) -> int:
        own = _Batching(*(f"{role}.{key}" for key in _keys("log_prob_", "log_prob_")))
        if is_dynamic if (switch := file.switch(own.is_dynamic)) is None else switch:
            return _count(file, own.tokens, budget)
        each: int = _count(file, own.samples, _setting(file, "batch_size")) * _setting(file, "seq_len")
        return -(-each // int(_setting(file, "cp")))

    skips_old_policy = file.is_on("algorithm.rollout_correction.bypass_mode")
    options: VerlOptions = file.settings["verl"]
    file.settings["verl"] = options._replace(
        has_temperature=parsing.literal(str(file.peek(f"{_ROLLOUT}.temperature") or 1)) != 1,
        trains_entropy=trains_entropy,
        old_policy_tokens=0 if skips_old_policy else scored_tokens(_ROLLOUT),
        reference_tokens=scored_tokens(_ROLLOUT if has_lora else _REFERENCE) if has_reference else 0,
    )
    share = file.parse("rollout_share", f"{_ROLLOUT}.gpu_memory_utilization") or 0.5
    file.settings |= {"objective": "grpo", "reference": has_reference, "completion_len": response}
    file.settings |= {"rollout": "colocate", "rollout_share": share}
    switches = (file.switch(f"{_ROLLOUT}.{key}") for key in ("free_cache_engine", "enable_sleep_mode"))
    file.settings["rollout_sleeps"] = False not in switches
    file.notes.append("a step is one update of the actor, whose time leaves out the passes that score completions")


def _check_reference(file: JobFile) -> None:
    """It is priced as the actor's model, split in the same way, with its weights on the host."""
    file.ignore(*(f"{_REFERENCE}.{key}" for key in _HARMLESS_IN_REFERENCE))
    file.assume(f"{_REFERENCE}.fsdp_config.forward_only", ["true"])
    file.assume(f"{_REFERENCE}.fsdp_config.wrap_policy.min_num_params", ["0"])
    for section in (_REFERENCE, f"{_REFERENCE}.fsdp_config"):
        file.assume(f"{section}.pad_to_length")
        file.assume(f"{section}.ulysses_sequence_parallel_size", ["1", str(_setting(file, "cp"))])


def _keys(switch_prefix: str, prefix: str) -> tuple[str, str, str]:
    return f"{switch_prefix}use_dynamic_bsz", f"{prefix}max_token_len_per_gpu", f"{prefix}micro_batch_size_per_gpu"


def _set_samples(file: JobFile, batching: _Batching, length: int, samples: int, rows: int) -> None:
    file.ignore(batching.tokens)
    file.settings |= {"seq_len": _divisible(file, length), "batch_size": rows, "global_batch": samples}
    file.search_keys["batch_size"] = batching.samples


def _set_budget(file: JobFile, batching: _Batching, length: int, samples: int, budget: int) -> None:
    """Samples are packed up to the budget, which is priced as the fewest equal rows that are no longer than one."""
    file.ignore(batching.samples)
    length = file.overridden.get("seq_len", length)
    replicas = max(
        _setting(file, "world_size") // _setting(file, "cp") // _setting(file, "tp") // _setting(file, "pp"), 1
    )
    whole = -(-samples // replicas) * length
    tokens = min(budget * _setting(file, "cp"), whole)
    rows = -(-tokens // length)
    file.settings |= {"seq_len": _divisible(file, -(-tokens // rows)), "batch_size": rows}
    group = _setting(file, "pp") if _setting(file, "pp_chunks") > 1 else 1  # Interleaved stages take whole rounds.
    file.settings["accumulation"] = -(-whole // (tokens * group)) * group
    if not {"seq_len", "batch_size"} & set(file.overridden):
        file.notes.append(f"a micro-batch of up to {tokens:,} tokens is priced as {rows:,} of equal length")


def _divisible(file: JobFile, length: int) -> int:
    """verl pads a micro-batch so that the ranks which split its tokens get equal parts."""
    ranks: int = _setting(file, "cp") * _setting(file, "tp")
    return -(-length // ranks) * ranks


def _read_other_models(file: JobFile) -> None:
    has_critic = file.switch("critic.enable")
    if has_critic is None:
        has_critic = str(file.peek("algorithm.adv_estimator") or "gae").lower() == "gae"
    others = {
        "the critic, which trains on the same devices": has_critic,
        "the reward model": file.is_on("reward.reward_model.enable") | file.is_on("reward_model.enable"),
        "the teacher and the loss of distillation": file.is_on("distillation.enabled"),
    }
    file.unpriced += [Adds(name) for name, is_used in others.items() if is_used]
    file.ignore("critic", "reward", "reward_model", "distillation")
