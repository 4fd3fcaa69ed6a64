"""Run by `nox -s ms-swift`."""

import pytest
import yaml
from trainer_support import SUMS, assert_fused, assert_same_logs, save_tiny_model, stock_and_fused, write_lines

JOB = {
    "model": "model", "model_type": "qwen3", "template": "qwen3_nothinking", "dataset": "sums.jsonl",
    "torch_dtype": "float32", "output_dir": "out", "max_steps": 5, "learning_rate": 1e-2, "logging_steps": 1,
    "gradient_accumulation_steps": 1, "save_strategy": "no", "report_to": "none", "use_cpu": True,
    "dataloader_num_workers": 0, "check_model": False,
}  # fmt: skip


@pytest.mark.parametrize(
    "job",
    [
        {"tuner_type": "full", "per_device_train_batch_size": 1},
        {"tuner_type": "lora", "per_device_train_batch_size": 4, "split_dataset_ratio": 0.25, "eval_strategy": "epoch"},
    ],
    ids=["full", "lora"],
)
def test_sft_keeps_its_token_accuracy_and_the_fused_loss(tmp_path, job):
    save_tiny_model(tmp_path / "model")
    write_lines(tmp_path / "sums.jsonl", [{"query": question, "response": answer} for question, answer, _ in SUMS])
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(JOB | job))
    stock, fused = (run.ranks[0][0] for run in stock_and_fused(["swift", "sft", "job.yaml"], tmp_path))
    assert_same_logs(stock, fused, "token_acc")
    assert any(entry.get("token_acc") for entry in stock["logs"])
    assert_fused(fused, passes=2, losses=1)  # Its checkpointing runs the forward again.
