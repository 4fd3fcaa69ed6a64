"""Runs several of LLaMA-Factory's jobs in one process, since it is slow to start."""

import json
from pathlib import Path

from llamafactory.train.tuner import run_exp

for number, job in enumerate(json.loads(Path("jobs.json").read_text())):
    run_exp(job | {"output_dir": f"out-{number}"})
