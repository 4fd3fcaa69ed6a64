"""Quantized bases. tests-integration/qlora_test_bitsandbytes.py holds their peaks to real runs."""

import json

import pytest
import yaml
from census_support import SMALL_MODELS, small_census

from hp_census import CensusError, census
from hp_census._census import from_config

FACTORY = {"model_name_or_path": "config.json", "dataset": "chat", "bf16": True, "cutoff_len": 16}
SWIFT = {"model": "config.json", "dataset": "chat", "max_length": 16}
BNB = {"quant_method": "bnb", "quant_bits": 4}
ONE_LAYER = {"num_hidden_layers": 1}
QUANTIZED_VALUES = 64 * (64 + 32 + 32 + 64 + 3 * 160)  # In a layer of the small Llama.


@pytest.fixture
def write(tmp_path):
    def write(job=None, checkpoint=None):
        keys = {"model_type": "llama", **SMALL_MODELS["llama"], **ONE_LAYER, "quantization_config": checkpoint}
        (path := tmp_path / "config.json").write_text(json.dumps(keys))
        if job is not None:
            (path := tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
        return str(path)

    return write


def job_of(path, **flags):
    return from_config(path, {"plan": "none", **flags}, {}, False, lambda stage: None)[1]


def priced(model_type="llama", **options):
    return small_census(model_type, ONE_LAYER, **{"lora": 4, "seq_len": 8, "dtype": "bfloat16", **options})


@pytest.mark.parametrize(
    ("job", "quantize", "details"),
    [
        (FACTORY | {"quantization_bit": 4}, "nf4", {"double_quant": True, "has_float_storage": True}),
        (
            FACTORY | {"quantization_bit": "4", "quantization_type": "fp4", "double_quantization": False},
            "fp4",
            {"double_quant": False},
        ),
        (
            FACTORY | {"quantization_bit": 8, "upcast_layernorm": True},
            "int8",
            {"fp32_norms": True, "is_reentrant": True},
        ),
        (FACTORY | {"quantization_method": "hqq"}, "none", {}),
        (SWIFT | BNB, "nf4", {"double_quant": True, "has_float_storage": False, "compute_dtype": None}),
        (SWIFT | BNB | {"torch_dtype": "float16"}, "nf4", {"compute_dtype": "float32"}),
        (SWIFT | BNB | {"bnb_4bit_quant_storage": "bfloat16"}, "nf4", {"has_float_storage": True}),
        (SWIFT | BNB | {"quant_bits": 8, "ENV": {"NPROC_PER_NODE": 2}}, "int8", {"is_reentrant": False}),
    ],
    ids=str,
)
def test_a_trainer_s_keys_are_read(write, job, quantize, details):
    read = job_of(write(job))
    assert (read.quantize, read.unpriced) == (quantize, ())
    assert details.items() <= (vars(read) | read.quantization._asdict()).items()


@pytest.mark.parametrize(
    ("job", "checkpoint", "flags", "words"),
    [
        (FACTORY | {"quantization_bit": 4, "quantization_method": "hqq"}, None, {}, "hqq"),
        (FACTORY | {"quantization_bit": 4, "finetuning_type": "full"}, None, {"world_size": 1}, "only with LoRA"),
        (SWIFT | {"quant_method": "eetq"}, None, {}, "eetq"),
        (SWIFT, {"quant_method": "compressed-tensors"}, {}, "quantization_config"),
        (SWIFT, {"quant_method": "gptq", "dynamic": {"-:.*attn.*": {}}}, {}, "dynamic"),
        (SWIFT, {"quant_method": "fp8"}, {"device": "h100"}, "quantization_config"),
        (None, {"quant_method": "awq"}, {}, "--lora RANK"),
    ],
    ids=str,
)
def test_any_other_quantization_is_listed(write, job, checkpoint, flags, words):
    read = job_of(write(job, checkpoint), **flags)
    assert read.quantize == "none"
    assert [words in entry for entry in read.unpriced] == [True]


@pytest.mark.parametrize("method", ["fp8", "mxfp4"])
def test_what_transformers_dequantizes_is_priced_so_and_firmly(write, method):
    jobs = [job_of(write(None, {"quant_method": method}))]
    jobs.append(job_of(write(FACTORY | {"quantization_bit": 4}, {"quant_method": method}), device="h100"))
    for job in jobs:
        assert (job.quantize, job.unpriced) == ("none", ())
        assert "priced dequantized" in job.notes[-1]


def test_a_checkpoint_s_method_replaces_the_file_s_and_a_flag_replaces_both(write):
    path = write(FACTORY | {"quantization_bit": 4}, {"quant_method": "gptq", "bits": 8, "group_size": -1})
    job = job_of(path)
    assert (job.quantize, job.quantization.bits, job.quantization.group_size) == ("gptq", 8, -1)
    assert [job_of(path, quantize=each).quantize for each in ("none", "int8")] == ["none", "int8"]


@pytest.mark.parametrize(
    ("job", "checkpoint", "flags", "words"),
    [
        (None, None, {"quantize": "nf4"}, "--quantize needs --lora"),
        (None, None, {"quantize": "nf4", "lora": 4, "tp": 2}, "not priced with --tp"),
        (FACTORY | {"quantization_bit": 3}, None, {}, "quantization_bit must be 4 or 8"),
        (SWIFT | {"quant_method": "bnb"}, None, {}, "quant_bits must be 4 or 8"),
        (SWIFT, {"quant_method": "awq", "bits": "four"}, {}, "quantization_config.bits"),
        (SWIFT, {"quant_method": "awq", "modules_to_not_convert": "mlp"}, {}, "must be a list"),
        (SWIFT, {"quant_method": "awq", "modules_to_not_convert": ["("]}, {"plan": "none"}, "faulty pattern"),
    ],
    ids=str,
)
def test_a_mistake_is_named(write, job, checkpoint, flags, words):
    with pytest.raises(CensusError, match=words):
        census(write(job, checkpoint), **flags)


def test_an_awq_checkpoint_has_its_files_size_and_saves_dequantized_weights_off_a_gpu(write):
    path = write(None, {"quant_method": "awq", "bits": 4, "group_size": 32, "modules_to_not_convert": ["k_proj"]})
    options = {"lora": 4, "seq_len": 8, "plan": "none"}
    plain, on_npu = (census(path, **options, quantize=each) for each in ("none", None))
    values = QUANTIZED_VALUES - 64 * 32
    assert plain.parameter_bytes - on_npu.parameter_bytes == 2 * values - values // 2 - values // 32 * 2.5
    assert (on_npu.verdict, on_npu.parameters) == ("fits", plain.parameters)
    assert "awq base" in str(on_npu)
    needing_gradients = QUANTIZED_VALUES - 64 * (64 + 32 + 32)  # The first layer's input needs none.
    assert on_npu.saved_bytes - plain.saved_bytes == 2 * needing_gradients


@pytest.mark.exhaustive
def test_fsdp_shards_packed_weights_only_in_a_float_storage(write):
    jobs = [SWIFT | BNB | {"fsdp": "fsdp2", "bnb_4bit_quant_storage": each} for each in ("uint8", "bfloat16")]
    whole, sharded = (census(write(job), world_size=4, device="h100") for job in jobs)
    assert whole.unpriced == sharded.unpriced == []
    assert sharded.parameter_bytes - whole.parameter_bytes == QUANTIZED_VALUES // 2 // 4
    unsharded = whole.peak["bytes"]["buffers_and_inputs"] - sharded.peak["bytes"]["buffers_and_inputs"]
    assert unsharded == pytest.approx(QUANTIZED_VALUES // 2, rel=0.1)


@pytest.mark.exhaustive
@pytest.mark.parametrize("quantize", ["nf4", "int8", "gptq"])
def test_dequantizing_takes_time_and_most_on_an_npu(quantize):
    options = {"dtype": "bfloat16", "lora": 8, "seq_len": 512, "plan": "none", "set": ONE_LAYER, "recompute": "full"}
    slowdowns = []
    for device in ("a100", "910b3"):
        plain, quantized = (census("llama", device=device, quantize=each, **options) for each in ("none", quantize))
        slowdowns.append(quantized.cost["step_seconds"] / plain.cost["step_seconds"])
    assert 1 < slowdowns[0] < slowdowns[1]


@pytest.mark.exhaustive
@pytest.mark.parametrize("options", [{"zero": 3}, {"zero": 2}, {"fsdp": 2, "precision": "mixed"}], ids=str)
def test_a_sharded_base_is_smaller_once_quantized(options):
    plain, quantized = (priced(quantize=each, world_size=2, **options) for each in ("none", "nf4"))
    assert quantized.unpriced == []
    assert quantized.parameter_bytes < plain.parameter_bytes


@pytest.mark.exhaustive
def test_stacked_experts_are_not_quantized():
    options = {"lora_targets": "q_proj"}
    assert any("experts keep their size" in note for note in priced("qwen3_moe", quantize="nf4", **options).notes)
    assert "stacked experts" in priced("qwen3_moe", quantize="gptq", **options).unpriced[0]


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float32", marks=pytest.mark.exhaustive)])
def test_trl_trains_a_quantized_base_s_adapters_in_bf16(write, dtype):
    job = {"model_name_or_path": "config.json", "dataset_name": "chat", "use_peft": True, "lora_r": 4, "max_length": 16}
    report = census(write(job | {"load_in_4bit": True, "dtype": dtype, "bf16": True}), device="h100")
    adapters = 4 * (64 + 64) + 4 * (64 + 32)  # Of q_proj and v_proj.
    assert (report.settings["quantize"], report.settings["double_quant"], report.unpriced) == ("nf4", False, [])
    assert (report.gradient_bytes, report.optimizer_bytes) == (2 * adapters, 4 * adapters)


def test_a_search_does_not_shard_weights_whose_sharding_is_not_priced():
    report = priced(quantize="awq", device="910b3", world_size=2, search=True, batch_size=1, pp=1, cp=1)
    assert (report.verdict, {each["layout"]["fsdp"] for each in report.tried}) == ("fits", {1})
