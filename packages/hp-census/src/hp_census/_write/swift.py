"""Writes a job for ms-swift."""

import os
import re
from typing import Any, ClassVar

from hp_census._errors import CensusError
from hp_census._inputs.config_keys import is_hybrid
from hp_census._inputs.environment import count_devices, is_device_list
from hp_census._inputs.job import OBJECTIVES, VENDOR, Job
from hp_census._write.edits import FILL_IN, REMOVED, Edits
from hp_census._write.launch import Nodes, Verbatim, as_argument, holds_on_every_node
from hp_census._write.script_text import devices_for
from hp_census._write.sharding import Sharding
from hp_census._write.trainer_jobs import TrainerWriter, generates, half_keys, under_accelerate
from hp_census._write.writer import Changes, Model, Settings

_DEVICE_LISTS = {"npu": "ASCEND_RT_VISIBLE_DEVICES", "cuda": "CUDA_VISIBLE_DEVICES"}
# ms-swift has the same names for these as Transformers.
_FAMILIES = {"llama", "mistral", "mixtral", "gemma2", "gemma3_text", "deepseek_v3", "glm4_moe", "qwen2", "qwen2_moe"}
_FAMILIES |= {"qwen3", "qwen3_moe", "qwen3_next", "qwen3_5", "qwen3_5_moe"}
_PRESETS: dict[tuple[int, tuple[str, ...]], str] = {
    (2, ("optimizer",)): "zero2_offload",
    (3, ("parameters",)): "zero3_offload",
}
_PRESETS |= {(stage, ()): f"zero{stage}" for stage in (1, 2, 3)}


class Swift(TrainerWriter):
    name, title, model_key = "ms-swift", "ms-swift", "model"
    endings, variables_key = (".yaml", ".yml", ".json"), "ENV"
    blanks: ClassVar = {
        "dataset": "a file, or the id of a data set",
        "reward_funcs": "the names of the reward functions",
        "template": "the chat template. This one is a guess, as ms-swift knows a local model only by its folder's name",
    }
    guesses = ("template",)
    deepspeed_presets = _PRESETS
    plain_keys: ClassVar = {
        "batch_size": "per_device_train_batch_size",
        "cp": "sequence_parallel_size",
        "lora_dropout": "lora_dropout",
        "image_pixels": "max_pixels",
        "teacher": "teacher_model",
        "rollout_share": "vllm_gpu_memory_utilization",
        "double_quant": "bnb_4bit_use_double_quant",
    }

    def new_job(self, model: Model, settings: Settings, job: Job) -> dict[str, Any]:
        keys = {
            "model": model.name,
            **_identity(model),
            "dataset": FILL_IN,
            "tuner_type": "full",
            "torch_dtype": "bfloat16",
        }
        if job.objective != "sft":
            keys["rlhf_type"] = "gkd" if job.objective == "distillation" else job.objective
        if job.objective == "distillation":
            keys |= {"teacher_model": job.teacher or "", "lmbda": 1}
        elif generates(settings, job):
            keys["reward_funcs"] = FILL_IN
        if generates(settings, job):  # Otherwise a longer prompt would be trained on whole.
            keys |= {"truncation_strategy": "delete", "max_completion_length": job.completion_tokens}
        keys |= {"max_length": job.seq_len - keys.get("max_completion_length", 0), "gradient_checkpointing": True}
        return keys | self.common_keys(job, settings, usual_batch=8 if job.objective == "grpo" else 1)

    def keys_for(self, name: str, value: Any, changes: Changes, settings: Settings, job: Job) -> Edits:
        match name:
            case "seq_len" | "completion_len" if generates(settings, job):
                completion = settings.get("completion_len", job.completion_tokens)
                prompt = (
                    settings["seq_len"] - completion if "seq_len" in settings else job.seq_len - job.completion_tokens
                )
                return {"max_length": prompt, "max_completion_length": completion}
            case "seq_len":
                return {"max_length": value} | ({"packing_length": value} if changes.peek("packing_length") else {})
            case "recompute":
                return {"gradient_checkpointing": value != "none"}
            case "lora":
                return {"train_type" if changes.peek("train_type") else "tuner_type": "lora", "lora_rank": value}
            case "lora_targets":
                return {"target_modules": list(value) or ["all-linear"]}
            case "objective":
                return {"rlhf_type": {"sft": REMOVED, "distillation": "gkd"}.get(value, value)}
            case "reference" if not value:
                return {"beta": 0} if generates(settings, job) else {"rlhf_type": "simpo"}
            case "rollout":
                return {"use_vllm": value != "model", "vllm_mode": REMOVED if value == "model" else value}
            case "rollout_sleeps":
                return {"sleep_level": int(value)}
            case "plan" if (value == VENDOR) != (job.plan == VENDOR):
                return {"enable_npu_model_patch": value == VENDOR}  # Its patches would keep ours out.
            case "freeze":
                keys = {"tower": "freeze_vit", "projector": "freeze_aligner", "language": "freeze_llm"}
                return {key: part in value for part, key in keys.items()}
            case "quantize" if value != "none":
                bits = {"quant_bits": 8} if value == "int8" else {"quant_bits": 4, "bnb_4bit_quant_type": value}
                return {"quant_method": "bnb"} | bits
        return {}

    def precision_keys(self, dtype: str, precision: str, has_half_base: bool) -> Edits:
        if dtype == "float32":
            return {"torch_dtype": dtype, "bf16": False, "fp16": False}
        return {"torch_dtype": "float32" if precision == "mixed" and not has_half_base else dtype} | half_keys(dtype)

    def attention_keys(self, implementation: str) -> Edits:
        return {"attn_impl": implementation}

    def shard(self, changes: Changes, sharding: Sharding, ranks: int, dtype: str) -> None:
        if sharding.is_fsdp:  # Its preset always recomputes, and cannot keep the weights gathered.
            config = {"fsdp_version": 2, "auto_wrap_policy": "TRANSFORMER_BASED_WRAP"}
            config |= {"reshard_after_forward": sharding.reshards, "state_dict_type": "FULL_STATE_DICT"}
            document = {"fsdp": "full_shard auto_wrap", "fsdp_config": config}
            changes.set({"fsdp": changes.json_beside("fsdp2.json", document)})
            if changes.peek("gradient_checkpointing_kwargs") is None:
                changes.set({"gradient_checkpointing_kwargs": {"use_reentrant": False}})

    def set_ranks(self, changes: Changes, nodes: Nodes) -> bool:
        if changes.accelerate is not None:
            return False
        variables = ({"NNODES": 1} if changes.peek("ENV.NNODES") else {}) | nodes.as_variables()
        for name, listed in () if changes.is_script else (changes.peek("ENV") or {}).items():
            if is_device_list(name) and count_devices(listed) != nodes.ranks_each:
                variables[name] = devices_for(nodes.ranks_each, str(listed))
        own = {name: value for name, value in variables.items() if changes.is_script or not isinstance(value, Verbatim)}
        changes.set({f"ENV.{name}": value for name, value in own.items()})
        return True

    def adjust(self, changes: Changes, settings: Settings, job: Job) -> None:
        super().adjust(changes, settings, job)
        if "sequence_parallel_size" in changes.keys and job.cp > 1:
            _check_sequence_parallelism(changes, job)
        # ms-swift divides the visible devices among its processes. It stops at a remainder, and spreads the model
        # over a share of several.
        nodes, name = changes.nodes, _DEVICE_LISTS.get(job.device.type)
        is_pinned = any(map(is_device_list, changes.peek("ENV") or {}))
        if name and nodes is not None and not is_pinned and nodes.ranks_each < nodes.size:
            changes.set({f"ENV.{name}": devices_for(nodes.ranks_each)})

    def command(self, changes: Changes, job: Job, nodes: Nodes) -> tuple[dict[str, object], list[object]]:
        action = "sft" if job.objective == "sft" and changes.peek("rlhf_type") is None else "rlhf"
        if changes.accelerate is not None:
            return under_accelerate(changes, nodes, "swift.cli.main", action)
        return _to_meet(changes, nodes), ["swift", action, as_argument(changes.target)]

    def program(self, changes: Changes, settings: Settings) -> list[object] | None:
        return ["swift", "sft" if settings.get("objective", "sft") == "sft" else "rlhf"]

    def notes(self, changes: Changes, job: Job) -> list[str]:
        may_pretrain = job.objective == "sft" and not (changes.is_new or changes.is_script or changes.peek("rlhf_type"))
        guess = "the file does not name its command. To pre-train, launch it with `swift pt` in place of `swift sft`"
        return [*([guess] if may_pretrain else []), *super().notes(changes, job)]

    def unkeyed(self, settings: Settings) -> tuple[str, ...]:
        return () if OBJECTIVES[settings["objective"]].generates else ("completion_len",)


def _to_meet(changes: Changes, nodes: Nodes) -> dict[str, object]:
    """The variables by which the nodes find each other. They override the file's."""
    return {
        name: value
        for name, value in nodes.as_variables().items()
        if isinstance(value, Verbatim) and not holds_on_every_node(name, changes.peek(f"ENV.{name}"))
    }


def _identity(model: Model) -> Edits:
    """ms-swift finds the type and the template from a published name, which nearly always has a size such as 8B."""
    if not os.path.isabs(model.name) or re.search(r"\d[bm]\b", os.path.basename(model.name), re.IGNORECASE):
        return {}
    keys = {"model_type": model.family} if model.family in _FAMILIES else {}
    return keys | {"template": "qwen3" if model.family in ("qwen3", "qwen3_moe") else "default"}


def _check_sequence_parallelism(changes: Changes, job: Job) -> None:
    """Ulysses works with any attention. Beyond the key heads it takes ring attention, which needs more."""
    config = changes.config.get("text_config") or changes.config
    key_heads = config.get("num_key_value_heads") or config.get("num_attention_heads") or 1
    is_flash = str(changes.peek("attn_impl")).lower().startswith("flash")
    has_ring = is_flash and any(str(changes.peek(key)).lower() == "true" for key in ("padding_free", "packing"))
    if key_heads % job.cp and not has_ring:
        raise CensusError(
            f"ms-swift needs flash attention and padding_free for --cp {job.cp} with {key_heads} key heads"
        )
    if is_hybrid(config) and not str(config.get("model_type")).startswith("qwen3_5"):
        raise CensusError("ms-swift's sequence parallelism does not split this model's layers")
