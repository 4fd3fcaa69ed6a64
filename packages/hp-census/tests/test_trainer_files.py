"""LLaMA-Factory's and ms-swift's files, with those of DeepSpeed and accelerate: each key is priced, harmless or listed.

The sessions of these trainers hold the figures to their real peaks.
"""

import json

import pytest
import yaml
from census_support import SMALL_MODELS

from hp_census import CensusError, census
from hp_census._inputs.job_file import Launch
from hp_census._inputs.locate import locate
from hp_census._inputs.zero import ZeroConfig

FACTORY = {"model_name_or_path": "model", "dataset": "chat", "do_train": True, "bf16": True, "cutoff_len": 64}
SWIFT = {"model": "model", "dataset": ["chat.jsonl"], "max_length": 64}
FULL = {"finetuning_type": "full"}
FSDP2 = {"fsdp_version": 2, "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP", "fsdp_reshard_after_forward": True}
ACCELERATE = {"distributed_type": "FSDP", "num_processes": 4, "mixed_precision": "bf16", "fsdp_config": FSDP2}
ZERO_3 = {"zero_optimization": {"stage": 3, "reduce_bucket_size": "auto"}, "bf16": {"enabled": "auto"}}
VISION = {"vision_config": {}}


@pytest.fixture
def write(tmp_path):
    """Writes a job beside a small Llama. `config` adds to the model's config, and `files` are written too."""

    def write(job, config=None, **files):
        (tmp_path / "model").mkdir(exist_ok=True)
        keys = {"model_type": "llama", **SMALL_MODELS["llama"], **(config or {})}
        for name, document in {"model/config.json": keys, **files}.items():
            (tmp_path / name).write_text(json.dumps(document))
        (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
        return str(tmp_path / "job.yaml")

    return write


@pytest.fixture
def read(write):
    def read(job, config=None, accelerate=None, deepspeed=None, **flags):
        job = job | ({"deepspeed": "ds.json"} if deepspeed else {})
        path = write(job, config, **{"ds.json": deepspeed, "accelerate.yaml": accelerate})
        return locate(path, flags, launch=Launch(accelerate=accelerate and "accelerate.yaml"))[1]

    return read


@pytest.mark.parametrize(
    ("job", "others", "expected"),
    [
        (
            {"model_name_or_path": "model", "stage": "sft"},
            {},
            {"seq_len": 2048, "batch_size": 8, "lora": 8, "lora_dropout": 0, "recompute": "full", "padded_from": 1},
        ),
        (SWIFT, {}, {"batch_size": 1, "micro_batches": 16, "lora": 8, "lora_dropout": 0.05, "dpo": False}),
        (SWIFT | {"ENV": {"NPROC_PER_NODE": 4, "NNODES": 2}}, {}, {"ranks": 8, "micro_batches": 2}),
        (SWIFT | {"beta": 0.1}, {}, {"dpo": True}),
        (SWIFT | {"tuner_type": "full"}, {"world_size": 2}, {"precision": "pure", "has_ddp_buckets": True}),
        (SWIFT, {"config": {"torch_dtype": "float32"}}, {"dtype": "float16", "fp32_frozen": True}),
        (SWIFT | {"padding_free": True, "attn_impl": "flash_attn"}, {}, {"padded_from": None}),
        (
            SWIFT | {"deepspeed": "zero2_offload"},
            {"world_size": 2},
            {"zero": 2, "offload": ("optimizer",), "zero_config": ZeroConfig(reduce_bucket_size=200_000_000)},
        ),
        (SWIFT | {"tuner_type": "full", "fsdp": "fsdp2"}, {"world_size": 8}, {"fsdp": 8, "precision": "mixed"}),
        (FACTORY, {}, {"precision": "mixed", "fp32_frozen": False}),
        (FACTORY, {"config": {"dtype": "float32"}}, {"precision": "mixed", "fp32_frozen": True}),
        (FACTORY | FULL | {"pure_bf16": True}, {"world_size": 1}, {"precision": "pure", "dtype": "bfloat16"}),
        (FACTORY | FULL | {"bf16": False}, {"world_size": 1}, {"precision": "pure", "dtype": "float32"}),
        (FACTORY | {"lora_target": "q_proj, v_proj", "lora_rank": "16"}, {}, {"lora_targets": ("q_proj", "v_proj")}),
        (FACTORY | {"stage": "dpo", "flash_attn": "fa2"}, {}, {"dpo": True, "padded_from": None}),
        (FACTORY | {"val_size": 0.1, "per_device_eval_batch_size": 8}, {}, {"batch_size": 8}),
        (
            FACTORY | {"gradient_accumulation_steps": 4},
            {"accelerate": ACCELERATE, "world_size": 16},
            {"fsdp": 16, "micro_batches": 4, "defers_reduction": True, "fp32_frozen": True, "reduced_in": "bfloat16"},
        ),
        (FACTORY | FULL | {"pure_bf16": True}, {"fsdp": 8}, {"defers_reduction": True, "precision": "mixed"}),
        (
            FACTORY | FULL,
            {"deepspeed": ZERO_3, "world_size": 8},
            {"zero": 3, "precision": "master", "zero_config": ZeroConfig(reduce_bucket_size=None)},
        ),
        (FACTORY, {"deepspeed": ZERO_3, "fsdp": 8}, {"zero": 0, "fsdp": 8}),
        (
            FACTORY,
            {
                "accelerate": {
                    "distributed_type": "DEEPSPEED",
                    "num_processes": 8,
                    "deepspeed_config": {"zero_stage": 1},
                }
            },
            {"zero": 1, "ranks": 8},
        ),
        (
            FACTORY | {"freeze_vision_tower": False, "image_max_pixels": 1024},
            {"config": VISION, "images": 2},
            {"freeze": ("projector",), "images": 2, "image_pixels": 1024},
        ),
    ],
)
def test_keys_and_defaults_that_are_priced(read, job, others, expected):
    found = read(job, **others)
    assert {name: getattr(found, name) for name in expected} == expected
    assert found.unpriced == ()


@pytest.mark.parametrize(
    ("job", "others", "entry"),
    [
        (FACTORY | {"a_key_of_next_year": 1}, {}, "a_key_of_next_year: 1"),
        (FACTORY | {"quantization_bit": 4, "quantization_method": "hqq"}, {}, "quantization_method: hqq"),
        (SWIFT | {"use_liger_kernel": True, "loss_scale": "my_plugin"}, {}, "use_liger_kernel: true"),
        (FACTORY | {"stage": "ppo"}, {}, "stage: ppo"),
        (FACTORY | {"neat_packing": True}, {}, "neat_packing: true"),
        (FACTORY | {"optim": "adafactor"}, {}, "optim: adafactor"),
        (FACTORY | {"include_for_metrics": ["inputs"]}, {}, "include_for_metrics"),
        (FACTORY | {"val_size": 0.1, "per_device_train_batch_size": 1}, {}, "per_device_eval_batch_size of 8"),
        (FACTORY | {"eval_dataset": "held", "predict_with_generate": True}, {}, "predict_with_generate"),
        (FACTORY | FULL, {}, "the number of ranks"),
        (FACTORY, {"deepspeed": ZERO_3}, "the number of ranks"),
        (FACTORY, {"deepspeed": ZERO_3 | {"compile": {"deepcompile": True}}, "world_size": 2}, "ds.json: compile"),
        (FACTORY, {"deepspeed": {"zero_optimization": {"stage": 0}}}, "DeepSpeed without ZeRO"),
        (FACTORY, {"accelerate": ACCELERATE | {"fsdp_config": FSDP2 | {"fsdp_version": 1}}}, "FSDP 1"),
        (FACTORY, {"accelerate": ACCELERATE | {"fsdp_config": {"fsdp_version": 2}}}, "the whole model is one unit"),
        (FACTORY, {"accelerate": ACCELERATE | {"mixed_precision": "fp8"}}, "accelerate.yaml: mixed_precision: fp8"),
        (FACTORY, {"config": VISION}, "the images in a sample"),
        (FACTORY, {"config": {"audio_config": {}}}, "the audio encoder"),
        (SWIFT, {"config": VISION, "images": 1}, "the size of an image"),
        (SWIFT | {"max_length": None}, {}, "the sequence length"),
        (SWIFT | {"rlhf_type": "ppo"}, {}, "rlhf_type: ppo"),
        (SWIFT | {"new_special_tokens": ["<a>", "gone.txt"]}, {}, "new_special_tokens"),
        (SWIFT | {"sequence_parallel_size": 2, "rlhf_type": "dpo"}, {}, "sequence_parallel_size: 2"),
    ],
)
def test_what_is_not_priced_is_listed(read, job, others, entry):
    (found,) = read(job, **others).unpriced
    assert entry in found


@pytest.mark.parametrize(("columns", "images", "listed"), [({}, 0, 0), ({"images": "pictures"}, 1, 1)])
def test_dataset_info_says_whether_there_are_images(write, columns, images, listed):
    path = write(FACTORY | {"dataset_dir": "."}, VISION, **{"dataset_info.json": {"chat": {"columns": columns}}})
    job = locate(path, {})[1]
    assert (job.images, len(job.unpriced)) == (images, listed)


@pytest.mark.parametrize(
    ("job", "others", "message"),
    [
        (FACTORY | {"cutoff_len": "long"}, {}, "job.yaml: cutoff_len must be a whole number"),
        (FACTORY | {"fp16": True}, {}, "bf16 and fp16 cannot both be true"),
        (FACTORY | {"do_train": False}, {}, "trains nothing"),
        ({"model_name_or_path": "model", "template": "qwen3"}, {}, "no training job"),
        (FACTORY | {"deepspeed": "gone.json"}, {}, "there is no DeepSpeed file 'gone.json'"),
        (FACTORY, {"deepspeed": {"zero_optimization": {"stage": 4}}}, "stage must be from 0 to 3"),
        (FACTORY, {"accelerate": {"num_processes": 2}}, "is no accelerate config"),
        (SWIFT, {"tp": 2}, "--tp is not priced for a file of ms-swift"),
    ],
)
def test_a_mistake_is_named(read, job, others, message):
    with pytest.raises(CensusError, match=message):
        read(job, **others)


def test_a_deepspeed_file_without_half_precision_trains_in_fp32(write, tmp_path):
    write({}, **{"ds.json": {"zero_optimization": {"stage": 2}}})
    assert locate("llama", {"plan": "none"}, launch=Launch(str(tmp_path / "ds.json")))[1].dtype == "float32"


def test_a_file_as_windows_saves_it(write, tmp_path):
    path = write(FACTORY | {"deepspeed": "ds.json"}, **{"ds.json": ZERO_3})
    clean = locate(path, {"world_size": 2})[1]
    lines = ["Model_Name_Or_Path: .\\model", "dataset: chat", 'BF16: "True"', 'cutoff_len: "64"', 'stage: " SFT "']
    text = "\r\n".join([*lines, "deepspeed: .\\ds.json"])
    (tmp_path / "job.yaml").write_bytes(text.encode("utf-8-sig"))
    (tmp_path / "ds.json").write_bytes(json.dumps(ZERO_3).replace("3", '"3"').encode("utf-16"))
    assert locate(path, {"world_size": 2})[1] == clean


def test_a_job_with_an_unpriced_key_is_not_said_to_fit(write):
    verdicts = [census(write(FACTORY | keys)).verdict for keys in ({}, {"use_unsloth": True})]
    assert verdicts == ["fits", "unknown"]


def test_lora_targets_that_stand_for_several_modules(write):
    plain, more = (
        census(write(SWIFT | {"target_modules": ["all-linear", *others]})) for others in ([], ["lm_head", "all-router"])
    )
    assert more.parameters - plain.parameters == 8 * (64 + 512)
    assert more.unpriced == ["LoRA on all-router, which names no linear layer"]


@pytest.mark.parametrize("launch", [{"deepspeed": "ds.json", "world_size": 2}, {"accelerate": "fsdp.yaml"}], ids=str)
def test_the_keys_of_a_remedy_give_the_peak_that_it_names(write, launch):
    job = FACTORY | FULL | {"disable_gradient_checkpointing": True, "gradient_accumulation_steps": 2}
    files, options = {"ds.json": ZERO_3, "fsdp.yaml": ACCELERATE}, {"device": "cuda", **launch}
    peak = census(write(job, **files), **options).peak_bytes
    remedy = census(write(job), memory=peak // 2, **options).remedy
    assert remedy["keys"]["disable_gradient_checkpointing"] is False
    changed = census(write(job | remedy["keys"]), **options | {"world_size": remedy["layout"]["world_size"]})
    assert changed.peak_bytes == remedy["peak_bytes"] <= peak // 2
    assert changed.settings["global_batch"] == 8 * 2 * changed.settings["world_size"]


def test_fit_keeps_the_accumulation_of_the_file(write):
    path = write(FACTORY | FULL | {"gradient_accumulation_steps": 2}, **{"fsdp.yaml": ACCELERATE})
    options = {"accelerate": "fsdp.yaml", "device": "cuda"}
    peak = census(path, batch_size=11, **options).peak_bytes
    assert census(path, fit="batch-size", memory=peak + 1, **options).fit["value"] == 11
    found = census(path, fit="devices", memory=peak, batch_size=11, **options)
    assert (found.fit["value"], found.settings["micro_batches"]) == (5, 2)
    assert census(path, fit="devices", zero=2).verdict == "fits"  # The number of ranks is no longer unknown.
    with pytest.raises(CensusError, match="--fit devices needs a job that shards"):
        census(path, fit="devices")


@pytest.mark.parametrize(
    ("job", "model_type", "flags", "plan"),
    [
        (SWIFT, "qwen3", {}, "vendor"),
        (SWIFT, "llama", {}, "none"),
        (SWIFT, "qwen3", {"device": "h100"}, "none"),
        (SWIFT, "qwen3", {"plan": "none"}, "none"),
        (SWIFT | {"enable_npu_model_patch": "False"}, "qwen3", {}, "none"),
        (FACTORY, "qwen3", {}, "none"),
        (FACTORY | {"use_v1_kernels": True}, "llama", {}, "vendor"),
    ],
)
def test_a_trainers_own_patches_are_priced_where_it_applies_them(read, job, model_type, flags, plan):
    found = read(job, {"model_type": model_type}, **flags)
    assert found.plan.name == plan
    assert not [entry for entry in found.unpriced if "kernels" in entry or "patch" in entry]
