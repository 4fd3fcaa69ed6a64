"""Run by `nox -s trl-full`: two CPU ranks, each step in two micro-batches."""

import pytest
from trainer_support import HERE, assert_head_is_ours, assert_same_logs, stock_and_fused, torchrun
from trl_support import write_models_and_data

# Our operator, and its calls in a step.
HEADS = {"dpo": ("linear_log_probs", 4), "distillation": ("linear_divergence", 2), "gkd": ("linear_divergence", 2)}


@pytest.mark.parametrize(
    ("sharding", "objectives", "variables"),
    [("fsdp2", ["dpo", "gkd"], {}), ("zero3", [*HEADS], {"DS_ACCELERATOR": "cpu"})],
    ids=["FSDP2", "ZeRO-3"],
)
def test_sharded_heads_train_as_stock(tmp_path, sharding, objectives, variables):
    command = torchrun(str(HERE / "trl_ranks.py"), sharding, *objectives)
    stock, fused = stock_and_fused(command, write_models_and_data(tmp_path), PROBE_PEAKS="1", **variables)
    assert len(fused.ranks) == 2
    assert [line for line in fused.reported.splitlines() if "is left alone" in line] == []
    for rank in (0, 1):
        for objective, theirs, ours in zip(objectives, stock.ranks[rank], fused.ranks[rank], strict=True):
            operator, calls = HEADS[objective]
            assert_same_logs(theirs, ours)
            assert_head_is_ours(theirs, ours, calls, operator)
