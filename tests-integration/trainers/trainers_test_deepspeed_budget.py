"""Run by `nox -s deepspeed`: `hp-fuse --activation-budget` under ZeRO, on two CPU ranks."""

import json

import pytest
from modules_support import tiny_model
from trainer_support import HERE, assert_same_logs, run, torchrun

LAYERS, BATCHES = 3, 6
CASES = [(2, True, False), (3, False, False), (3, True, False), (3, True, True)]  # stage, reentrant, LoRA


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    folder, command = tmp_path_factory.mktemp("budget"), torchrun(str(HERE / "deepspeed_budget.py"))
    tiny_model("qwen3", num_hidden_layers=LAYERS).save_pretrained(folder / "model")
    (folder / "cases.json").write_text(json.dumps(CASES))
    stock = run(command, folder, "stock", DS_ACCELERATOR="cpu")
    fused = run(["hp-fuse", "--activation-budget", "500KiB", *command], folder, "fused", DS_ACCELERATOR="cpu")
    return stock, fused, [json.loads((folder / f"runs-{rank}.json").read_text()) for rank in (0, 1)]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_budget_trains_as_stock_does_and_the_ranks_of_stage_3_agree(outcome, case):
    stock, fused, runs = outcome
    number = CASES.index(case)
    for rank in (0, 1):
        assert_same_logs(stock.ranks[rank][number], fused.ranks[rank][number])
    short, mixed = (each[number] for each in runs)
    assert LAYERS * BATCHES < len(mixed) < 2 * LAYERS * BATCHES
    assert short == (mixed if case[0] == 3 else [*range(LAYERS)] * BATCHES)
