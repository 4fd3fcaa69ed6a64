"""The loss on two real gloo ranks that share the head, by tensor parallelism or FSDP."""

import json
import subprocess
import sys

import head_ranks
import pytest
import torch
from test_ranks import host_environment

from hp_ops.layers import head_loss


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    folder, command = tmp_path_factory.mktemp("ranks"), [sys.executable, head_ranks.__file__]
    ranks = [subprocess.Popen([*command, str(rank), folder], env=host_environment()) for rank in (0, 1)]
    try:
        assert [rank.wait(timeout=600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in (0, 1)]


@pytest.mark.parametrize("check", head_ranks.CHECKS)
def test_two_ranks_match_one(failures, check):
    for rank in failures:
        if rank[check] is not None:
            pytest.fail(rank[check], pytrace=False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reduction": "none"}, "reduction must be"),
        ({"predict": True}, "predict must be"),
        ({"classes": 9}, "together"),
    ],
)
def test_wrong_options(options, message):
    with pytest.raises(ValueError, match=message):
        head_loss(torch.ones(2, 4), torch.ones(3, 4), torch.tensor([0, 1]), **options)
