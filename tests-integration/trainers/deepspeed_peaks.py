"""Trains under each case's DeepSpeed JSON, while the probe measures the peaks. Start it with torchrun."""

import gc
import json
import os
from pathlib import Path

import peft
import torch
import transformers
from census_ranks import Traffic, let_gloo_finish_first

import hp_modules


class CountTraffic(transformers.TrainerCallback):
    """Writes what rank 0 sends in the last step, by when DeepSpeed has learnt the order in which to prefetch."""

    def __init__(self, name):
        self.path, self.traffic = Path(f"{name}.sent"), Traffic()

    def on_step_begin(self, arguments, state, control, **_):
        if state.global_step == state.max_steps - 1:
            self.traffic.__enter__()

    def on_step_end(self, arguments, state, control, **_):
        if state.global_step == state.max_steps:
            self.traffic.__exit__(None, None, None)
            if state.is_world_process_zero:
                self.path.write_text(json.dumps(self.traffic.bytes))


def train(name, case):
    tokens = torch.randint(5, 96, (24, case["seq_len"]))
    arguments = transformers.TrainingArguments(
        "out", max_steps=4, per_device_train_batch_size=1, gradient_accumulation_steps=case["global_batch"] // 2,
        bf16=case["dtype"] == "bfloat16", gradient_checkpointing=case["recompute"] == "full", use_cpu=True,
        optim="adamw_torch_fused" if case["optimizer_kernel"] == "fused" else "adamw_torch", deepspeed=f"{name}.json",
        save_strategy="no", report_to="none", disable_tqdm=True,
    )  # fmt: skip
    model = transformers.AutoModelForCausalLM.from_pretrained(case["model"], dtype=case["dtype"], use_cache=False)
    if case["plan"] == "fused":
        hp_modules.fuse(model, quiet=True)
    if case["lora"]:
        model = peft.get_peft_model(model, peft.LoraConfig(r=case["lora"], target_modules="all-linear"))
    rows = [{"input_ids": row, "labels": row} for row in tokens]
    callbacks = [CountTraffic(name)] if name.endswith("traffic") else []
    transformers.Trainer(model, arguments, train_dataset=rows, callbacks=callbacks).train()


let_gloo_finish_first(int(os.environ["RANK"]))
for name, case in json.loads(Path("cases.json").read_text()).items():
    gc.collect()
    gc.freeze()  # This hides from the probe whatever DeepSpeed still holds of the earlier cases.
    train(name, case)
