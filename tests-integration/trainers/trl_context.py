"""`trl_context.py JOB...` trains the model in the folder `model`. It knows nothing of fusing or of `cp_size`."""

import json
import os
import sys
from pathlib import Path

import peft
import transformers
import trl
from cpu_fsdp import use_fsdp2
from datasets import Dataset

ROWS = json.loads(Path("sums.json").read_text())
TEXTS = Dataset.from_list([{"prompt": question, "completion": answer} for question, answer, _ in ROWS])
# Each run sees the samples in the same order, and the last batch of an evaluation is a short one.
COMMON = {
    "output_dir": "out", "max_steps": 3, "learning_rate": 3e-3, "logging_steps": 1, "save_strategy": "no",
    "report_to": "none", "use_cpu": True, "bf16": False, "disable_tqdm": True, "optim": "adamw_torch",
    "per_device_train_batch_size": 2, "per_device_eval_batch_size": 2, "gradient_accumulation_steps": 2,
    "train_sampling_strategy": "sequential", "eval_strategy": "steps", "eval_steps": 3, "gradient_checkpointing": False,
}  # fmt: skip


def sft(peft_config=None, **options):
    arguments = trl.SFTConfig(**COMMON | options)
    datasets = {"train_dataset": TEXTS, "eval_dataset": TEXTS.select(range(5))}
    return trl.SFTTrainer("model", arguments, **datasets, peft_config=peft_config)


def dpo():
    pairs = Dataset.from_list([dict(zip(("prompt", "chosen", "rejected"), row, strict=True)) for row in ROWS])
    arguments = trl.DPOConfig(**COMMON | {"eval_strategy": "no"})
    return trl.DPOTrainer("model", args=arguments, train_dataset=pairs)


class OwnScaling(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs, num_items_in_batch=num_items_in_batch).loss * self.accelerator.num_processes


def trainer(kind=transformers.Trainer, **options):
    def metrics(prediction):
        labels = prediction.label_ids[:, 1:]
        return {"samples": len(labels), "right": int((prediction.predictions[:, :-1] == labels).sum())}

    tokenizer = transformers.AutoTokenizer.from_pretrained("model")
    rows = [tokenizer(f"{question} {answer}") for question, answer, _ in ROWS]
    model = transformers.AutoModelForCausalLM.from_pretrained("model", output_router_logits=True, use_cache=False)
    return kind(
        model,
        transformers.TrainingArguments(**COMMON | options, include_num_input_tokens_seen="non_padding"),
        transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        rows,
        rows[:5],
        compute_metrics=metrics,
        preprocess_logits_for_metrics=lambda outputs, _: outputs[1].argmax(-1),  # They follow the auxiliary loss.
    )


JOBS = {
    "sft": lambda: sft(gradient_checkpointing=True),
    "sft-flat": lambda: sft(padding_free=True, max_length=None),
    "sft-lora": lambda: sft(peft.LoraConfig(target_modules=["in_proj_qkvz", "out_proj", "q_proj", "v_proj"])),
    "dpo": dpo,
    "trainer": trainer,
    "trainer-local-count": lambda: trainer(average_tokens_across_devices=False),
    "own-scaling": lambda: trainer(OwnScaling),
}

if "RANK" in os.environ:
    use_fsdp2()
    COMMON["ddp_backend"] = "gloo"
for job in sys.argv[1:]:
    transformers.set_seed(0)
    try:
        JOBS[job]().train()
    except ValueError as error:
        if job != "own-scaling":
            raise
        print(error, file=sys.stderr)
