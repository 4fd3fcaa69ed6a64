"""Run by `nox -s trl-full`: the objectives that `nox -s trl` has no time for."""

import pytest
from trainer_support import HERE, assert_fused, assert_head_is_ours, assert_same_logs, stock_and_fused
from trl_support import write_models_and_data

# Some of the metrics that each must log, our operator, and its calls in a step.
OBJECTIVES = {
    "sft": (("mean_token_accuracy", "entropy"), "linear_log_probs", 1),
    "weighted_dpo_with_lora": (("rewards/margins", "logits/chosen"), "linear_log_probs", 2),
    "kto": (("kl", "entropy", "logits/chosen"), "linear_log_probs", 4),
    "rloo": (("reward", "kl", "entropy"), "linear_log_probs", 3),
    "distillation": (("entropy",), "linear_divergence", 1),
    "gkd": ((), "linear_divergence", 1),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    command = ["python", str(HERE / "trl_job.py"), *OBJECTIVES]
    return stock_and_fused(command, write_models_and_data(tmp_path_factory.mktemp("trl")), PROBE_PEAKS="1")


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_an_objective_trains_as_stock_with_our_head(runs, objective):
    metrics, operator, calls = OBJECTIVES[objective]
    stock, fused = (run.ranks[0][list(OBJECTIVES).index(objective)] for run in runs)
    assert_same_logs(stock, fused, *metrics)
    assert_head_is_ours(stock, fused, calls, operator)


def test_packed_sft_runs_the_fused_layers(runs):
    assert_fused(runs[1].ranks[0][0], passes=1, losses=0)
