"""Run by `nox -s llamafactory`."""

import json

import pytest
import torch
import trainer_support as support
import yaml
from trainer_support import SUMS, assert_fused, assert_same_logs, save_tiny_model, stock_and_fused, write_lines

from hp_census import census

JOB = {
    "model_name_or_path": "model", "do_train": True, "template": "qwen3_nothink", "dataset_dir": ".", "cutoff_len": 128,
    "output_dir": "out", "overwrite_output_dir": True, "max_steps": 3, "learning_rate": 3e-3, "logging_steps": 1,
    "per_device_train_batch_size": 2, "save_strategy": "no", "report_to": "none", "use_cpu": True,
}  # fmt: skip
COLUMNS = {"prompt": "instruction", "chosen": "output", "rejected": "worse"}


def write_data(folder, rows):
    lines = [dict(zip(COLUMNS.values(), row, strict=True), input="", tag=n % 2 == 0) for n, row in enumerate(rows)]
    write_lines(folder / "sums.jsonl", lines)
    pairs = {"file_name": "sums.jsonl", "ranking": True, "columns": COLUMNS}
    tagged = {"file_name": "sums.jsonl", "columns": {"prompt": "instruction", "response": "output", "kto_tag": "tag"}}
    info = {"sums": {"file_name": "sums.jsonl"}, "pairs": pairs, "tagged": tagged}
    (folder / "dataset_info.json").write_text(json.dumps(info))


@pytest.fixture
def train(tmp_path):
    def train(job, **variables):
        (tmp_path / "job.yaml").write_text(yaml.safe_dump(JOB | job))
        return stock_and_fused(["llamafactory-cli", "train", "job.yaml"], tmp_path, **variables)

    save_tiny_model(tmp_path / "model")
    write_data(tmp_path, SUMS)
    return train


def test_full_sft_on_two_ranks_with_accumulation_and_accuracy(train):
    job = {"stage": "sft", "finetuning_type": "full", "dataset": "sums", "gradient_accumulation_steps": 2}
    job |= {"val_size": 4, "eval_strategy": "steps", "eval_steps": 1, "compute_accuracy": True, "ddp_backend": "gloo"}
    stock, fused = train(job, FORCE_TORCHRUN="1", NPROC_PER_NODE="2")
    assert fused.reported.count("Replaced (") == fused.reported.count("Back ends:") == 1
    assert len(fused.ranks) == 2
    for (theirs,), (ours,) in zip(stock.ranks, fused.ranks, strict=True):
        assert_same_logs(theirs, ours, "eval_loss", "eval_accuracy")
        assert_fused(ours, passes=4, losses=2)  # Its checkpointing runs each of the two forwards again.


FULL = {"finetuning_type": "full"}
PAIRS = {"stage": "dpo", "dataset": "pairs", "per_device_train_batch_size": 1}
PRICED = {
    "lora": ({}, "none", 1),
    "lora-fused": ({"lora_target": "q_proj,v_proj"}, "fused", 1),
    "full-accumulating": (FULL | {"gradient_accumulation_steps": 2, "ddp_backend": "gloo"}, "none", 2),
    "qlora": ({"quantization_bit": 4, "upcast_layernorm": True}, "none", 1),
    "qlora-4": ({"quantization_bit": 4}, "fused", 1),
    "qlora-8-fused": ({"quantization_bit": 8}, "fused", 1),
    "full-fused": (FULL, "fused", 1),
    "no-checkpoints": (FULL | {"disable_gradient_checkpointing": True}, "none", 1),
    "copies": ({"additional_target": "embed_tokens,lm_head"}, "none", 1),
    "reward": (PAIRS | {"stage": "rm"}, "none", 1),
    "dpo": (FULL | PAIRS, "none", 1),
    "dpo-lora-fused": (PAIRS, "fused", 1),
    "simpo": (FULL | PAIRS | {"pref_loss": "simpo"}, "none", 1),
    "kto": ({"stage": "kto", "dataset": "tagged"}, "none", 1),
    "kto-fused": (FULL | {"stage": "kto", "dataset": "tagged"}, "fused", 1),
}


def write_long_job(folder, job):
    save_tiny_model(folder / "model", torch.bfloat16, **support.SIZES)
    write_data(folder, support.LONG_SUMS)
    job = JOB | {"dataset": "sums", "bf16": True, "cutoff_len": 255, "max_steps": 4} | job
    (folder / "job.yaml").write_text(yaml.safe_dump(job))


@pytest.mark.parametrize("name", PRICED)
def test_the_census_of_the_same_file_gives_its_peak(tmp_path, name):
    job, plan, ranks = PRICED[name]
    write_long_job(tmp_path, job)
    command = [*["hp-fuse"] * (plan == "fused"), "llamafactory-cli", "train", "job.yaml"]
    launch = {"FORCE_TORCHRUN": "1", "NPROC_PER_NODE": "2"} if ranks > 1 else {}
    real = support.run(command, tmp_path, "probe", PROBE_PEAKS="1", **launch)
    report = census(tmp_path / "job.yaml", device="cpu", plan=plan, world_size=ranks)
    support.assert_same_peak(report, [records[0] for records in real.ranks], name)


@pytest.mark.parametrize("name", ["lora", "qlora-4", "full-accumulating", "dpo"])
def test_the_census_with_an_accelerate_config_gives_the_peak_under_fsdp2(tmp_path, name):
    write_long_job(tmp_path, PRICED[name][0] | {"ddp_backend": "gloo"})
    sharding = {"fsdp_version": 2, "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP"}
    config = {"distributed_type": "FSDP", "num_processes": 2, "mixed_precision": "bf16", "fsdp_config": sharding}
    (tmp_path / "fsdp.yaml").write_text(yaml.safe_dump(config))
    command = support.torchrun(str(support.HERE / "llamafactory_fsdp.py"), "job.yaml")
    real = support.run(command, tmp_path, "probe", support.CENSUS_PATHS, PROBE_PEAKS="1")
    report = census(tmp_path / "job.yaml", accelerate=tmp_path / "fsdp.yaml", device="cpu")
    support.assert_same_peak(report, [records[0] for records in real.ranks], f"{name} under FSDP2")
