"""SimuMax's published runs of Megatron, written as jobs of Megatron-SWIFT."""

import json
from pathlib import Path

import pytest

from hp_census import census

FOLDER = Path(__file__).parents[1] / "census_accuracy"
RUNS = [
    run
    for line in (FOLDER / "layouts.jsonl").read_text().splitlines()
    if "simumax" in (run := json.loads(line))["name"]
]
KEYS = {"seq_len": "max_length", "global_batch": "global_batch_size", "batch_size": "micro_batch_size"}
KEYS |= {"tp": "tensor_model_parallel_size", "pp": "pipeline_model_parallel_size", "cp": "context_parallel_size"}
KEYS |= {"ep": "expert_model_parallel_size", "sequence_parallel": "sequence_parallel"}


@pytest.mark.exhaustive
@pytest.mark.parametrize("run", RUNS, ids=lambda run: run["name"])
def test_a_job_s_peak_is_near_the_published_one(run, tmp_path):
    model = json.loads((FOLDER / "models.json").read_text())[run["model"]]
    (tmp_path / "config.json").write_text(json.dumps(model.get("config", model)))
    job = {KEYS[name]: value for name, value in run["options"].items() if name in KEYS}
    (tmp_path / "job.json").write_text(json.dumps(job | {"model": str(tmp_path), "dataset": "text", "bf16": True}))
    report = census(tmp_path / "job.json", world_size=run["options"]["world_size"], remedy=False)
    assert report.unpriced == []
    assert 0.98 < report.peak_bytes / 2**30 / run["peak_gib"] < 1.1
