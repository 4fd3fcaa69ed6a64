"""The sweep tool, on one model type of each outcome."""

import subprocess
import sys
from pathlib import Path


def test_each_type_gets_an_outcome_and_too_few_priced_is_a_failure():
    command = [sys.executable, "-m", "tools.census_sweep", "llama", "jetmoe", "reformer", "--seq-len", "8"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1], timeout=600)
    lines = done.stdout.splitlines()
    assert [line.split()[1] for line in lines[:3]] == ["priced", "refused", "unbuilt"]
    assert lines[-1] == "3 types, 2 build from their default config: 1 priced, 1 refused with a reason, 0 failed"
    assert done.returncode == 1
