"""Run by `nox -s llamafactory`."""

import json

import pytest
import trainer_support as support
import yaml
from trainer_support import HERE, WORDY_SUMS, assert_fused, assert_head_is_ours, assert_same_logs, stock_and_fused
from trainers_test_llamafactory import JOB, write_data

DPO = JOB | {"stage": "dpo", "dataset": "pairs", "cutoff_len": 256, "per_device_train_batch_size": 4}
DPO |= {"learning_rate": 1e-3}
KTO = DPO | {"stage": "kto", "dataset": "tagged", "per_device_train_batch_size": 8}
EVALUATION = {"val_size": 4, "eval_strategy": "steps", "eval_steps": 3}
# Each job, and the calls of our operator in its step.
JOBS = {
    "DPO with LoRA": (DPO | EVALUATION | {"finetuning_type": "lora", "pref_ftx": 0.1}, 2),
    "full ORPO": (DPO | {"finetuning_type": "full", "pref_loss": "orpo"}, 1),
    "full KTO": (KTO | {"finetuning_type": "full"}, 4),
}
LENGTH_DESENSITISED = DPO | {"finetuning_type": "lora", "ld_alpha": 0.5, "per_device_train_batch_size": 1}


def write_inputs(folder):
    support.save_tiny_model(folder / "model", classes=support.CLASSES)
    write_data(folder, WORDY_SUMS)
    rows = [{"instruction": row[0], "output": row[1 + n % 2], "tag": n % 2 == 0} for n, row in enumerate(WORDY_SUMS)]
    support.write_lines(folder / "tagged.jsonl", rows)
    info = json.loads((folder / "dataset_info.json").read_text())
    info["tagged"] = {
        "file_name": "tagged.jsonl",
        "columns": {"prompt": "instruction", "response": "output", "kto_tag": "tag"},
    }
    (folder / "dataset_info.json").write_text(json.dumps(info))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    write_inputs(folder := tmp_path_factory.mktemp("preferences"))
    (folder / "jobs.json").write_text(json.dumps([*(job for job, _ in JOBS.values()), LENGTH_DESENSITISED]))
    return stock_and_fused(["python", str(HERE / "llamafactory_jobs.py")], folder, PROBE_PEAKS="1")


@pytest.mark.parametrize("name", JOBS)
def test_a_job_trains_as_stock_with_our_head(runs, name):
    stock, fused = (run.ranks[0][list(JOBS).index(name)] for run in runs)
    assert_same_logs(stock, fused, "rewards/margins", "logits/chosen", "logits/rejected")
    assert_head_is_ours(stock, fused, JOBS[name][1])


def test_the_layers_stay_fused_and_no_logits_are_read(runs):
    assert_fused(runs[1].ranks[0][0], passes=3, losses=0)
    assert "reads the logits" not in runs[1].reported


def test_an_option_that_we_lack_leaves_the_policy_to_the_trainer(runs):
    stock, fused = (run.ranks[0][-1] for run in runs)
    assert_same_logs(stock, fused, "rewards/margins")
    assert fused["operators"]["linear_log_probs_forward"] == 1
    assert "DPO head stays in calls with ld_alpha" in runs[1].reported


def test_full_dpo_on_two_ranks_with_fsdp2(tmp_path):
    write_inputs(tmp_path)
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(DPO | {"finetuning_type": "full", "ddp_backend": "gloo"}))
    command = support.torchrun(str(HERE / "llamafactory_fsdp.py"), "job.yaml")
    stock, fused = stock_and_fused(command, tmp_path, paths=support.CENSUS_PATHS, PROBE_PEAKS="1")
    assert len(fused.ranks) == 2
    for (theirs,), (ours,) in zip(stock.ranks, fused.ranks, strict=True):
        assert_same_logs(theirs, ours, "rewards/margins", "logits/chosen")
        assert_head_is_ours(theirs, ours, calls=2)
