"""Jobs that go on from a stored adapter."""

import json

import pytest
from census_support import SMALL_MODELS

from hp_census import CensusError
from hp_census._inputs.locate import locate
from hp_census._inputs.unpriced import may_lower

STORED = {"peft_type": "LORA", "r": 64, "target_modules": ["up_proj"], "lora_dropout": 0.1, "rank_pattern": {}}
FACTORY = {"model_name_or_path": "model", "dataset": "chat", "bf16": True, "adapter_name_or_path": "first,stored"}
SWIFT = {"model": "model", "dataset": ["chat.jsonl"], "max_length": 64, "ENV": {"ASCEND_RT_VISIBLE_DEVICES": "0"}}
VERL = {
    "data": {"train_files": "a.parquet"},
    "model": {"path": "model", "lora_rank": 8, "lora_adapter_path": "stored"},
    "engine": {"strategy": "fsdp2"},
    "trainer": {"n_gpus_per_node": 2},
}
RESUMED = SWIFT | {"resume_from_checkpoint": "stored"}
JOBS = [FACTORY, SWIFT | {"adapters": ["stored"]}, RESUMED | {"resume_only_model": True}, VERL]


@pytest.fixture
def read(tmp_path):
    def read(job, adapter, folder="stored", **flags):
        files = {"job.json": job, "model/config.json": {"model_type": "llama", **SMALL_MODELS["llama"]}}
        for name, document in (files | ({f"{folder}/adapter_config.json": adapter} if adapter else {})).items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(json.dumps(document))
        return locate(str(tmp_path / "job.json"), flags)[1]

    return read


@pytest.mark.parametrize("keys", JOBS)
def test_the_adapter_s_settings_replace_the_job_s(read, keys):
    job = read(keys, STORED | {"use_dora": True, "modules_to_save": ["lm_head"]}, world_size=1)
    assert (job.lora, job.lora_targets, job.lora_dropout) == (64, ("up_proj",), 0.1)
    assert (job.dora, job.modules_to_save, job.unpriced) == (True, ("lm_head",), ())


@pytest.mark.parametrize("keys", JOBS)
@pytest.mark.parametrize(
    "adapter", [None, STORED | {"rank_pattern": {"up_proj": 4}}, STORED | {"target_modules": ".*_proj"}]
)
def test_any_other_is_listed_until_flags_describe_it(read, keys, adapter):
    unpriced = read(keys, adapter).unpriced
    assert ["adapter_config.json" in item for item in unpriced] == [True]
    assert may_lower(unpriced)
    assert read(keys, adapter, lora=4, lora_targets="all").unpriced == ()


def test_the_trainer_still_switches_dropout_off(read):
    assert read(FACTORY | {"stage": "dpo"}, STORED).lora_dropout == 0


def test_a_job_that_resumes_its_own_run_needs_no_adapter(read):
    assert read(RESUMED, None).unpriced == ()


def test_a_new_adapter_has_the_job_s_rank(read):
    job = read(FACTORY | {"create_new_adapter": True}, STORED)
    assert job.lora == 8
    assert "adapter_name_or_path" in job.unpriced[0]


@pytest.mark.parametrize(
    "keys",
    [
        {"model_name_or_path": "model", "dataset_name": "chats", "nproc_per_node": 1},
        VERL | {"model": {"path": "model"}},
    ],
)
def test_an_adapter_in_the_model_s_folder_is_listed(read, keys):
    assert "the adapter in the model's folder" in read(keys, STORED, folder="model").unpriced[0]


def test_a_bad_rank_is_named(read):
    with pytest.raises(CensusError, match=r"adapter_config\.json: r must"):
        read(FACTORY, STORED | {"r": "many"})
