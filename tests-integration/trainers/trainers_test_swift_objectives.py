"""Run by `nox -s ms-swift`."""

import json

import pytest
import trainer_support as support
from trainer_support import HERE, WORDY_SUMS, assert_head_is_ours, assert_same_logs, stock_and_fused, write_lines
from trainers_test_swift import JOB

COMMON = JOB | {"max_steps": 3, "learning_rate": 1e-3, "tuner_type": "full", "per_device_train_batch_size": 8}
SFT = COMMON | {"dataset": ["sums.jsonl"]}
DPO = COMMON | {"rlhf_type": "dpo", "dataset": ["pairs.jsonl"], "per_device_train_batch_size": 4, "rpo_alpha": 0.1}
GRPO = COMMON | {"rlhf_type": "grpo", "dataset": ["prompts.jsonl"], "reward_funcs": ["sevens"], "num_generations": 2}
GRPO |= {"per_device_train_batch_size": 16, "max_completion_length": 48, "temperature": 0.8, "log_entropy": True}
EVALUATION = {"split_dataset_ratio": 0.25, "eval_strategy": "steps", "eval_steps": 3}
# Each job, some of the metrics that it must log, and the calls of our operator in its step.
JOBS = {
    "DFT, by channel": (SFT | {"enable_dft_loss": True, "enable_channel_loss": True}, ("token_acc", "loss_odd"), 1),
    "weighted tokens with LoRA": (
        SFT | EVALUATION | {"loss_scale": "hermes", "loss_type": "cross_entropy", "tuner_type": "lora"},
        ("token_acc", "eval_loss"),
        1,
    ),
    "DPO": (DPO, ("rewards/margins", "logits/chosen", "nll_loss"), 2),
    "GRPO with LoRA": (GRPO | {"tuner_type": "lora"}, ("reward", "kl", "entropy/mean"), 3),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("swift")
    support.save_tiny_model(folder / "model", classes=support.CLASSES)
    calls = [
        {"query": question, "response": f"{answer}<tool_call>add</tool_call>", "channel": ("even", "odd")[n % 2]}
        for n, (question, answer, _) in enumerate(WORDY_SUMS * 2)
    ]
    write_lines(folder / "sums.jsonl", calls)
    pairs = [{"query": question, "response": a * 2, "rejected_response": b * 2} for question, a, b in WORDY_SUMS]
    write_lines(folder / "pairs.jsonl", pairs)
    write_lines(folder / "prompts.jsonl", [{"query": question} for question, _, _ in support.SUMS * 2])
    (folder / "jobs.json").write_text(json.dumps([job for job, _, _ in JOBS.values()]))
    return stock_and_fused(["python", str(HERE / "swift_jobs.py")], folder, PROBE_PEAKS="1")


@pytest.mark.parametrize("name", JOBS)
def test_a_job_trains_as_stock_with_our_head(runs, name):
    _, metrics, calls = JOBS[name]
    stock, fused = (run.ranks[0][list(JOBS).index(name)] for run in runs)
    assert_same_logs(stock, fused, *metrics)
    assert_head_is_ours(stock, fused, calls)


def test_no_logits_are_read(runs):
    lines = [line for line in runs[1].reported.splitlines() if "hp-fuse:" in line]
    assert [line for line in lines if "reads the logits" in line or "not in effect" in line] == []
