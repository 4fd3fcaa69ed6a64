"""docs/examples/fsdp2.py on two gloo ranks, against the census. `nox -s context-parallel` has more layouts."""

import pytest
import torch
from context_example import (
    BALANCED,
    assert_follows_stock,
    assert_peak_as_priced,
    census_json,
    example,
    read_checkpoint,
    saved_model,
)
from context_ranks import on_ranks, succeeded

# One row on two ranks leaves the search no layout without context parallelism.
JOB = "--world-size 2 --tp 1 --pp 1 --no-ep-by-node --global-batch 1 --seq-len 256"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return saved_model(tmp_path_factory.mktemp("model"), "qwen3_moe", num_hidden_layers=2, **BALANCED)


@pytest.fixture(scope="module")
def flags(model):
    best = census_json(model, f"{JOB} --search --memory 3500KiB")["search"][0]
    return " ".join([JOB, *best["flags"]])


@pytest.fixture(scope="module")
def runs(model, flags):
    jobs = {
        "unbroken": example(model, f"{flags} --steps 4 --save {model}/unbroken", measures=True),
        "begun": example(model, f"{flags} --steps 2 --save {model}/begun"),
        "resumed": example(model, f"{flags} --steps 4 --resume {model}/begun --save {model}/resumed"),
    }
    return dict(zip(jobs, map(succeeded, on_ranks(list(jobs.values()))), strict=True))


def test_the_layout_that_a_search_printed_peaks_within_3_percent_of_the_census(model, flags, runs):
    assert "--cp 2" in flags
    assert_peak_as_priced(runs["unbroken"], model, flags)


def test_it_trains_as_stock_does_on_one_rank(model, runs):
    assert_follows_stock(runs["unbroken"][0].losses, model / "unbroken", model, seq_len=256, rows=1)


def test_a_resumed_run_follows_the_unbroken_one(model, runs):
    assert runs["resumed"][0].losses == runs["unbroken"][0].losses[2:]
    torch.testing.assert_close(read_checkpoint(model / "resumed"), read_checkpoint(model / "unbroken"), rtol=0, atol=0)
