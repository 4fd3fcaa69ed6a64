"""Run by `nox -s trl-full`: accelerate's `cp_size` on CPU ranks, through hp-fuse, against one rank."""

import json

import pytest
from tiny_hybrid import save_tiny_hybrid
from trainer_support import HERE, SUMS, assert_same_logs, run, torchrun

SCRIPT = str(HERE / "trl_context.py")
# What `accelerate launch` makes of `parallelism_config_cp_size: 2`.
CP_SIZE = {"ACCELERATE_USE_PARALLELISM_CONFIG": "true", "PARALLELISM_CONFIG_CP_SIZE": "2"}
METRICS = {
    "sft": ("mean_token_accuracy", "entropy", "num_tokens", "aux_loss", "eval_loss"),
    "sft-lora": ("entropy", "eval_loss"),
    "dpo": ("rewards/margins", "logits/chosen", "num_tokens"),
    "trainer": ("num_input_tokens_seen", "eval_loss", "eval_samples", "eval_right"),
    "trainer-local-count": ("eval_loss",),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("context")
    save_tiny_hybrid(folder / "model")
    (folder / "sums.json").write_text(json.dumps(SUMS))
    return folder


@pytest.fixture(scope="module")
def stock(folder):
    return dict(zip(METRICS, run(["python", SCRIPT, *METRICS], folder, "stock").ranks[0], strict=True))


@pytest.fixture(scope="module")
def split(folder):
    return run(["hp-fuse", *torchrun(SCRIPT, "sft-flat", *METRICS, "own-scaling")], folder, "split", **CP_SIZE)


@pytest.mark.parametrize("job", METRICS)
def test_two_ranks_log_what_one_stock_rank_does(stock, split, job):
    assert "cp_size is served by hp_modules.context_parallel, on 2 ranks" in split.reported
    assert len(split.ranks) == 2
    for records in split.ranks:
        record = records[1 + list(METRICS).index(job)]
        assert_same_logs(stock[job], record, *METRICS[job])
        assert record["logs"][-1]["total_flos"] == pytest.approx(stock[job]["logs"][-1]["total_flos"])
        # In each of two micro-batches a split rule runs twice in forward and once in backward.
        assert record["operators"]["gated_delta_rule_forward"] >= 6


def test_a_trainer_that_scales_its_loss_by_all_ranks_is_left_to_accelerate(split):
    assert "OwnScaling.compute_loss does not allow for ranks that have the same batch" in split.reported
    assert "Qwen3NextForCausalLM does not support context parallelism" in split.reported


def test_two_groups_of_two_log_what_two_stock_ranks_do(folder):
    stock = run(torchrun(SCRIPT, "sft", "trainer"), folder, "stock-ranks")
    command = [each.replace("--nproc-per-node=2", "--nproc-per-node=4") for each in torchrun(SCRIPT, "sft", "trainer")]
    split = run(["hp-fuse", *command], folder, "groups", **CP_SIZE, PARALLELISM_CONFIG_DP_SHARD_SIZE="2")
    assert len(split.ranks) == 4
    for job, theirs, ours in zip(("sft", "trainer"), stock.ranks[0], split.ranks[3], strict=True):
        assert_same_logs(theirs, ours, *METRICS[job])


def test_samples_in_one_row_train_as_padded_ones_do(stock, split):
    """Stock's delta net cannot keep such samples apart, so its padded run is the reference."""
    assert_same_logs(stock["sft"], split.ranks[0][0], *METRICS["sft"])
