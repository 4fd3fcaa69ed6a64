"""Objectives' options, frozen models and generation. The trainers' sessions hold the peaks to real runs."""

import json

import pytest
import yaml
from census_support import SMALL_MODELS, small_census

from hp_census import CensusError
from hp_census._cli import main
from hp_census._inputs.locate import locate

GIB = 1 << 30
LONG_PROMPTS = "samples beyond max_length (truncation_strategy: delete, or --seq-len, limits them)"
FACTORY = {"model_name_or_path": "model", "dataset": "chat", "bf16": True}
GRPO = {"model": "model", "dataset": "chat", "max_length": 64, "rlhf_type": "grpo", "per_device_train_batch_size": 2}
GRPO |= {"truncation_strategy": "delete"}
GKD = GRPO | {"rlhf_type": "gkd", "teacher_model": "teacher"}
VLLM = GRPO | {"use_vllm": True, "vllm_mode": "colocate"}


def write_config(folder, **changes):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", **SMALL_MODELS["llama"], **changes}))
    return folder


def priced(model_type="llama", **options):
    return small_census(model_type, {"num_hidden_layers": 2}, **{"seq_len": 32} | options)


@pytest.mark.parametrize(
    ("document", "flags", "expected"),
    [
        (FACTORY | {"stage": "kto", "kto_chosen_weight": 2}, {}, {"objective": "kto", "head": "llamafactory"}),
        (FACTORY | {"stage": "dpo", "pref_loss": "orpo"}, {}, {"dpo": True, "reference": False}),
        (FACTORY | {"stage": "dpo", "ld_alpha": 0.5}, {}, {"reads_logits": True, "reference": True}),
        (FACTORY | {"stage": "dpo", "lora_dropout": 0.1}, {}, {"lora": 8, "lora_dropout": 0}),
        (FACTORY | {"stage": "dpo"}, {"dpo": False}, {"objective": "sft", "head": None}),
        (GRPO, {}, {"seq_len": 576, "completion_tokens": 512, "generated_at_once": 2, "reference": True}),
        (GRPO | {"beta": 0, "gradient_accumulation_steps": 4}, {}, {"reference": False, "generated_at_once": 8}),
        (GRPO | {"steps_per_generation": 3}, {"completion_len": 8}, {"seq_len": 72, "generated_at_once": 6}),
        (GRPO | {"generation_batch_size": 32}, {"world_size": 2}, {"generated_at_once": 16}),
        (VLLM, {}, {"rollout_share": 0.9, "rollout_sleeps": False, "generated_at_once": 0}),
        (VLLM | {"vllm_gpu_memory_utilization": 0.4}, {}, {"rollout_share": 0.4}),
        (VLLM | {"sleep_level": 1}, {}, {"rollout_sleeps": True}),
        (VLLM | {"vllm_mode": "server", "vllm_server_port": 1}, {}, {"rollout": "server", "rollout_share": None}),
        (VLLM | {"offload_model": True}, {}, {"rollout_offloads": ("model",)}),
        (GRPO | {"truncation_strategy": "left"}, {}, {"unpriced": (LONG_PROMPTS,)}),
        (GRPO | {"reward_model": "other"}, {}, {"unpriced": ("the reward model",)}),
        (GKD | {"lmbda": 0}, {}, {"objective": "distillation", "rollout": None, "seq_len": 64}),
        (GKD | {"lmbda": 1}, {}, {"head": "ms-swift", "rollout": "model", "seq_len": 576}),
    ],
)  # fmt: skip
def test_a_trainers_keys(tmp_path, document, flags, expected):
    write_config(tmp_path / "model")
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(document))
    _, job = locate(str(tmp_path / "job.yaml"), flags)
    expected = {"unpriced": ()} | expected
    assert {name: getattr(job, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"dpo": True, "objective": "kto"}, "--dpo contradicts --objective kto"),
        ({"objective": "grpo", "head": "llamafactory"}, "--head must be trl or ms-swift"),
        ({"objective": "distillation"}, "needs --teacher"),
        ({"teacher": "llama"}, "--teacher has no effect with --objective sft"),
        ({"objective": "grpo", "rollout_share": 0.5}, "--rollout-share has no effect with --rollout model"),
        ({"dpo": True, "completion_len": 32}, "must hold a prompt and the completion"),
        ({"objective": "kto", "pp": 2}, "--objective kto is not priced with --pp"),
    ],
)
def test_flags_that_cannot_go_together(flags, message):
    with pytest.raises(CensusError, match=message):
        priced(**flags)


@pytest.mark.parametrize(("layout", "share"), [({}, 1), ({"zero": 3, "world_size": 4, "dtype": "bf16"}, 1 / 4)])
def test_a_teacher_holds_its_own_weights_sharded_as_the_students_are(tmp_path, layout, share):
    def held(layers):
        teacher = write_config(tmp_path / str(layers), num_hidden_layers=layers)
        report = priced(objective="distillation", teacher=teacher, rollout="none", **layout)
        return report.peak["bytes"]["buffers_and_inputs"]

    layer = 2 * 64 * (64 + 32) + 3 * 64 * 160 + 2 * 64
    assert held(3) - held(1) == 2 * layer * (2 if layout else 4) * share


def test_trl_refuses_a_teacher_with_another_vocabulary(tmp_path):
    with pytest.raises(CensusError, match="640 tokens against 512"):
        priced(objective="distillation", teacher=write_config(tmp_path / "teacher", vocab_size=640))


def test_loras_reference_adds_no_weights_and_runs_no_adapters():
    alone, compared = (priced(dpo=True, lora=4, reference=each) for each in (False, True))
    assert compared.peak["bytes"]["buffers_and_inputs"] == alone.peak["bytes"]["buffers_and_inputs"]
    whole, whole_compared = (priced(dpo=True, reference=each).cost["matmul_flops"] for each in (False, True))
    assert compared.cost["matmul_flops"] - alone.cost["matmul_flops"] == whole_compared - whole > 0


def test_generation_holds_a_cache_for_the_whole_step_and_is_not_timed():
    job = {"objective": "grpo", "seq_len": 512, "completion_len": 508, "head": "ms-swift", "optimizer": "none"}
    few, many = (priced(global_batch=rows, **job) for rows in (64, 128))
    assert (many.peak["operator"], many.peak["bytes"]["gradients"]) == ("generate", 0)
    cache = 64 * 511 * 2 * 2 * 32 * 4
    assert cache < many.peak_bytes - few.peak_bytes < 3 * cache  # Attention also repeats one layer's keys and values.
    assert "Modelled step, without generation" in str(many)


def test_an_engine_takes_its_share_of_the_device_or_is_unpriced():
    def with_engine(**options):
        return priced(objective="grpo", device="910b3", **options)

    elsewhere, share = with_engine(rollout="server"), int(0.5 * 60.96 * GIB)
    awake, asleep = (with_engine(rollout="colocate", rollout_share=0.5, rollout_sleeps=each) for each in (False, True))
    assert awake.peak_bytes == elsewhere.peak_bytes + share
    assert share < asleep.peak_bytes < awake.peak_bytes
    assert asleep.phase_peak_bytes["backward"] == elsewhere.phase_peak_bytes["backward"]
    assert (elsewhere.verdict, with_engine(rollout="colocate").verdict) == ("fits", "unknown")


@pytest.mark.exhaustive
@pytest.mark.parametrize("model_type", ["qwen3_moe", "qwen3_next", "deepseek_v4"])
def test_other_kinds_of_cache_are_traced(model_type):
    few, many = (small_census(model_type, objective="grpo", seq_len=64, rollout_batch=rows) for rows in (256, 512))
    assert many.peak["operator"] == "generate"
    assert many.peak_bytes > few.peak_bytes


@pytest.mark.exhaustive
@pytest.mark.parametrize("objective", ["grpo", "distillation"])
def test_a_search_counts_generation_and_the_teacher(tmp_path, capsys, objective):
    job = [write_config(tmp_path / "model"), "--objective", objective, "--device", "cpu", "--plan", "none", "--json"]
    job += ["--head", "ms-swift", "--world-size", 4, "--global-batch", 256, "--seq-len", 128]
    if objective == "distillation":
        job += ["--teacher", write_config(tmp_path / "teacher", num_hidden_layers=24)]

    def report(*flags):
        main([*map(str, [*job, *flags])])
        return json.loads(capsys.readouterr().out)

    found = report("--search", "--memory", report()["peak_bytes"] - 1)["search"][:3]
    assert found
    assert [entry["peak_bytes"] for entry in found] == [report(*entry["flags"])["peak_bytes"] for entry in found]
