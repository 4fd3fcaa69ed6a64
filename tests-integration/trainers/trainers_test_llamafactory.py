"""Run by `nox -s llamafactory`."""

import json

import pytest
import yaml
from trainer_support import SUMS, assert_fused, assert_same_logs, save_tiny_model, stock_and_fused, write_lines

JOB = {
    "model_name_or_path": "model", "do_train": True, "template": "qwen3_nothink", "dataset_dir": ".", "cutoff_len": 128,
    "output_dir": "out", "overwrite_output_dir": True, "max_steps": 3, "learning_rate": 3e-3, "logging_steps": 1,
    "per_device_train_batch_size": 2, "save_strategy": "no", "report_to": "none", "use_cpu": True,
}  # fmt: skip
COLUMNS = {"prompt": "instruction", "chosen": "output", "rejected": "worse"}


@pytest.fixture
def train(tmp_path):
    def train(job, **variables):
        (tmp_path / "job.yaml").write_text(yaml.safe_dump(JOB | job))
        return stock_and_fused(["llamafactory-cli", "train", "job.yaml"], tmp_path, **variables)

    save_tiny_model(tmp_path / "model")
    write_lines(tmp_path / "sums.jsonl", [dict(zip(COLUMNS.values(), row, strict=True), input="") for row in SUMS])
    pairs = {"file_name": "sums.jsonl", "ranking": True, "columns": COLUMNS}
    (tmp_path / "dataset_info.json").write_text(json.dumps({"sums": {"file_name": "sums.jsonl"}, "pairs": pairs}))
    return train


def test_full_sft_on_two_ranks_with_accumulation_and_accuracy(train):
    job = {"stage": "sft", "finetuning_type": "full", "dataset": "sums", "gradient_accumulation_steps": 2}
    job |= {"val_size": 4, "eval_strategy": "steps", "eval_steps": 1, "compute_accuracy": True, "ddp_backend": "gloo"}
    stock, fused = train(job, FORCE_TORCHRUN="1", NPROC_PER_NODE="2")
    assert fused.printed.count("Replaced (") == 1
    assert len(fused.ranks) == 2
    for (theirs,), (ours,) in zip(stock.ranks, fused.ranks, strict=True):
        assert_same_logs(theirs, ours, "eval_loss", "eval_accuracy")
        assert_fused(ours, passes=4, losses=2)  # Its checkpointing runs each of the two forwards again.


def test_dpo_with_lora_gets_its_logits(train):
    stock, fused = train({"stage": "dpo", "finetuning_type": "lora", "dataset": "pairs"})
    assert_same_logs(stock.ranks[0][0], fused.ranks[0][0], "rewards/margins", "logits/chosen")
    assert_fused(fused.ranks[0][0], passes=3, losses=0)
    assert "the trainer computes the loss itself" in fused.printed
