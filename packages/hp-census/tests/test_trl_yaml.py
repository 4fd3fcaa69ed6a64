"""TRL's YAML. The session `trl-full` holds the figures to its real peaks."""

import importlib.metadata
import json

import pytest
import transformers
import yaml
from census_support import SMALL_MODELS

from hp_census import CensusError, census
from hp_census._inputs.config_quantization import Quantized, with_checkpoint
from hp_census._inputs.locate import locate

JOB = {"model_name_or_path": "model", "dataset_name": "chats", "nproc_per_node": 1}
GRPO = {"reward_funcs": ["accuracy_reward"], "max_prompt_length": 64}
SHARDED = {"nproc_per_node": 2, "fsdp": True}
FSDP2 = {"fsdp_version": 2, "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP"}


@pytest.fixture
def read(tmp_path, monkeypatch):
    def read(keys, name="job.yaml", model_type="llama", changes=None, release="5.10.0", **flags):
        (tmp_path / "model").mkdir(exist_ok=True)
        config = {"model_type": model_type, "dtype": "bfloat16", **SMALL_MODELS["llama"], **(changes or {})}
        launcher = {"distributed_type": "FSDP", "num_processes": 4, "fsdp_config": FSDP2}
        for path, document in {"model/config.json": config, "fsdp.yaml": launcher, "fsdp.json": {"version": 2}}.items():
            (tmp_path / path).write_text(json.dumps(document))
        (tmp_path / "bf16.yaml").write_text("distributed_type: MULTI_NPU\nmixed_precision: bf16")
        job = {key: value for key, value in (JOB | keys).items() if value is not ...}
        (tmp_path / name).write_text(yaml.safe_dump(job))
        with monkeypatch.context() as patch:
            patch.setattr(importlib.metadata, "version", lambda name: release if name == "transformers" else real(name))
            return locate(str(tmp_path / name), flags)[1]

    real = importlib.metadata.version
    return read


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, {"seq_len": 1024, "batch_size": 8, "recompute": "full", "precision": "mixed", "dtype": "bfloat16"}),
        ({}, {"objective": "sft", "head": "trl", "lora": None, "update_kernel": "fused"}),
        ({"dtype": "auto"}, {"precision": "pure", "dtype": "bfloat16"}),
        ({"bf16": False}, {"precision": "pure", "dtype": "float32"}),
        ({"fp16": True}, {"precision": "mixed", "dtype": "float16"}),
        ({"dtype": "float32", "model_init_kwargs": {"dtype": "bfloat16"}}, {"precision": "pure"}),
        ({"use_peft": True}, {"lora": 16, "lora_targets": ("q_proj", "v_proj"), "fp32_frozen": True}),
        (
            {"use_peft": True, "lora_target_modules": ["all-linear"], "beta": 0.1},
            {"lora_targets": (), "lora_dropout": 0},
        ),
        ({"lora_r": 64}, {"lora": None}),
        ({"activation_checkpointing": False, "gradient_checkpointing": True}, {"recompute": "none"}),
        ({"eval_strategy": False, "per_device_train_batch_size": 1}, {"batch_size": 1}),
        ({"loss_type": ["ipo"]}, {"objective": "dpo", "reference": True}),
        ({"desirable_weight": 2, "beta": 0.1}, {"objective": "kto"}),
        (GRPO, {"objective": "grpo", "reference": False, "seq_len": 576, "completion_len": 512, "rollout": "model"}),
        (GRPO | {"output_dir": "runs/qwen-RLOO"}, {"objective": "rloo", "reference": True}),
        (GRPO | {"use_vllm": True, "beta": "1e-3"}, {"rollout": "colocate", "rollout_share": 0.3, "reference": True}),
        ({"nproc_per_node": 8, "nnodes": 2}, {"ranks": 16, "has_ddp_buckets": True}),
        ({"nproc_per_node": ..., "accelerate_config": "zero3"}, {"ranks": 8, "zero": 3, "precision": "master"}),
        ({"nproc_per_node": ..., "accelerate_config": "fsdp2", "num_processes": 2}, {"fsdp": 2}),
        ({"nproc_per_node": ..., "accelerate_config": "fsdp.yaml"}, {"fsdp": 4}),
        ({"nproc_per_node": ..., "accelerate_config": "fsdp.yaml", "num_processes": 2}, {"fsdp": 2, "ranks": 2}),
        ({"nproc_per_node": 2, "fsdp": "shard_grad_op", "fsdp_config": "fsdp.json"}, {"reshard_after_forward": False}),
        ({"nproc_per_node": 2, "fsdp": True}, {"fsdp": 2, "defers_reduction": True}),
        ({"dtype": "float16", "use_peft": True}, {"dtype": "bfloat16", "frozen_dtype": "float16"}),
        ({"beta": 0.1, "sync_ref_model": True, "accelerate_config": "zero2"}, {"reference": True}),
        (SHARDED | {"fsdp_config": {"cpu_offload": True}}, {"offload": ("parameters",)}),
        (SHARDED | {"fsdp_config": {"sharding_strategy": "SHARD_GRAD_OP"}}, {"reshard_after_forward": True}),
        (
            SHARDED | {"fsdp_config": {"sharding_strategy": "FULL_SHARD", "reshard_after_forward": False}},
            {"reshard_after_forward": False},
        ),
        (
            SHARDED | {"fsdp": "shard_grad_op", "fsdp_config": {"reshard_after_forward": True}},
            {"reshard_after_forward": True},
        ),
        ({"bf16": False, "accelerate_config": "bf16.yaml"}, {"precision": "mixed", "dtype": "bfloat16"}),
        ({"bf16": False, "accelerate_config": "multi_gpu"}, {"precision": "mixed", "dtype": "bfloat16"}),
        ({"fp16": True, "accelerate_config": "bf16.yaml"}, {"precision": "mixed", "dtype": "float16"}),
        ({"dtype": "auto", "accelerate_config": "bf16.yaml"}, {"precision": "pure", "dtype": "bfloat16"}),
    ],
)
def test_keys_and_defaults_that_are_priced(read, keys, expected):
    job = read(keys)
    assert {name: getattr(job, name) for name in expected} == expected
    assert job.unpriced == ()


@pytest.mark.parametrize(
    ("keys", "entry"),
    [
        ({"a_key_of_next_year": 1}, "a_key_of_next_year"),
        ({"max_length": None}, "the sequence length"),
        ({"reward_funcs": ["accuracy_reward"]}, "the sequence length"),
        ({"activation_offloading": True}, "activation_offloading"),
        ({"precompute_ref_log_probs": True}, "precompute_ref_log_probs"),
        ({"use_peft": True, "lora_modules_to_save": ["lm_head"]}, "lora_modules_to_save"),
        (GRPO | {"reward_model_name_or_path": "judge"}, "the reward model"),
        ({"accelerate_config": "fsdp1"}, "FSDP 1"),
        ({"padding_free": True}, "padding_free"),
        ({"eval_strategy": "steps", "per_device_train_batch_size": 1}, "per_device_eval_batch_size"),
        ({"nproc_per_node": ...}, "the number of ranks"),
        ({"nproc_per_node": "auto"}, "the number of ranks"),
        ({"dtype": "float16"}, "bfloat16 copies of float16 weights"),
        ({"env": {"ACCELERATE_USE_DEEPSPEED": True, "WANDB_PROJECT": "ours"}}, "env.ACCELERATE_USE_DEEPSPEED"),
        ({"beta": 0.1, "sync_ref_model": True, "accelerate_config": "zero3"}, "sync_ref_model"),
        ({"dataset_kwargs": {"skip_prepare_dataset": True}}, "the sequence length"),
        (GRPO | {"max_completion_length": None}, "the length of a completion"),
        (SHARDED | {"fsdp_config": {"fsdp_offload_params": True}}, "fsdp_offload_params"),
    ],
)
def test_what_is_not_priced_is_listed(read, keys, entry):
    (found,) = read(keys).unpriced
    assert entry in found


@pytest.mark.parametrize("release", ["4.57.6", "5.9.0"])
def test_an_older_trainer_takes_fsdp_1_unless_it_is_told(read, release):
    assert read(SHARDED, release=release).unpriced == ("FSDP 1, for which FSDP2's buffers are priced",)
    assert read(SHARDED | {"fsdp_config": "fsdp.json"}, release=release).unpriced == ()


def test_the_command_comes_from_a_flag_or_the_name_of_the_file(read):
    assert read({}, "dpo_config.yaml").objective == "dpo"
    assert read({}, "dpo_config.yaml", objective="kto").objective == "kto"
    assert read({"loss_type": "chunked_nll"}).objective == "sft"
    with pytest.raises(CensusError, match="only sft, dpo"):
        read({}, objective="distillation")


def test_lora_targets_that_peft_would_choose_are_not_guessed(read):
    assert "lora_target_modules" in read({"use_peft": True}, model_type="phi").unpriced[0]


def test_a_hybrid_model_s_packs_are_joined_under_one_mask(read):
    hybrid = {"layer_types": ["linear_attention", "full_attention"]}
    assert "the mask over all" in read({"packing": True}, changes=hybrid).unpriced[0]
    assert read({"packing": True, "packing_strategy": "wrapped"}, changes=hybrid).unpriced == ()
    assert read({"packing": True}, changes={"layer_types": ["sliding_attention", "full_attention"]}).unpriced == ()


@pytest.mark.parametrize("method", ["fp8", "mxfp4"])
def test_these_checkpoints_are_dequantized_on_any_device(read, method):
    found = Quantized("the config", "quantization_config", {"quant_method": method})
    job = with_checkpoint(read({}, device="h100"), (found,))
    assert job.unpriced == ()
    assert "priced dequantized" in job.notes[-1]


@pytest.mark.parametrize(("keys", "is_on"), [({}, True), ({"beta": 0.1}, True), ({"router_aux_loss_coef": 0.0}, None)])
def test_the_routers_loss_is_on_where_the_config_weighs_it(read, tmp_path, keys, is_on):
    read(keys, changes={"num_experts": 4, "router_aux_loss_coef": 0.001})
    assert locate(str(tmp_path / "job.yaml"), {})[0].changes.get("output_router_logits") is is_on


@pytest.mark.exhaustive
@pytest.mark.skipif(transformers.__version__.startswith("4."), reason="its experts are chosen by a tensor's values")
@pytest.mark.parametrize("objective", ["sft", "dpo", "kto"])
def test_a_job_with_the_routers_loss_is_traced(read, tmp_path, objective):
    read(
        {"max_length": 64}, model_type="qwen3_moe", changes=SMALL_MODELS["qwen3_moe"] | {"router_aux_loss_coef": 0.001}
    )
    assert census(tmp_path / "job.yaml", objective=objective).verdict == "fits"
