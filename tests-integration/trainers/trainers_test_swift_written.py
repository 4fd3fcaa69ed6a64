"""Run by `nox -s ms-swift`: the jobs that the census writes, on two CPU ranks."""

import pytest
from trainer_support import LONG_SUMS, write_lines
from written_jobs import BRIEF, SHARDED, assert_launches_as_priced

CASES = {"ddp": ({}, {}), "fsdp2": ({"fsdp": 2}, SHARDED), "sequence-parallel": ({"global_batch": 1}, {})}


@pytest.mark.parametrize("name", CASES)
def test_the_best_layout_peaks_as_the_search_said(tmp_path, name):
    options, variables = CASES[name]
    write_lines(tmp_path / "sums.jsonl", [{"query": question, "response": answer} for question, answer, _ in LONG_SUMS])
    more = f"{BRIEF}truncation_strategy: left\ndataloader_num_workers: 0\ncheck_model: false\n"
    options = options | {"search": True}
    report = assert_launches_as_priced(tmp_path, "ms-swift", "job.yaml", "sums.jsonl", more, variables, **options)
    assert report.settings["cp"] == 2 or name != "sequence-parallel"
