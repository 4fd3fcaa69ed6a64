"""Trains each job in jobs.json with TRL. Every batch has the full length, and some padding."""

import json
from pathlib import Path

import trl
from datasets import Dataset
from peft import LoraConfig

COMMON = {
    "output_dir": "out", "max_steps": 3, "learning_rate": 1e-4, "save_strategy": "no", "report_to": "none",
    "use_cpu": True, "disable_tqdm": True, "train_sampling_strategy": "sequential",
}  # fmt: skip


def sevens(completions, **unused):
    return [float(text.count("7")) for text in completions]


def trainer_of(objective, model, prompt, completion, lora, options):
    """The tokenizer gives a token for each letter, and TRL ends each given answer with one more."""
    prompts = [{"prompt": "p" * (prompt - number % 2)} for number in range(128)]
    answer, common = "a" * (completion - 1), {"peft_config": lora and LoraConfig(r=lora, target_modules="all-linear")}
    if objective in ("sft", "dpo", "kto"):
        rows = {
            "sft": [row | {"completion": answer} for row in prompts],
            "dpo": [row | {"chosen": answer, "rejected": answer[1:]} for row in prompts],
            "kto": [row | {"completion": answer, "label": bool(number % 2)} for number, row in enumerate(prompts)],
        }[objective]
        arguments = getattr(trl, f"{objective.upper()}Config")(**COMMON | options)
        kind = getattr(trl, f"{objective.upper()}Trainer")
        return kind(model, args=arguments, train_dataset=Dataset.from_list(rows), **common)
    options |= {"max_completion_length": completion, "generation_kwargs": {"min_new_tokens": completion}}
    options |= {"shuffle_dataset": False}
    common["train_dataset"] = Dataset.from_list(prompts)
    if objective == "distillation":
        return trl.DistillationTrainer(model, "teacher", args=trl.DistillationConfig(**COMMON | options), **common)
    arguments = getattr(trl, f"{objective.upper()}Config")(**COMMON | options, num_generations=2)
    return getattr(trl, f"{objective.upper()}Trainer")(model, sevens, arguments, **common)


for job in json.loads(Path("jobs.json").read_text()):
    trainer_of(**job).train()
