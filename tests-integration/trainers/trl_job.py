"""A script as TRL's users write it, which knows nothing of fusing. Its arguments name the objectives to train."""

import gc
import json
import sys
from pathlib import Path

import trl
import trl.trainer.grpo_trainer
from datasets import Dataset

COMMON = {
    "output_dir": "out", "max_steps": 3, "learning_rate": 1e-3, "logging_steps": 1, "save_strategy": "no",
    "report_to": "none", "use_cpu": True, "bf16": False, "gradient_checkpointing": False, "disable_tqdm": True,
    "per_device_train_batch_size": 4,
}  # fmt: skip
SAMPLING = {"per_device_train_batch_size": 8, "max_completion_length": 6, "temperature": 0.8}
ROWS = json.loads(Path("sums.json").read_text())
PAIRS = Dataset.from_list([dict(zip(("prompt", "chosen", "rejected"), row, strict=True)) for row in ROWS])
PROMPTS = PAIRS.select_columns("prompt").repeat(2)


def sft(**options):
    texts = Dataset.from_list([{"prompt": question, "completion": answer} for question, answer, _ in ROWS])
    arguments = trl.SFTConfig(**COMMON | options, packing=True, max_length=192)
    return trl.SFTTrainer("model", arguments, train_dataset=texts)


def dpo(peft_config=None, **options):
    arguments = trl.DPOConfig(**COMMON | {"per_device_train_batch_size": 2} | options)
    return trl.DPOTrainer("model", args=arguments, train_dataset=PAIRS, peft_config=peft_config)


def weighted_dpo_with_lora(**options):
    from peft import LoraConfig

    return dpo(LoraConfig(target_modules="all-linear"), use_weighting=True, **options)


def kto(**options):
    rows = [{"prompt": row[0], "completion": row[1 + n % 2], "label": n % 2 == 0} for n, row in enumerate(ROWS)]
    return trl.KTOTrainer("model", args=trl.KTOConfig(**COMMON | options), train_dataset=Dataset.from_list(rows))


def grpo(**options):
    arguments = trl.GRPOConfig(**COMMON | SAMPLING | options, num_generations=2, beta=0.1)
    return trl.GRPOTrainer("model", "reward", arguments, train_dataset=PROMPTS)


def grpo_with_continuous_batching(**options):
    batching = {"num_blocks": 16, "max_batch_tokens": 256, "seed": 0}
    options |= {"max_steps": 2, "per_device_train_batch_size": 2}
    return grpo(use_transformers_continuous_batching=True, transformers_continuous_batching_config=batching, **options)


def rloo(**options):
    arguments = trl.RLOOConfig(**COMMON | SAMPLING | options, num_generations=2, beta=0.1)
    return trl.RLOOTrainer("model", "reward", arguments, train_dataset=PROMPTS)


def distillation(**options):
    arguments = trl.DistillationConfig(**COMMON | SAMPLING | {"max_completion_length": 32} | options, beta=0.3)
    return trl.DistillationTrainer("model", "teacher", args=arguments, train_dataset=PROMPTS)


def gkd(**options):
    from transformers import AutoTokenizer
    from trl.experimental.gkd import GKDConfig, GKDTrainer

    chats = [[{"role": "user", "content": row[0]}, {"role": "assistant", "content": row[1]}] for row in ROWS]
    arguments = GKDConfig(**COMMON | options, lmbda=0.0, beta=0.3)
    data, tokenizer = Dataset.from_dict({"messages": chats}), AutoTokenizer.from_pretrained("model")
    return GKDTrainer("model", "teacher", arguments, train_dataset=data, processing_class=tokenizer)


def train(objectives, **options):
    for objective in objectives:
        globals()[objective](**options).train()


if __name__ == "__main__":
    gc.freeze()  # The probe searches all objects for tensors, and those of the imports would take most of its time.
    train(sys.argv[1:])
