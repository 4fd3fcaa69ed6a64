"""Run by `nox -s trl`."""

import json

import pytest
import transformers
from trainer_support import HERE, SUMS, assert_fused, assert_same_logs, save_tiny_model, stock_and_fused


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trl")
    for name in ("model", "reward"):
        save_tiny_model(folder / name)
    reward = transformers.AutoModelForSequenceClassification.from_pretrained(folder / "model", num_labels=1)
    reward.save_pretrained(folder / "reward")
    (folder / "sums.json").write_text(json.dumps(SUMS))
    return stock_and_fused(["python", str(HERE / "trl_job.py")], folder)


@pytest.mark.parametrize(
    ("index", "metrics", "passes"),
    [
        pytest.param(0, ("mean_token_accuracy", "entropy"), 1, id="SFT with packing"),
        pytest.param(1, ("rewards/margins", "logits/chosen"), 2, id="DPO: policy and reference"),
        pytest.param(2, ("reward", "kl"), 3, id="GRPO: policy, reference and reward"),
    ],
)
def test_logs_equal_stocks(runs, index, metrics, passes):
    stock, fused = (run.ranks[0][index] for run in runs)
    assert_same_logs(stock, fused, *metrics)
    assert_fused(fused, passes=passes, losses=0)


def test_grpo_with_continuous_batching_equals_stock(runs):
    stock, fused = (run.ranks[0][3] for run in runs)
    assert_same_logs(stock, fused, "reward", "kl", "completions/mean_length")
    assert all(entry["completions/min_length"] > 0 for entry in fused["logs"] if "reward" in entry)
    assert fused["operators"]["silu_mul_backward"] > 0


def test_one_report_says_that_the_head_is_trls(runs):
    printed = runs[1].reported
    assert printed.count("Replaced (") == printed.count("the trainer computes the loss itself") == 1
    assert "Qwen3ForSequenceClassification too" in printed
