"""Run by `nox -s trl-full`: the jobs that the census writes, on two CPU ranks."""

import pytest
from trainer_support import LONG_SUMS, write_lines
from written_jobs import BRIEF, SHARDED, assert_launches_as_priced

ZERO_3 = {"zero": 3, "plan": "none", "dtype": "float32"}
CASES = {"ddp": ({}, {}), "zero-3": (ZERO_3, {"PROBE_ZERO": "1"}), "fsdp2": ({"fsdp": 2}, SHARDED)}


@pytest.mark.parametrize("name", CASES)
def test_the_best_layout_peaks_as_the_search_said(tmp_path, name):
    options, variables = CASES[name]
    (tmp_path / "sums").mkdir()
    rows = [{"prompt": question, "completion": answer} for question, answer, _ in LONG_SUMS]
    write_lines(tmp_path / "sums" / "train.jsonl", rows)
    assert_launches_as_priced(tmp_path, "trl", "job.yaml", "sums", BRIEF, variables, search=True, **options)
