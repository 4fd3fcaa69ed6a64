"""Run by `nox -s llamafactory`: the jobs that the census writes, on two CPU ranks."""

import pytest
from trainer_support import LONG_SUMS
from trainers_test_llamafactory import write_data
from written_jobs import BRIEF, SHARDED, assert_launches_as_priced


@pytest.mark.parametrize(("options", "variables"), [({}, {}), ({"fsdp": 2}, SHARDED)], ids=["ddp", "fsdp2"])
def test_the_best_layout_peaks_as_the_search_said(tmp_path, options, variables):
    write_data(tmp_path, LONG_SUMS)
    more = f"{BRIEF}dataset_dir: .\n"
    options = options | {"search": True, "seq_len": 255}
    assert_launches_as_priced(tmp_path, "llamafactory", "job.yaml", "sums", more, variables, **options)
