"""Run by `nox -s trl`."""

import pytest
from trainer_support import HERE, assert_fused, assert_head_is_ours, assert_same_logs, stock_and_fused
from trl_support import write_models_and_data


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    command = ["python", str(HERE / "trl_job.py"), "dpo", "grpo", "grpo_with_continuous_batching"]
    return stock_and_fused(command, write_models_and_data(tmp_path_factory.mktemp("trl")), PROBE_PEAKS="1")


@pytest.mark.parametrize(
    ("index", "metrics", "passes"),
    [
        pytest.param(0, ("rewards/margins", "logits/chosen", "entropy", "mean_token_accuracy"), 2, id="DPO"),
        pytest.param(1, ("reward", "kl", "entropy"), 3, id="GRPO with a reward model"),
    ],
)
def test_policy_and_reference_get_our_head(runs, index, metrics, passes):
    stock, fused = (run.ranks[0][index] for run in runs)
    assert_same_logs(stock, fused, *metrics)
    assert_fused(fused, passes=passes, losses=0)
    assert_head_is_ours(stock, fused, calls=2)


def test_grpo_with_continuous_batching_equals_stock(runs):
    stock, fused = (run.ranks[0][2] for run in runs)
    assert_same_logs(stock, fused, "reward", "kl", "completions/mean_length")
    assert all(entry["completions/min_length"] > 0 for entry in fused["logs"] if "reward" in entry)
    assert fused["operators"]["silu_mul_backward"] > 0


def test_one_report_says_that_the_head_is_ours(runs):
    printed = runs[1].reported
    assert printed.count("Replaced (") == printed.count("TRL's head is replaced by linear_log_probs") == 1
    assert "not in effect" not in printed
    assert "Qwen3ForSequenceClassification too" in printed
