"""Writes a job for TRL's command."""

from typing import Any, ClassVar

from hp_census._inputs.job import OBJECTIVES, Job
from hp_census._write.edits import FILL_IN, REMOVED, Edits
from hp_census._write.launch import Nodes, Verbatim, as_argument, as_options, holds_on_every_node
from hp_census._write.sharding import Sharding
from hp_census._write.trainer_jobs import TrainerWriter, generates, half_keys, under_accelerate
from hp_census._write.writer import Changes, Model, Settings

_OF_ACCELERATE = ("accelerate_config", "config_file", "num_processes", "num_machines", "mixed_precision")


class Trl(TrainerWriter):
    name, title, model_key = "trl", "TRL", "model_name_or_path"
    endings, variables_key = (".yaml", ".yml", ".json"), "env"
    blanks: ClassVar = {"dataset_name": "a folder, or the id of a data set", "reward_funcs": "their import paths"}
    cpu_keys: ClassVar = {"use_cpu": True}  # With `ddp_backend`, its command would fail before it starts the ranks.
    plain_keys: ClassVar = {
        "batch_size": "per_device_train_batch_size",
        "lora_dropout": "lora_dropout",
        "rollout_share": "vllm_gpu_memory_utilization",
        "rollout_sleeps": "vllm_enable_sleep_mode",
    }

    def new_job(self, model: Model, settings: Settings, job: Job) -> dict[str, Any]:
        keys: dict[str, Any] = {self.model_key: model.name, "dataset_name": FILL_IN}
        if generates(settings, job):
            keys |= {"reward_funcs": [FILL_IN], "max_completion_length": job.completion_tokens}
        else:
            keys["max_length"] = 1024
        if job.lora:
            keys |= {"use_peft": True, "lora_target_modules": "all-linear"}
        keys |= {"dtype": "bfloat16" if job.lora else "float32", "bf16": True, "gradient_checkpointing": True}
        return keys | {"gradient_accumulation_steps": 1} | self.common_keys(job, settings, usual_batch=8)

    def keys_for(self, name: str, value: Any, changes: Changes, settings: Settings, job: Job) -> Edits:
        match name:
            case "seq_len" if not generates(settings, job) and value != job.seq_len:
                return {"max_seq_length" if changes.peek("max_seq_length") else "max_length": value}
            case "completion_len" if generates(settings, job):
                return {"max_completion_length": value}
            case "recompute" if job.trainer is not None and name in job.trainer.keys:
                return {job.trainer.keys[name]: value != "none"}
            case "lora":
                return {"use_peft": True, "lora_r": value}
            case "lora_targets":
                return {"lora_target_modules": list(value) or "all-linear"}
            case "reference" if generates(settings, job):
                return {"beta": 0.04 if value else 0}
            case "rollout":
                return {"use_vllm": value != "model", "vllm_mode": REMOVED if value == "model" else value}
            case "quantize" if value != "none":
                return (
                    {"load_in_8bit": True} if value == "int8" else {"load_in_4bit": True, "bnb_4bit_quant_type": value}
                )
        return {}

    def change(self, changes: Changes, settings: Settings, job: Job) -> None:
        super().change(changes, settings, job)
        if "double_quant" in settings:
            changes.set({"use_bnb_nested_quant": settings["double_quant"]})

    def precision_keys(self, dtype: str, precision: str, has_half_base: bool) -> Edits:
        if precision == "pure":
            return {"dtype": dtype, "bf16": False, "fp16": REMOVED}
        return {"dtype": dtype if has_half_base else "float32"} | half_keys(dtype)

    def attention_keys(self, implementation: str) -> Edits:
        return {"attn_implementation": implementation}

    def shard(self, changes: Changes, sharding: Sharding, ranks: int, dtype: str) -> None:
        """TRL is giving accelerate's launcher up, so these are `Trainer`'s own keys."""
        changes.set(dict.fromkeys(_OF_ACCELERATE, REMOVED))
        if sharding.is_fsdp:
            config = {"version": 2, "reshard_after_forward": sharding.reshards}
            changes.set({"fsdp": "full_shard auto_wrap", "fsdp_config": changes.json_beside("fsdp2.json", config)})

    def set_ranks(self, changes: Changes, nodes: Nodes) -> bool:
        if changes.accelerate is not None:
            return False
        options = _launcher_options(changes, nodes)
        usual = {key: 1 for key in ("nnodes", "num_machines") if changes.peek(key)}
        changes.set(
            usual | {key: each for key, each in options.items() if changes.is_script or not isinstance(each, Verbatim)}
        )
        return True

    def command(self, changes: Changes, job: Job, nodes: Nodes) -> tuple[dict[str, object], list[object]]:
        if changes.accelerate is not None:
            return under_accelerate(changes, nodes, f"trl.scripts.{job.objective}", "--config")
        missing: dict[str, object] = {
            key: each
            for key, each in _launcher_options(changes, nodes).items()
            if isinstance(each, Verbatim) and not holds_on_every_node(key, changes.peek(key))
        }
        return {}, ["trl", job.objective, "--config", as_argument(changes.target), *as_options(missing)]

    def program(self, changes: Changes, settings: Settings) -> list[object] | None:
        return ["trl", settings["objective"]]

    def notes(self, changes: Changes, job: Job) -> list[str]:
        guess = f"the file does not name its command. The launch is `trl {job.objective}`, and --objective changes it"
        return [*([] if changes.is_new or changes.is_script else [guess]), *super().notes(changes, job)]

    def unkeyed(self, settings: Settings) -> tuple[str, ...]:
        length = "seq_len" if OBJECTIVES[settings["objective"]].generates else "completion_len"
        return ("objective", "image_pixels", length)


def _launcher_options(changes: Changes, nodes: Nodes) -> dict[str, object]:
    """The command uses accelerate as soon as the job has one of its keys, and otherwise torchrun."""
    has_accelerate = any(changes.peek(key) is not None for key in _OF_ACCELERATE)
    return nodes.for_accelerate() if has_accelerate else nodes.for_torchrun()
