"""A plain `Trainer` script that trains once under each of ZeRO's stages. Start it with torchrun."""

import json
import sys
from pathlib import Path

import torch
import transformers

CASES = json.loads(Path("cases.json").read_text())
ROWS = [
    {"input_ids": tokens, "labels": tokens.masked_fill(tokens % 5 == 0, -100)}
    for tokens in torch.randint(1, 96, (24, 40), generator=torch.Generator().manual_seed(0))
]


class ReadsLogits(transformers.Trainer):
    """Adds a z-loss, logs the mean of the likeliest tokens, or on rank 0 alone logs the last call's logits."""

    reads = last = None

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        if self.reads == "argmax":
            self.state.log_history.append({"likeliest": outputs.logits.argmax(-1).float().mean().item()})
        if self.reads == "rank 0" and torch.distributed.get_rank() == 0:
            if self.state.global_step > 0:
                self.state.log_history.append({"logits": self.last.detach().square().mean().item()})
            self.last = outputs.logits
        if self.reads == "z-loss":
            loss = loss + 0.01 * outputs.logits.logsumexp(-1).square().mean()
        return (loss, outputs) if return_outputs else loss


for family, stage, reads in CASES:
    # No parameter is small enough to stay gathered, and none is kept for its next use.
    zero = {"stage": stage, "reduce_bucket_size": 4096, "allgather_bucket_size": 4096}
    if stage == 3:
        zero |= {
            f"stage3_{name}": 0
            for name in ("param_persistence_threshold", "max_reuse_distance", "prefetch_bucket_size")
        }
    auto = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"), "auto")
    arguments = transformers.TrainingArguments(
        "out", max_steps=3, learning_rate=1e-3, per_device_train_batch_size=2, gradient_accumulation_steps=2,
        logging_steps=1, save_strategy="no", report_to="none", disable_tqdm=True, optim="adamw_torch",
        deepspeed={"zero_optimization": zero, "zero_force_ds_cpu_optimizer": False, **auto},
    )  # fmt: skip
    model = transformers.AutoModelForCausalLM.from_pretrained(family)
    assert (model.lm_head.weight.numel() == 0) == (stage == 3)
    trainer = ReadsLogits(model, arguments, train_dataset=ROWS)
    trainer.reads = reads
    trainer.train()
    print(family, stage, "done", file=sys.stderr)
