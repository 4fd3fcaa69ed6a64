"""Reading the flags and the launch command that a job's file records."""

from pathlib import Path

import pytest

from hp_census import CensusError
from hp_census._inputs.record import read_record


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("line", ["--trust-remote-code true", "--write other.yaml", "--plan", "--device 'cpu"])
def test_a_record_can_only_describe_the_job(line):
    Path("job.yaml").write_text(f"# hp-census: {line}\nmodel: model\n")
    with pytest.raises(CensusError, match="its line for hp-census"):
        read_record("job.yaml", {})


def test_a_flag_cancels_the_recorded_ones_that_contradict_it():
    Path("job.yaml").write_text("# hp-census: --plan fused --activation-budget auto --memory 9GiB --world-size 2\n")
    assert read_record("job.yaml", {"plan": "none", "device": "910b4"}) == {"world_size": "2"}
    assert read_record("job.yaml", {"fsdp": 4}) == {"plan": "fused", "activation_budget": "auto", "memory": "9GiB"}


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("NPROC_PER_NODE=4 NNODES=2 llamafactory-cli train a.yaml", {"world_size": 8}),
        ("ASCEND_RT_VISIBLE_DEVICES=0,1 hp-fuse lmf train a.yaml", {"world_size": 2, "plan": "fused"}),
        ("llamafactory-cli train a.yaml", {}),
        ("hp-fuse --activation-budget 2GiB swift sft a.yaml", {"plan": "fused", "activation_budget": "2GiB"}),
        ("swift rlhf a.yaml", {"objective": "dpo"}),
        ("trl kto --config a.yaml", {"objective": "kto"}),
    ],
)
def test_an_edited_launch_is_the_one_that_is_priced(command, flags):
    Path("job.yaml").write_bytes(f"\ufeff# hp-census launch: {command}\r\nmodel: model\r\n".encode())
    assert read_record("job.yaml", {}) == flags


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("llamafactory-cli train job.yaml cutoff_len=8192", "launch has 'cutoff_len'"),
        ("NPROC_PER_NODE=2 swift sft job.yaml", "launch has 'NPROC_PER_NODE'"),
        ("accelerate launch --mixed_precision no src/train.py job.yaml", "launch has '(distributed_type|mixed_)"),
        ("hp-fuse --skip loss lmf train job.yaml", "launch has .hp-fuse --skip"),
        ("NPROC_PER_NODE=$(touch ran) lmf train job.yaml", "--world-size depends on"),
        ("sbatch run.sh", "job.yaml's launch, line 1: what 'sbatch' runs is not read"),
    ],
)
def test_a_launch_that_no_flags_describe_is_refused(command, message):
    Path("job.yaml").write_text(f"# hp-census launch: {command}\nmodel: model\n")
    with pytest.raises(CensusError, match=message):
        read_record("job.yaml", {})
    assert not Path("ran").exists()
