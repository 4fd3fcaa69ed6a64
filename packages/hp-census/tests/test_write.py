"""`--trainer` and `--write`: a written job is the one that was priced. The trainers' sessions launch such jobs."""

import json
import os
from pathlib import Path

import pytest
from census_support import SMALL_MODELS

from hp_census import CensusError, census
from hp_census._cli import _parser, main

JOB = {"plan": "none", "world_size": 2, "global_batch": 4, "seq_len": 128}
FACTORY = "model_name_or_path: model\ndataset: d\nfinetuning_type: full  # all\nbf16: true\ncutoff_len: 16\n"
FACTORY += "per_device_train_batch_size: 1\n"
slow = pytest.mark.exhaustive


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, model_type in (("model", "llama"), ("moe", "qwen3_moe")):
        Path(name).mkdir()
        config = {"model_type": model_type, **SMALL_MODELS[model_type], "num_hidden_layers": 2, "dtype": "bfloat16"}
        Path(name, "config.json").write_text(json.dumps(config))


def keywords(flags):
    parsed, defaults = (vars(_parser().parse_args(["model", *each])) for each in (flags, []))
    return {name: value for name, value in parsed.items() if value != defaults[name]}


@pytest.mark.parametrize(
    ("trainer", "name"),
    [
        ("llamafactory", "job.yaml"),
        pytest.param("ms-swift", "job.json", marks=slow),
        pytest.param("trl", "job.sh", marks=slow),
        pytest.param("torchrun", "job.sh", marks=slow),
        pytest.param("hyperparallel", "job.yaml", marks=slow),
    ],
)
def test_the_written_job_alone_is_priced_as_the_search_said(trainer, name):
    job = JOB | {"trainer": trainer, "device": "910b4", "batch_size": 1}
    memory = census("model", **job, recompute="none", remedy=False).peak_bytes
    report = census("model", **job, memory=memory, search=True, write=name)
    again = census(name)
    assert again.peak_bytes == report.peak_bytes == report.search[0]["peak_bytes"] == report.written["peak_bytes"]
    assert (again.verdict, again.capacity_bytes, again.cost) == ("fits", memory, report.cost)
    assert sorted(report.written["files"]) == sorted(set(os.listdir()) - {"model", "moe"})
    for shown in (str(report), report.to_html()):
        assert "Fill in first" in shown
    assert str(report).endswith(report.written["command"])


@slow
def test_each_listed_layout_of_a_file_is_priced_again_by_its_flags():
    Path("job.yaml").write_text(FACTORY)
    report = census("job.yaml", world_size=4, search=True)
    assert {entry.get("sharding", "")[:4] for entry in report.tried} == {"", "ZeRO", "FSDP"}
    for entry in report.search:
        assert census("job.yaml", **{"world_size": 4} | keywords(entry["flags"])).peak_bytes == entry["peak_bytes"]


def test_a_remedy_shards_the_users_file_and_changes_nothing_else():
    Path("job.yaml").write_text(FACTORY)
    memory = census("job.yaml", world_size=4).peak_bytes
    report = census("job.yaml", world_size=4, memory=memory, write="new.yaml")
    assert (report.verdict, report.remedy["layout"]["world_size"]) == ("does_not_fit", 4)
    assert report.remedy["sharding"] in str(report)
    assert FACTORY in Path("new.yaml").read_text()
    assert Path("job.yaml").read_text() == FACTORY
    again = census("new.yaml")
    assert (again.verdict, again.peak_bytes) == ("fits", report.remedy["peak_bytes"])


@slow
def test_ms_swift_splits_a_sequence_that_is_too_long_for_one_rank():
    job = JOB | {"trainer": "ms-swift", "seq_len": 1024, "global_batch": 2}
    report = census("model", **job, memory=census("model", **job).peak_bytes, write="job.yaml")
    assert "sequence_parallel_size: 2" in Path("job.yaml").read_text()
    assert census("job.yaml").peak_bytes == report.remedy["peak_bytes"]


@slow
def test_a_search_adds_to_a_train_yaml_what_its_layouts_need():
    Path("train.yaml").write_text("model: {config_path: moe}\ntraining: {global_batch_size: 1}\ndata: {seq_len: 256}\n")
    report = census("train.yaml", world_size=2, tp=1, pp=1, search=True, write="new.yaml")
    assert {(each["layout"]["cp"], each["layout"]["ep"]) for each in report.tried} == {(2, 1), (2, 2)}
    assert any("--loss-chunk" in each["flags"] for each in report.tried)
    again = census("new.yaml")
    assert (again.peak_bytes, again.unpriced) == (report.peak_bytes, [])


@pytest.mark.parametrize("cp", [1, pytest.param(2, marks=slow)])
def test_without_a_trainer_each_layout_names_those_that_run_it_within_its_figure(cp):
    job = JOB | {"batch_size": 1, "tp": 1, "pp": 1, "cp": cp, "optimizer_kernel": "fused"}
    report = census("model", **job, search=True)
    assert ("torchrun" in report.search[0]["trainers"]) == (cp == 1)  # It splits only a fused model.
    for entry in report.search:
        for shown in (str(report), report.to_html()):
            assert f"trainers that run it: {', '.join(entry['trainers']) or 'none'}" in shown
        for trainer in entry["trainers"]:
            theirs = census("model", **job | keywords(entry["flags"]), trainer=trainer)
            assert theirs.peak_bytes <= 1.01 * entry["peak_bytes"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["job.yaml", "--write", "job.yaml"], "job.yaml exists"),
        (["job.yaml", "--write", "new.yaml", "--world-size", "2", "--zero", "3"], "new.deepspeed.json exists"),
        (["job.yaml", "--write", "nowhere/new.yaml"], "no folder nowhere"),
        (["job.yaml", "--write", "new.json"], "ends in .yaml"),
        (["job.yaml", "--trainer", "trl"], "is a job of llamafactory"),
        (["job.yaml", "--write", "new.yaml", "--memory", "8KiB", "--fit", "seq-len"], "nothing was written"),
        (["model", "--plan", "none", "--write", "new.yaml"], "needs --trainer"),
        (["job.yaml", "--write", ""], "needs the name of a file"),
        (["job.yaml", "--overwrite"], "goes with --write"),
        (["job.yaml", "--write", "a.yaml", "--html", "a.deepspeed.json"], "named as a launcher file"),
        (["job.yaml", "--write", "~no-such-user/a.yaml", "--html", "a.html"], "no folder"),
    ],
)
def test_a_refusal_is_one_line_and_leaves_the_folder_as_it_was(arguments, message, capsys):
    files = {"job.yaml": FACTORY, "new.deepspeed.json": "{}"}
    for name, text in files.items():
        Path(name).write_text(text)
    assert main(arguments) == 2
    assert message in capsys.readouterr().err
    assert {path.name: path.read_text() for path in Path().iterdir() if path.is_file()} == files


def test_overwrite_replaces_the_file_and_keeps_its_permissions():
    Path("job.yaml").write_text(FACTORY)
    Path("job.yaml").chmod(0o600)
    census("job.yaml", batch_size=2, world_size=2, write=Path("job.yaml"), overwrite=True)
    assert Path("job.yaml").read_text().endswith(FACTORY.replace("size: 1", "size: 2"))
    assert Path("job.yaml").stat().st_mode & 0o777 == 0o600


def test_a_global_batch_that_changes_is_stated():
    Path("job.yaml").write_text(f"# hp-census: --world-size 2\n{FACTORY}")
    assert census("job.yaml", world_size=4, write="new.yaml").notes[0].startswith("the global batch was 2 and is now 4")


@slow
def test_a_train_yaml_gets_the_global_batch_that_was_priced():
    Path("train.yaml").write_text("model: {config_path: model}\ntraining: {global_batch_size: 3}\ndata: {seq_len: 8}\n")
    report = census("train.yaml", world_size=2, write="new.yaml")
    assert "global_batch_size: 4" in Path("new.yaml").read_text()
    assert report.notes[0].startswith("the global batch was 3 and is now 4")


@slow
def test_a_job_with_an_unpriced_key_that_is_too_large_is_written_only_on_request():
    Path("job.yaml").write_text(f"{FACTORY}use_unsloth: true\n")
    with pytest.raises(CensusError, match="gets no remedy"):
        census("job.yaml", memory="8KiB", write="new.yaml")
    assert census("job.yaml", memory="8KiB", write="new.yaml", remedy=False).written["files"] == ["new.yaml"]


def test_a_module_has_no_trainer():
    import torch

    with pytest.raises(CensusError, match="cannot go with a module"):
        census(torch.nn.Linear(2, 2), torch.ones(2), trainer="trl")
