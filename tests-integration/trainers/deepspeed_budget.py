"""A `Trainer` script with checkpointing, whose two ranks get batches of different lengths. Start it with torchrun."""

import json
import os
from pathlib import Path

import peft
import torch
import transformers

RANK = int(os.environ["RANK"])
ROWS = [{"input_ids": row} for row in torch.randint(1, 96, (24, 48), generator=torch.Generator().manual_seed(0))]


def collate(rows):
    """The first rank's batches are always short. The second's are short or long."""
    length = 48 if RANK and rows[0]["input_ids"][0] % 2 else 8
    tokens = torch.stack([row["input_ids"][:length] for row in rows])
    return {"input_ids": tokens, "labels": tokens}


all_runs = []
for stage, reentrant, lora in json.loads(Path("cases.json").read_text()):
    zero = {"stage": stage, "reduce_bucket_size": 4096, "allgather_bucket_size": 4096}
    if stage == 3:
        zero |= {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
    auto = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"), "auto")
    arguments = transformers.TrainingArguments(
        "out", max_steps=3, learning_rate=1e-3, per_device_train_batch_size=2, gradient_accumulation_steps=2,
        logging_steps=1, save_strategy="no", report_to="none", disable_tqdm=True, optim="adamw_torch",
        gradient_checkpointing=True, gradient_checkpointing_kwargs={"use_reentrant": reentrant},
        deepspeed={"zero_optimization": zero, "zero_force_ds_cpu_optimizer": False, **auto},
    )  # fmt: skip
    model = transformers.AutoModelForCausalLM.from_pretrained("model")
    all_runs.append(runs := [])
    for number, layer in enumerate(model.model.layers):
        layer.self_attn.register_forward_hook(lambda *_, number=number, runs=runs: runs.append(number))
    if lora:
        torch.manual_seed(1)
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM"))
    transformers.Trainer(model, arguments, collate, ROWS).train()
Path(f"runs-{RANK}.json").write_text(json.dumps(all_runs))
