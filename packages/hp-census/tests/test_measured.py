"""The census against peaks that other people measured on Ascend NPUs. docs/census-accuracy.md gives the sources."""

import json
import statistics

import pytest
import yaml

from hp_census import census
from hp_census._inputs.devices import GIB


def sizes(model_type, width, mlp_width, depth, heads, key_heads, vocabulary, **others):
    keys = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
    named = dict(zip(keys, (width, mlp_width, depth, heads, key_heads), strict=True))
    return {"model_type": model_type, "vocab_size": vocabulary, "tie_word_embeddings": False, **named, **others}


SMOLLM2 = sizes("llama", 960, 2560, 32, 15, 5, 49152, tie_word_embeddings=True)
GLM4 = sizes("glm4", 4096, 13696, 40, 32, 2, 151552, head_dim=128, attention_bias=True)
QWEN25_CROP = sizes("qwen2", 5120, 27648, 16, 40, 8, 152064)
QWEN35 = sizes("qwen3_5_text", 4096, 12288, 32, 16, 4, 248320, head_dim=256, linear_num_value_heads=32)
QWEN3 = sizes("qwen3", 4096, 12288, 36, 32, 8, 151936, head_dim=128)
LLAMA32 = sizes("llama", 3072, 8192, 28, 24, 8, 128256, tie_word_embeddings=True)
LLAMA3 = sizes("llama", 4096, 14336, 32, 32, 8, 128256)


def hyper_parallel(folder, config, ranks, recompute, stored="bfloat16"):
    """HyperParallel's bring-up recipe: eager attention, and Muon on fp32 main parameters."""
    train = {
        "model": {"config_path": "config.json", "torch_dtype": "bfloat16", "attn_implementation": "eager"},
        "model_init_dtype": stored,
        "training": {"global_batch_size": ranks, "micro_batch_size": 1},
        "fsdp_config": {
            "dp_shard_size": ranks,
            "mix_precision": {"param_dtype": "bfloat16", "reduce_dtype": "float32"},
        },
        "activation_checkpoint": {"mode": recompute},
        "dataset": {"data_transform": {"max_seq_len": 2048}},
        "optimizer": {"_target_": "hyper_parallel.components.optim.Muon", "fp32_main_params": True},
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "train.yaml").write_text(yaml.safe_dump(train))
    return census(folder / "train.yaml", remedy=False)


def mindspeed(folder, seq_len):
    (folder / "config.json").write_text(json.dumps(QWEN3))
    options = {"precision": "mixed", "fsdp": 8, "fsdp_units": "embedding,head", "recompute": "full", "plan": "none"}
    return census(folder, seq_len=seq_len, **options)


PEAKS = {"smollm2": 15.65, "glm4": 22.16, "qwen2.5": 39.10, "qwen3": 19.65, "qwen3, short samples": 19.07}


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    return {
        "smollm2": hyper_parallel(folder, SMOLLM2, 8, "off", "float32"),
        "glm4": hyper_parallel(folder, GLM4, 8, "full"),
        "qwen2.5": hyper_parallel(folder, QWEN25_CROP, 16, "off"),
        "qwen3": mindspeed(folder, 4096),
        "qwen3, short samples": mindspeed(folder, 128),
    }


@pytest.mark.parametrize("name", PEAKS)
def test_a_job_that_completed_fits_and_is_within_7_percent(reports, name):
    assert reports[name].peak_bytes / GIB == pytest.approx(PEAKS[name], rel=0.07)
    assert (reports[name].verdict, reports[name].unpriced) == ("fits", [])


def test_the_mean_error_is_within_4_percent(reports):
    assert statistics.mean(abs(reports[name].peak_bytes / GIB / PEAKS[name] - 1) for name in PEAKS) <= 0.04


def test_the_job_that_ran_out_of_memory_is_not_said_to_fit(tmp_path):
    report = hyper_parallel(tmp_path, QWEN35, 8, "off")
    assert round(report.parameters / 1e9) == 9
    assert report.verdict in ("tight", "does_not_fit")
    assert "Fits" not in str(report) + report.to_html()


@pytest.mark.parametrize(("name", "seconds"), {"smollm2": 0.459, "glm4": 2.56, "qwen2.5": 2.16, "qwen3": 1.77}.items())
def test_an_ascend_step_is_within_30_percent(reports, name, seconds):
    assert reports[name].cost["step_seconds"] == pytest.approx(seconds, rel=0.3)


TORCHTITAN = {"device": "h100", "seq_len": 8192, "precision": "mixed", "recompute": "alternate"}


@pytest.mark.parametrize(
    ("config", "options", "tokens_per_second"),
    [
        (LLAMA32, {"device": "a100", "seq_len": 4096, "optimizer_kernel": "fused", "precision": "pure"}, 7075),
        (LLAMA3, {**TORCHTITAN, "fsdp": 8}, 5762),
        (LLAMA3, {**TORCHTITAN, "fsdp": 128}, 5605),
    ],
)
def test_a_gpu_step_is_within_30_percent(tmp_path, config, options, tokens_per_second):
    (tmp_path / "config.json").write_text(json.dumps(config))
    cost = census(tmp_path, plan="none", batch_size=2, remedy=False, **options).cost
    assert 1 / cost["tokens_per_second"] == pytest.approx(1 / tokens_per_second, rel=0.3)
