"""verl's jobs. tests-integration/trainers/trainers_test_verl_census.py holds its heads to real peaks."""

import json

import pytest
import yaml
from census_support import SMALL_MODELS

from hp_census import CensusError, census
from hp_census._inputs.files import with_keys
from hp_census._inputs.locate import locate
from hp_census._inputs.unpriced import Adds

ACTOR, ROLLOUT, MODEL = (f"actor_rollout_ref.{part}" for part in ("actor", "rollout", "model"))
ENGINE = f"{ACTOR}.fsdp_config"
GRPO = {
    "algorithm.adv_estimator": "grpo",
    "data.max_prompt_length": 16,
    "data.max_response_length": 48,
    f"{MODEL}.path": "config.json",
    f"{ACTOR}.strategy": "fsdp2",
    f"{ACTOR}.ppo_mini_batch_size": 8,
    f"{ACTOR}.ppo_micro_batch_size_per_gpu": 2,
    f"{ROLLOUT}.n": 4,
    "trainer.n_gpus_per_node": 4,
}
SFT = {
    "data.train_files": "a.parquet",
    "data.max_length": 64,
    "data.max_token_len_per_gpu": 128,
    "model.path": "config.json",
    "engine.strategy": "fsdp2",
    "trainer.n_gpus_per_node": 2,
}
BUDGET = {f"{ACTOR}.use_dynamic_bsz": True, f"{ACTOR}.ppo_max_token_len_per_gpu": 150}
MEGATRON = {"model_engine": "megatron", f"{ACTOR}.megatron.tensor_model_parallel_size": 2}


@pytest.fixture
def write(tmp_path):
    def write(keys, **changes):
        config = {"model_type": "llama", **SMALL_MODELS["llama"], "num_hidden_layers": 2, **changes}
        (tmp_path / "config.json").write_text(json.dumps(config))
        (tmp_path / "job.yaml").write_text(yaml.safe_dump(with_keys({}, keys)))
        return str(tmp_path / "job.yaml")

    return write


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (GRPO, {"seq_len": 64, "batch_size": 2, "micro_batches": 4, "fsdp": 4, "precision": "mixed", "head": "verl"}),
        (GRPO, {"objective": "grpo", "reference": False, "rollout_share": 0.5, "rollout_sleeps": True}),
        (GRPO | BUDGET, {"seq_len": 50, "batch_size": 3, "micro_batches": 4, "old_policy_tokens": 150}),
        (GRPO | BUDGET | {f"{ENGINE}.ulysses_sequence_parallel_size": 2}, {"cp": 2, "seq_len": 60, "batch_size": 5}),
        (GRPO | BUDGET | {f"{ACTOR}.ppo_max_token_len_per_gpu": 9000}, {"batch_size": 8, "micro_batches": 1}),
        (GRPO | {f"{ENGINE}.fsdp_size": 2, "trainer.nnodes": 2}, {"ranks": 8, "fsdp": 2, "replicas": 4}),
        (GRPO | {f"{ENGINE}.param_offload": True}, {"offload": (), "rollout_offloads": ("model",)}),
        (GRPO | {f"{ENGINE}.offload_policy": True}, {"offload": ("parameters",)}),
        (GRPO | {f"{ENGINE}.model_dtype": "bf16", f"{MODEL}.lora_rank": 4}, {"precision": "pure", "lora": 4}),
        (
            GRPO | {f"{ACTOR}.use_kl_loss": True, "actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu": 8},
            {"reference": True, "reference_tokens": 512, "old_policy_tokens": 128},
        ),
        (GRPO | {f"{ACTOR}.entropy_coeff": 0.01}, {"trains_entropy": True}),
        (GRPO | {"data.max_response_length": "${data.max_prompt_length}"}, {"seq_len": 32}),
        (GRPO | {f"{ACTOR}.use_dynamic_bsz": "${oc.select:no.such_key,false}"}, {"batch_size": 2}),
        (SFT, {"objective": "sft", "head": "verl", "seq_len": 64, "batch_size": 2, "micro_batches": 64}),
        (SFT | {"data.use_dynamic_bsz": False}, {"batch_size": 4, "global_batch": 256}),
        (GRPO | {f"{ROLLOUT}.enable_sleep_mode": False}, {"rollout_sleeps": False}),
        (
            GRPO
            | {f"{ACTOR}.use_kl_loss": True, "actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu": 8}
            | {f"{MODEL}.lora_rank": 4},
            {"reference": True, "reference_tokens": 128},
        ),
        (GRPO | {f"{ACTOR}.use_torch_compile": False}, {"is_compiled": True}),
        (GRPO | {f"{ENGINE}.use_torch_compile": False}, {"is_compiled": False}),
        (SFT, {"defers_reduction": False}),
        (GRPO | {f"{ENGINE}.use_no_sync_for_gradient_accumulation": True}, {"defers_reduction": True}),
    ],
    ids=lambda value: ",".join(value)[-50:],
)
def test_keys_are_read_with_verl_s_defaults(write, keys, expected):
    job = locate(write(keys), {})[1]
    assert {name: getattr(job if hasattr(job, name) else job.verl, name) for name in expected} == expected
    assert job.unpriced == ()


@pytest.mark.parametrize(
    ("keys", "words", "only_adds"),
    [
        ({"algorithm.adv_estimator": "gae"}, "the critic", True),
        ({"critic.enable": True}, "the critic", True),
        ({"reward.reward_model.enable": True}, "the reward model", True),
        ({"distillation.enabled": True}, "the teacher", True),
        (MEGATRON, "the rollout engine", True),
        ({f"{ACTOR}.strategy": "fsdp"}, "FSDP 1", False),
        ({"model_engine": "veomni"}, "the engine veomni", False),
        ({f"{ACTOR}.use_kl_loss": True, "actor_rollout_ref.ref.model.path": "a/b"}, "ref.model.path", False),
        ({f"{MODEL}.use_liger": True}, "use_liger", False),
        ({f"{ROLLOUT}.engine_kwargs.vllm.kv_cache_memory_bytes": 1 << 34}, "kv_cache_memory_bytes", False),
        ({"trainer.val_only": True}, "val_only", False),
        ({f"{ACTOR}.a_key_of_next_year": 1}, "a_key_of_next_year", False),
        ({"defaults": ["our_base", "_self_"]}, "our_base", False),
    ],
    ids=str,
)
def test_the_rest_is_listed(write, keys, words, only_adds):
    (entry,) = locate(write(GRPO | keys), {})[1].unpriced
    assert words in entry
    assert isinstance(entry, Adds) == only_adds


def test_megatron_s_degrees_and_its_prediction_layer_are_read(write):
    keys = {f"{ACTOR}.megatron.pipeline_model_parallel_size": 2, f"{MODEL}.mtp": {"enable": True, "enable_train": True}}
    keys[f"{ACTOR}.megatron.override_transformer_config.recompute_granularity"] = "full"
    job = locate(write(GRPO | MEGATRON | keys), {})[1]
    assert (job.tp, job.pp, job.sequence_parallel, job.recompute, job.mtp_layers) == (2, 2, True, "full", 1)
    keys[f"{ACTOR}.megatron.virtual_pipeline_model_parallel_size"] = 2
    keys[f"{ACTOR}.ppo_max_token_len_per_gpu"] = 700  # Three micro-batches would hold the step's 2,048 tokens.
    assert locate(write(GRPO | MEGATRON | BUDGET | keys), {})[1].micro_batches == 4


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({f"{ACTOR}.ppo_micro_batch_size_per_gpu": None}, "verl needs .*ppo_micro_batch_size_per_gpu"),
        ({f"{MODEL}.path": None}, "model.path must name a model"),
        ({"data.max_prompt_length": "${data.max_prompt_length}"}, "data.max_prompt_length must"),
        ({f"{ENGINE}.fsdp_size": "all"}, "fsdp_size must"),
    ],
    ids=str,
)
def test_a_mistake_is_named(write, keys, words):
    with pytest.raises(CensusError, match=words):
        locate(write(GRPO | keys), {})


def test_a_script_and_its_yaml_give_one_report(write, tmp_path):
    path = write(GRPO | BUDGET)
    overrides = " \\\n  ".join(f"{key}={value}" for key, value in (GRPO | BUDGET).items())
    (tmp_path / "job.sh").write_text(f"uv run --extra megatron python3 -m verl.trainer.main_ppo \\\n  {overrides} $@\n")
    report = census(path)
    assert census(tmp_path / "job.sh").to_dict() == report.to_dict()
    assert report.unpriced == ["the gathering of the weights that are sent to the rollout engine"]
    assert report.peak["operator"] == "generate"


@pytest.mark.exhaustive
def test_scoring_can_set_the_peak_and_offloading_lowers_it(write):
    keys = GRPO | {f"{ROLLOUT}.log_prob_micro_batch_size_per_gpu": 64}
    changes = ({}, {f"{ENGINE}.optimizer_offload": True}, {f"{ACTOR}.entropy_from_logits_with_chunking": True})
    plain, offloaded, chunked = (census(write(keys | each, vocab_size=8192), memory="64MiB") for each in changes)
    assert plain.peak["operator"] == "score"
    assert plain.peak_bytes - offloaded.peak_bytes == plain.peak["bytes"]["optimizer_state"]
    assert chunked.peak_bytes < plain.peak_bytes


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "keys",
    [
        SFT | {"engine.ulysses_sequence_parallel_size": 2, "model.lora_rank": 4, "model.use_fused_kernels": True},
        GRPO | {f"{ACTOR}.ulysses_sequence_parallel_size": 2, f"{ACTOR}.entropy_coeff": 0.1},
        GRPO | {f"{ACTOR}.entropy_checkpointing": True, f"{ACTOR}.calculate_entropy": True},
        GRPO | MEGATRON | BUDGET,
    ],
    ids=["sft", "ulysses", "entropy", "megatron"],
)
def test_each_layout_is_priced_and_timed(write, keys):
    report = census(write(keys))
    assert report.cost["step_seconds"] > 0
    assert report.verdict == ("fits" if "model.path" in keys else "unknown")


@pytest.mark.exhaustive
def test_a_remedy_names_verl_s_keys_and_gives_a_job_that_fits(write):
    keys = SFT | {"data.use_dynamic_bsz": False, "data.max_length": 2048, "model.enable_gradient_checkpointing": False}
    memory = census(write(keys)).peak_bytes // 2
    remedy = census(write(keys), memory=memory).remedy
    assert remedy["keys"]
    assert census(write(keys | remedy["keys"]), memory=memory).peak_bytes == remedy["peak_bytes"] < memory


@pytest.mark.parametrize(("name", "is_listed"), [("ppo_trainer", False), ("dpo_mine", True), ("my_megatron", True)])
def test_only_verl_s_own_configs_are_taken_for_its_defaults(write, name, is_listed):
    unpriced = locate(write(GRPO | {"config_name": name}), {})[1].unpriced
    assert any(item.startswith(f"the config {name},") for item in unpriced) == is_listed


def test_only_a_temperature_other_than_one_copies_the_logits(write):
    keys = GRPO | {f"{ROLLOUT}.log_prob_micro_batch_size_per_gpu": 16, "trainer.n_gpus_per_node": 1}
    paths = (write(keys | {f"{ROLLOUT}.temperature": value}, vocab_size=8192) for value in (1.0, 0.7))
    plain, divided = (census(path, rollout="none").peak_bytes for path in paths)
    assert divided - plain == pytest.approx(16 * 64 * 8192 * 2, rel=0.01)


def test_the_tower_trains_whatever_freeze_vision_tower_says(write):
    job = locate(write(GRPO | {f"{ACTOR}.freeze_vision_tower": True}, vision_config={}), {"images": 1})[1]
    assert (job.vision, job.freeze, job.unpriced) == (True, (), ())
