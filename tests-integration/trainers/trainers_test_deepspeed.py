"""Run by `nox -s deepspeed`: real DeepSpeed on two CPU ranks."""

import json

import pytest
from modules_support import tiny_model
from trainer_support import HERE, assert_same_logs, stock_and_fused, torchrun
from training_support import FAMILIES, fused_kinds

CASES = [
    *(("qwen3", stage, None) for stage in (1, 2, 3)),
    *(("qwen3", 3, reads) for reads in ("argmax", "z-loss", "rank 0")),
    *((family, 3, None) for family in ("qwen3_moe", "qwen3_next")),
]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepspeed")
    for family in {case[0] for case in CASES}:
        tiny_model(family, tie_word_embeddings=family == "qwen3_moe").save_pretrained(folder / family)
    (folder / "cases.json").write_text(json.dumps(CASES))
    return stock_and_fused(torchrun(str(HERE / "deepspeed_job.py")), folder, DS_ACCELERATOR="cpu")


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_fused_model_trains_as_stock_does(runs, case):
    for rank in (0, 1):
        stock, fused = (run.ranks[rank][CASES.index(case)] for run in runs)
        assert_same_logs(stock, fused)
        # Plain causal attention goes to torch's own kernel.
        reads_logits = case[2] == "z-loss" or (case[2] == "rank 0" and rank == 0)
        unfused = {"attention", "linear_cross_entropy"} if reads_logits else {"attention"}
        assert fused_kinds(fused["operators"]) == FAMILIES[case[0]] - unfused
