"""The jobs that the census writes for a fused model: `hp-fuse` and its budget are in the command and in the price."""

import json
import shlex
from pathlib import Path

import pytest
from census_support import SMALL_MODELS

from hp_census import census

SCRIPT = "NPROC_PER_NODE=2 {}swift sft --model model --dataset d --tuner_type full --max_length 512{}\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model").mkdir()
    config = {"model_type": "qwen3", **SMALL_MODELS["llama"], "num_hidden_layers": 2, "dtype": "bfloat16"}
    Path("model/config.json").write_text(json.dumps(config))


def test_a_script_gains_hp_fuse_in_place_of_the_trainers_patches_and_loses_it_again():
    Path("run.sh").write_text(SCRIPT.format("", ""))
    report = census("run.sh", activation_budget="1MiB", write="fused.sh")
    assert Path("fused.sh").read_text() == SCRIPT.format(
        "hp-fuse --activation-budget 1MiB ", " --enable_npu_model_patch false"
    )
    assert census("fused.sh").peak_bytes == report.peak_bytes
    census("fused.sh", plan="none", write="stock.sh")
    assert Path("stock.sh").read_text() == SCRIPT.format("", " --enable_npu_model_patch false")


@pytest.mark.exhaustive
def test_hp_fuse_goes_after_a_word_of_the_shell():
    Path("run.sh").write_text(SCRIPT.format("exec ", ""))
    census("run.sh", plan="fused", write="fused.sh")
    assert "exec hp-fuse swift" in Path("fused.sh").read_text()


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("trainer", "name"), [("llamafactory", "job.yaml"), ("ms-swift", "job.json"), ("torchrun", "job.sh")]
)
def test_a_search_within_a_given_memory_writes_its_budget_as_a_size(trainer, name):
    job = {"trainer": trainer, "seq_len": 512, "batch_size": 1, "recompute": "full", "speed": {"launch_us": 0}}
    memory = 2 * census("model", **job).peak_bytes
    report = census("model", **job, memory=memory, search=True, write=name)
    assert isinstance(report.settings["activation_budget"], int)
    assert "--activation-budget" in shlex.split(
        Path(name).read_text() if name == "job.sh" else report.written["command"]
    )
    again = census(name)
    assert (again.peak_bytes, again.kept, again.verdict) == (report.peak_bytes, report.kept, "fits")


@pytest.mark.exhaustive
def test_a_job_that_fits_in_no_other_way_gets_hp_fuse_before_more_devices():
    keys = "model_name_or_path: model\ndataset: d\nbf16: true\nper_device_train_batch_size: 1\ncutoff_len: 512\n"
    Path("job.yaml").write_text(keys)
    config = json.loads(Path("model/config.json").read_text()) | {"vocab_size": 8192}
    Path("model/config.json").write_text(json.dumps(config))
    memory = census("job.yaml").peak_bytes
    report = census("job.yaml", memory=memory, write="new.yaml")
    assert " hp-fuse " in report.written["command"]
    assert "launch with hp-fuse" in str(report)
    assert census("new.yaml").peak_bytes == report.remedy["peak_bytes"]


def test_the_example_that_is_written_is_the_one_in_the_docs():
    """The package holds a copy, since its source archive can hold no file from outside its folder."""
    report = census("model", trainer="torchrun", seq_len=8, plan="none", write="job.sh")
    example = Path(__file__).parents[1] / "docs" / "examples" / "fsdp2.py"
    assert Path(report.written["files"][1]).read_text() == example.read_text(), "copy it to hp_census/_write/templates"
