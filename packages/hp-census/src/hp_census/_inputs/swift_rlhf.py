"""The keys of ms-swift's `swift rlhf`, with the defaults of release 4.6."""

from hp_census._inputs import parsing, trainer_yaml
from hp_census._inputs.job import OBJECTIVES, WeightSync
from hp_census._inputs.job_file import JobFile
from hp_census._inputs.objective import objective_in
from hp_census._inputs.unpriced import UNKNOWN_LENGTH, Adds

_WITHOUT_REFERENCE = ("simpo", "cpo", "orpo")
_TYPES = {"kto": "kto", "grpo": "grpo", "gkd": "distillation"} | dict.fromkeys(("dpo", *_WITHOUT_REFERENCE), "dpo")
_HARMLESS = (
    "beta",
    "rpo_alpha",
    "ld_alpha",
    "simpo_gamma",
    "cpo_alpha",
    "label_smoothing",
    "*desirable_weight",
    "ref_model_type",
)
_PAIR_LOSSES = (
    "sigmoid",
    "hinge",
    "ipo",
    "robust",
    "exo_pair",
    "nca_pair",
    "sppo_hard",
    "apo_zero",
    "apo_down",
    "simpo",
)
_HARMLESS_IN_ROLLOUTS = (
    *("tau_*", "fipo_*", "real_tau", "rollout_importance_sampling_*", "off_policy_sequence_mask_delta"),
    "move_model_batches",  # `_read_rollout` reads it where it matters.
    *("temperature", "top_k", "top_p", "min_p", "repetition_*", "stop_words", "num_generations*", "num_iterations"),
    *("reward_funcs", "reward_weights", "external_plugins", "cosine_*", "soft_*_length", "overlong_filter"),
    *("epsilon*", "delta", "scale_rewards", "importance_sampling_level", "advantage_estimator", "kl_in_reward"),
    *("sync_ref_model", "ref_model_sync_steps", "ref_model_mixup_alpha", "wandb_*", "dynamic_sample", "max_resample_*"),
    *("teacher_model_type", "async_generate", "vllm_*"),  # An engine keeps within its share.
)


def read_objective(file: JobFile) -> None:
    """This follows the reading of the lengths, the batch, LoRA and the ranks."""
    kind = str(file.peek("rlhf_type") or "").lower()
    # The command is not in the file. DPO is the default of `swift rlhf`, and only that command takes these keys.
    if not kind and any(file.peek(key) is not None for key in ("beta", "rpo_alpha", "ld_alpha", "ref_model")):
        kind = "dpo"
    if not kind and not {"dpo", "objective"} & set(file.overridden):
        file.notes.append("the job is taken to be for swift sft or swift pt; --dpo prices it for swift rlhf")
    has_teacher = bool(file.peek("teacher_model") or file.overridden.get("teacher"))
    if kind == "gkd" and not has_teacher:  # The teacher is then a server, or the student itself.
        kind = ""
    if kind in _TYPES:
        file.ignore("rlhf_type")
    file.ignore(*_HARMLESS)
    name = objective_in(file.overridden, _TYPES.get(kind, "sft"))
    file.settings |= {"objective": name, "head": "ms-swift", "reference": kind not in _WITHOUT_REFERENCE}
    if name == "dpo":  # Each is a function of the sequences' log-probabilities.
        file.assume("loss_type", _PAIR_LOSSES)
    if name in ("dpo", "kto", "distillation"):  # These trainers switch dropout off.
        file.settings["lora_dropout"] = 0.0
    if file.peek("ref_model") == file.peek("model"):
        file.ignore("ref_model")
    is_limited = _deletes_long_samples(file) or "seq_len" in file.overridden
    # These trainers cut a prompt only for the engine. To train, they encode the sample again with no limit.
    if OBJECTIVES[name].generates and not is_limited and not _engine_limit(file):
        file.unpriced.append(Adds("samples beyond max_length (truncation_strategy: delete, or --seq-len, limits them)"))
    if name == "distillation":
        file.settings["teacher"] = file.find_model("teacher_model")
        if file.peek("teacher_model") == file.peek("model"):
            file.unpriced.append("a teacher that is the model itself, for which a second copy is priced")
        if (beta := file.peek("beta")) is not None:
            file.settings["divergence_beta"] = parsing.number(f"{file.path}: beta", beta, least=0, most=1)
        file.assume("sft_alpha", ["0", "0.0"])
        if _is_zero(file.take("lmbda")):
            file.settings["rollout"] = "none"
            file.ignore(*_HARMLESS_IN_ROLLOUTS, "max_completion_length")
            return
        if str(file.peek("lmbda")) not in ("1", "1.0"):
            file.unpriced.append(
                Adds("the steps on the data's own answers, which max_completion_length does not limit")
            )
    elif OBJECTIVES[name].generates:
        _read_grpo(file)
    if OBJECTIVES[name].generates:
        _read_rollout(file)


def _is_zero(value: object) -> bool:
    return str(value) in ("0", "0.0")


def _deletes_long_samples(file: JobFile) -> bool:
    """Of the trainers that generate, GKD deletes a long sample by default, and GRPO cuts it."""
    is_gkd = file.settings["objective"] == "distillation"
    return str(file.peek("truncation_strategy") or ("delete" if is_gkd else "left")).lower() == "delete"


def _engine_limit(file: JobFile) -> int | None:
    """A colocated engine refuses longer samples than this. That is no limit if their prompts are cut for it."""
    if not file.is_on("use_vllm") or str(file.peek("vllm_mode")).lower() == "server":
        return None
    limit: int | None = file.parse("seq_len", "vllm_max_model_len")
    if limit is None or (longest := file.parse("seq_len", "max_length")) is None:
        return limit
    if _deletes_long_samples(file):
        longest += _completion_length(file)
    return limit if limit <= longest else None


def _completion_length(file: JobFile) -> int:
    given = file.parse("completion_len", "response_length", "max_new_tokens", "max_completion_length")
    length: int = file.overridden.get("completion_len", given or 512)
    return length


def _read_grpo(file: JobFile) -> None:
    file.settings["reference"] = not _is_zero(file.peek("beta"))
    if "accumulation" not in file.settings:
        file.settings |= {"accumulation": 1, "global_batch": None}
    file.assume("loss_type", ["grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo", "real", "fipo"])
    if file.is_on("log_entropy") | (str(file.take("top_entropy_quantile") or 1) not in ("1", "1.0")):
        file.unpriced.append(Adds("the entropy, for log_entropy or top_entropy_quantile"))
    trainer_yaml.read_reference_sync(file)
    if file.take("reward_model"):
        file.ignore("reward_model_*", "reward_adapters", "reward_template")
        file.unpriced.append(Adds("the reward model"))


def _read_rollout(file: JobFile) -> None:
    file.ignore(*_HARMLESS_IN_ROLLOUTS)
    file.settings["completion_len"] = completion = _completion_length(file)
    if "seq_len" not in file.overridden and (limit := _engine_limit(file)):
        file.settings |= {"seq_len": limit, "completion_len": min(completion, max(limit - 1, 1))}
        file.unpriced[:] = [item for item in file.unpriced if not item.startswith(UNKNOWN_LENGTH)]
    elif "seq_len" in file.settings:  # Here `max_length` limits the prompt alone.
        file.settings["seq_len"] += completion
    if "seq_len" in file.overridden:  # It then limits all the turns together.
        file.ignore("multi_turn_scheduler", "max_turns", "*gym_env", "completion_length_limit_scope")
    offloads = tuple(part for part in ("model", "optimizer") if file.is_on(f"offload_{part}"))
    sleeps = not _is_zero(file.take("sleep_level") or 0)
    trainer_yaml.read_rollout_batch(file)
    if not file.is_on("use_vllm"):
        return
    # Stacked experts are converted on their way, into copies that are not known.
    if {**file.settings, **file.overridden}.get("zero") == 3 and not file.checkpoint.has_experts:
        batches, ranks = (file.parse("pp", key) for key in ("move_model_batches", "vllm_tensor_parallel_size"))
        file.settings["weight_sync"] = WeightSync(batches, ranks or 1)
    if str(file.peek("vllm_mode")).lower() == "server":
        file.settings["rollout"] = "server"
    else:
        share = file.parse("rollout_share", "vllm_gpu_memory_utilization") or 0.9
        file.settings |= {"rollout": "colocate", "rollout_share": share, "rollout_sleeps": sleeps}
        file.settings["rollout_offloads"] = offloads
        trainer_yaml.check_engine_share(file, "vllm_engine_kwargs")
