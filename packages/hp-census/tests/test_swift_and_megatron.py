"""ms-swift's sequence parallelism and other tasks, and the jobs of Megatron. Expected bytes are counted by hand."""

import json

import pytest
import yaml

from hp_census import CensusError, census
from hp_census._inputs.locate import locate

WIDTH, VOCABULARY = 256, 4096
MODEL = {"model_type": "qwen3", "hidden_size": WIDTH, "intermediate_size": 512, "num_hidden_layers": 4, "head_dim": 64}
MODEL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": VOCABULARY, "dtype": "bfloat16"}
SWIFT = {"model": "model", "dataset": "chat", "max_length": 256, "tuner_type": "full", "ENV": {"NPROC_PER_NODE": 8}}
MEGATRON = SWIFT | {"micro_batch_size": 1}
TP, PP, CP = "tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size"
AWARE = {"use_precision_aware_optimizer": True}


@pytest.fixture
def write(tmp_path):
    def write(job, **config):
        (tmp_path / "model").mkdir(exist_ok=True)
        (tmp_path / "model/config.json").write_text(json.dumps(MODEL | config))
        (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
        return str(tmp_path / "job.yaml")

    return write


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (SWIFT | {"sequence_parallel_size": 2}, {"cp": 2, "head_groups": 2, "dp": 4, "micro_batches": 2}),
        (SWIFT | {"sequence_parallel_size": 4, "deepspeed": "zero3"}, {"cp": 4, "replicas": 8, "zero": 3}),
        (SWIFT | {"sequence_parallel_size": 2, "max_length": 255}, {"seq_len": 256}),
        (MEGATRON | {TP: 2, CP: 2, "sequence_parallel": True, "max_length": 253}, {"seq_len": 256}),
        (SWIFT | {"rlhf_type": "cpo"}, {"dpo": True, "reference": False}),
        (SWIFT | {"rlhf_type": "rm"}, {"classes": 1, "has_pairs": True, "dpo": False}),
        (SWIFT | {"loss_scale": "hermes", "ENV": {"NPROC_PER_NODE": 2, "FPS_MAX_FRAMES": 4}}, {"ranks": 2}),
        (MEGATRON, {"recompute": "none", "micro_batches": 2, "precision": "master", "loss_parallel": False}),
        (
            MEGATRON | {TP: 2, CP: 2, "sequence_parallel": True, "global_batch_size": 8},
            {"tp": 2, "cp": 2, "sequence_parallel": True, "loss_parallel": True, "micro_batches": 4},
        ),
        (MEGATRON | {PP: 2, "decoder_last_pipeline_num_layers": 1}, {"pp": 2, "pp_split": (3,)}),
        (MEGATRON | {PP: 2, "virtual_pipeline_model_parallel_size": 2}, {"chunks": 2, "pp_schedule": "interleaved"}),
        (
            MEGATRON | {"recompute_granularity": "full", "recompute_method": "block", "recompute_num_layers": 2},
            {"recompute": "full", "recompute_layers": (0, 1)},
        ),
        (
            MEGATRON | {"tuner_type": "lora", "target_modules": ["linear_fc1"]},
            {"lora_targets": ("gate_proj", "up_proj")},
        ),
        (MEGATRON | {"rlhf_type": "dpo", TP: 2}, {"dpo": True, "loss_parallel": True}),
    ],
)
def test_keys_are_priced(write, keys, expected):
    job = locate(write(keys), {})[1]
    assert {name: getattr(job, name) for name in expected} == expected
    assert job.unpriced == ()


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (SWIFT | {"sequence_parallel_size": 8}, "the ring attention of sequence_parallel_size: 8"),
        (SWIFT | {"sequence_parallel_size": 2, "rlhf_type": "dpo"}, "sequence_parallel_size: 2"),
        (SWIFT | {"task_type": "embedding"}, "task_type: embedding"),
        (MEGATRON | {"fp8_format": "e4m3"}, "fp8_format"),
        (MEGATRON | {"expert_tensor_parallel_size": 2}, "expert_tensor_parallel_size"),
        (MEGATRON | {"recompute_modules": ["core_attn", "mlp"]}, "recompute_modules"),
        (MEGATRON | {"recompute_granularity": "full", "recompute_num_layers": 2}, "recompute_num_layers"),
        (MEGATRON | {"rlhf_type": "dpo", PP: 2}, f"rlhf_type: dpo with {PP}"),
    ],
)
def test_keys_are_listed(write, keys, words):
    [item] = locate(write(keys), {})[1].unpriced
    assert words in item


@pytest.mark.parametrize(
    ("keys", "flags", "words"),
    [
        ({}, {"plan": "fused"}, "hp-fuse cannot fuse"),
        ({}, {"zero": 3}, "neither DeepSpeed"),
        ({}, {"lora": 8, "quantize": "nf4"}, "neither --quantize"),
        ({}, {"device_map": 2}, "nor --device-map"),
        ({"use_ray": True}, {}, "under Ray"),
        ({PP: 2, "decoder_first_pipeline_num_layers": 4}, {}, "4 layers do not divide"),
    ],
)
def test_what_megatron_cannot_run_is_refused(write, keys, flags, words):
    with pytest.raises(CensusError, match=words):
        locate(write(MEGATRON | keys), flags)


def test_the_fewest_devices_are_not_sought_by_a_sharding_that_megatron_lacks(write):
    with pytest.raises(CensusError, match="which Megatron lacks"):
        census(write(MEGATRON), fit="devices")


def test_llamafactory_s_megatron_back_end_is_read(write):
    keys = {"model_name_or_path": "model", "dataset": "chat", "finetuning_type": "full", "bf16": True, PP: 2}
    job = locate(write(keys | {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8}), {"world_size": 8})[
        1
    ]
    assert (job.trainer.name, job.pp, job.dp, job.micro_batches, job.seq_len, job.unpriced) == (
        "megatron",
        2,
        4,
        8,
        2048,
        (),
    )


@pytest.mark.parametrize(
    ("keys", "gradient", "optimizer"),
    [
        ({"global_batch_size": 8}, 4, 12 / 8),
        ({"use_distributed_optimizer": False}, 4, 12),
        (AWARE | {"main_grads_dtype": "bf16", "exp_avg_dtype": "bf16", "exp_avg_sq_dtype": "bf16"}, 2, 8 / 8),
        (AWARE | {"optimizer_cpu_offload": True, "optimizer_offload_fraction": 0.75}, 4, 3 / 8),
    ],
)
def test_megatron_s_bytes_for_each_parameter(write, keys, gradient, optimizer):
    """Megatron's documentation gives 18 bytes, or 6 + 12 / ranks with the distributed optimizer."""
    report = census(write(MEGATRON | keys), remedy=False)
    found = [
        nbytes / report.parameters for nbytes in (report.parameter_bytes, report.gradient_bytes, report.optimizer_bytes)
    ]
    assert found == pytest.approx([2, gradient, optimizer], rel=0.01)
    assert any("Megatron's own model code is approximated" in note for note in report.notes)


def test_megatron_s_tensor_parallelism_splits_the_embedding_too(write):
    report = census(write(MEGATRON | {TP: 2, "rlhf_type": "dpo"}), remedy=False)
    assert report.parameter_bytes == pytest.approx(report.parameters * 2 / 2, rel=0.01)


def test_sequence_parallelism_is_priced_as_the_flags_price_it(write, tmp_path):
    keys = SWIFT | {"sequence_parallel_size": 2, "deepspeed": "zero3", "gradient_accumulation_steps": 1}
    halved = keys | {"sequence_parallel_size": 1, "max_length": 128}
    split, short = (census(write(each), remedy=False) for each in (keys, halved))
    assert (split.unpriced, split.settings["cp"], split.optimizer_bytes) == ([], 2, short.optimizer_bytes)
    # Under DeepSpeed its loss saves the log-probabilities in bf16, where the model's own saves them in fp32.
    assert short.saved_bytes - split.saved_bytes == pytest.approx(128 * VOCABULARY * 2, rel=0.05)


def test_a_classifier_has_neither_the_head_nor_the_logits(write):
    plain, classifier = (census(write(SWIFT | keys), remedy=False) for keys in ({}, {"num_labels": 3}))
    assert plain.parameters - classifier.parameters == (VOCABULARY - 3) * WIDTH
    assert plain.saved_bytes - classifier.saved_bytes == pytest.approx(256 * VOCABULARY * 4, rel=0.05)


def test_a_sleeping_engine_does_not_meet_what_is_offloaded_for_it(write):
    keys = SWIFT | {"rlhf_type": "grpo", "use_vllm": True, "vllm_mode": "colocate", "sleep_level": 1, "beta": 0}
    kept, away = (census(write(keys | {"offload_optimizer": each}), remedy=False) for each in (False, True))
    assert kept.peak_bytes - away.peak_bytes == pytest.approx(kept.optimizer_bytes, rel=0.01)


def test_megatron_s_loss_works_in_place(write):
    """Each logit takes 4 bytes for the softmax, and 2 for the gradient."""
    sizes = (1 << 16, 1 << 17)
    small, large = (census(write(MEGATRON | {"max_length": 4096}, vocab_size=n), remedy=False) for n in sizes)
    state = (large.parameters - small.parameters) * (6 + 12 / 8)
    assert large.peak_bytes - small.peak_bytes - state == pytest.approx(4096 * sizes[0] * 6, rel=0.03)
