"""A script as TRL's users write it, which knows nothing of fusing: SFT, then DPO, then GRPO in two ways."""

import json
from pathlib import Path

import trl
from datasets import Dataset

rows = json.loads(Path("sums.json").read_text())
common = {
    "output_dir": "out", "max_steps": 3, "learning_rate": 3e-3, "logging_steps": 1, "save_strategy": "no",
    "report_to": "none", "use_cpu": True, "bf16": False, "gradient_checkpointing": False, "disable_tqdm": True,
}  # fmt: skip

texts = Dataset.from_list([{"prompt": question, "completion": answer} for question, answer, _ in rows])
arguments = trl.SFTConfig(**common, packing=True, max_length=96, per_device_train_batch_size=2)
trl.SFTTrainer("model", arguments, train_dataset=texts).train()

pairs = Dataset.from_list([dict(zip(("prompt", "chosen", "rejected"), row, strict=True)) for row in rows])
trl.DPOTrainer("model", args=trl.DPOConfig(**common, per_device_train_batch_size=2), train_dataset=pairs).train()

common |= {"per_device_train_batch_size": 4, "num_generations": 2, "max_completion_length": 6, "beta": 0.1}
prompts = pairs.select_columns("prompt")
trl.GRPOTrainer("model", "reward", trl.GRPOConfig(**common), train_dataset=prompts).train()

arguments = trl.GRPOConfig(
    **common | {"max_steps": 2},
    use_transformers_continuous_batching=True,
    transformers_continuous_batching_config={"num_blocks": 16, "max_batch_tokens": 64, "seed": 0},
)
trl.GRPOTrainer("model", "reward", arguments, train_dataset=prompts).train()
