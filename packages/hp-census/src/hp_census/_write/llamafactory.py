"""Writes a job for LLaMA-Factory."""

from typing import Any, ClassVar

from hp_census._errors import CensusError
from hp_census._inputs.job import VENDOR, Job
from hp_census._write.edits import FILL_IN, REMOVED, Edits
from hp_census._write.launch import Nodes, as_argument, as_options
from hp_census._write.script_text import launcher_of
from hp_census._write.sharding import Sharding
from hp_census._write.trainer_jobs import TrainerWriter, half_keys, under_accelerate
from hp_census._write.writer import Changes, Model, Settings
from hp_census._write.yaml_text import dumped

PROGRAM, MODULE = r"(llamafactory-cli|lmf)\s+train\b", "llamafactory.launcher"
_ATTENTION = {"eager": "disabled", "sdpa": "sdpa", "flash_attention_2": "fa2", "flash_attention_3": "fa3"}
_NOT_WITH_ZERO_3 = ("pure_bf16", "predict_with_generate", "pissa_init", "use_unsloth")


class LlamaFactory(TrainerWriter):
    name, title, model_key = "llamafactory", "LLaMA-Factory", "model_name_or_path"
    # Release 0.9.5 fails on a JSON job, so `endings` has none.
    blanks: ClassVar = {
        "dataset": "a name from dataset_info.json, which is in data/ unless dataset_dir says otherwise",
        "template": "the model's chat template, such as qwen3_vl. The tokenizer's own takes no images",
    }
    plain_keys: ClassVar = {
        "seq_len": "cutoff_len",
        "batch_size": "per_device_train_batch_size",
        "objective": "stage",
        "lora_dropout": "lora_dropout",
        "image_pixels": "image_max_pixels",
        "double_quant": "double_quantization",
    }

    def new_job(self, model: Model, settings: Settings, job: Job) -> dict[str, Any]:
        keys = {
            self.model_key: model.name,
            "dataset": FILL_IN,
            **({"template": FILL_IN} if job.images else {}),
            "stage": "sft",
            "do_train": True,
            "finetuning_type": "full",
        }
        keys |= {"bf16": True, "cutoff_len": 2048, "disable_gradient_checkpointing": False}
        return keys | {"gradient_accumulation_steps": 1} | self.common_keys(job, settings, usual_batch=8)

    def keys_for(self, name: str, value: Any, changes: Changes, settings: Settings, job: Job) -> Edits:
        match name:
            case "recompute":
                off = {"gradient_checkpointing": False} if changes.peek("gradient_checkpointing") else {}
                return {"disable_gradient_checkpointing": value == "none"} | (off if value == "none" else {})
            case "lora":
                return {"finetuning_type": "lora", "lora_rank": value}
            case "lora_targets":
                return {"lora_target": ",".join(value) or "all"}
            case "reference":
                return {"pref_loss": "sigmoid" if value else "simpo"}
            case "plan" if value == VENDOR or changes.peek("use_v1_kernels"):
                return {"use_v1_kernels": value == VENDOR}
            case "freeze":
                keys = {"tower": "vision_tower", "projector": "multi_modal_projector", "language": "language_model"}
                return {f"freeze_{key}": part in value for part, key in keys.items()}
            case "quantize":
                bits = {"none": REMOVED, "int8": 8}.get(value, 4)
                return {"quantization_bit": bits} | ({"quantization_type": value} if bits == 4 else {})
        return {}

    def precision_keys(self, dtype: str, precision: str, has_half_base: bool) -> Edits:
        is_pure = precision == "pure" and dtype == "bfloat16"
        return half_keys(dtype) | {"pure_bf16": True if is_pure else REMOVED}

    def attention_keys(self, implementation: str) -> Edits:
        return {"flash_attn": _ATTENTION[implementation]} if implementation in _ATTENTION else {}

    def shard(self, changes: Changes, sharding: Sharding, ranks: int, dtype: str) -> None:
        if sharding.is_fsdp:
            fsdp = {"version": 2, "auto_wrap_policy": "TRANSFORMER_BASED_WRAP", "state_dict_type": "FULL_STATE_DICT"}
            fsdp |= {"reshard_after_forward": sharding.reshards, "offload_params": "parameters" in sharding.offload}
            config = {"compute_environment": "LOCAL_MACHINE", "distributed_type": "FSDP", "num_processes": ranks}
            config["mixed_precision"] = {"bfloat16": "bf16", "float16": "fp16"}.get(dtype, "no")
            config["fsdp_config"] = {f"fsdp_{key}": value for key, value in fsdp.items()}
            changes.accelerate = changes.beside("accelerate.yaml", f"{dumped(config)}\n".encode())

    def adjust(self, changes: Changes, settings: Settings, job: Job) -> None:
        super().adjust(changes, settings, job)
        for key in _NOT_WITH_ZERO_3 if job.zero == 3 else ():
            if str(changes.peek(key)).lower() == "true":
                raise CensusError(f"LLaMA-Factory refuses {key} under ZeRO-3")
        path = next(filter(_is_split, map(changes.name_of, changes.files)), None)
        if path and changes.script and not changes.accelerate and not launcher_of(changes.script):
            raise CensusError(f"llamafactory-cli splits its arguments at each space, so it cannot be given {path}")

    def set_ranks(self, changes: Changes, nodes: Nodes) -> bool:
        if changes.is_script and changes.accelerate is None:
            variables = {"FORCE_TORCHRUN": 1, "NNODES": 1} | nodes.as_variables()
            changes.keys |= {f"ENV.{name}": value for name, value in variables.items()}
        return changes.is_script

    def command(self, changes: Changes, job: Job, nodes: Nodes) -> tuple[dict[str, object], list[object]]:
        path = as_argument(changes.target)
        if changes.accelerate is not None:
            return under_accelerate(changes, nodes, MODULE)
        if _is_split(path):
            return {}, ["torchrun", *as_options(nodes.for_torchrun()), "-m", MODULE, path]
        return {"FORCE_TORCHRUN": 1, **nodes.as_variables()}, ["llamafactory-cli", "train", path]

    def program(self, changes: Changes, settings: Settings) -> list[object] | None:
        if _is_split(changes.peek(self.model_key)) or _is_split(changes.name_of(changes.target)):
            return ["torchrun", "--nproc_per_node", 1, "-m", MODULE]
        return ["llamafactory-cli", "train"]

    def unkeyed(self, settings: Settings) -> tuple[str, ...]:
        return ("completion_len",)


def _is_split(word: str) -> bool:
    """Its own command splits each argument at its spaces before it hands them to torchrun."""
    return word.split() != [word]
