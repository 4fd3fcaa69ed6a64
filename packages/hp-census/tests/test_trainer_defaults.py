"""What LLaMA-Factory and ms-swift do that no single key says: defaults that follow from other keys, or from the model.

The sessions `llamafactory` and `ms-swift` hold the traced ones to real runs.
"""

import json

import pytest
from census_support import SMALL_MODELS

from hp_census import CensusError, census
from hp_census._inputs.locate import locate

SWIFT = {"model": "model", "dataset": ["chat.jsonl"], "max_length": 64}
FACTORY = {"model_name_or_path": "model", "dataset": "chat", "bf16": True, "cutoff_len": 64}
FREEZE = FACTORY | {"finetuning_type": "freeze", "per_device_train_batch_size": 1}
MEGATRON = SWIFT | {"micro_batch_size": 1, "ENV": {"NPROC_PER_NODE": 8}}
ADAPTER = FACTORY | {"tensor_model_parallel_size": 1, "finetuning_type": "full"}
GRPO = SWIFT | {"rlhf_type": "grpo", "truncation_strategy": "delete", "max_completion_length": 16}
COLOCATED = GRPO | {"use_vllm": True, "vllm_mode": "colocate"}
GKD = SWIFT | {"rlhf_type": "gkd", "teacher_model": "teacher", "lmbda": 1, "max_completion_length": 16}
PACKED = SWIFT | {"packing": True, "attn_impl": "flash_attn"}
LLAMA = {"model_type": "llama", **SMALL_MODELS["llama"], "num_hidden_layers": 2, "vocab_size": 512}
VISION = {"vision_config": {}}
PICTURES = {"images": 1, "image_pixels": 1024, "world_size": 8}


@pytest.fixture
def write(tmp_path):
    def write(job, config=None):
        (tmp_path / "model").mkdir(exist_ok=True)
        (tmp_path / "model/config.json").write_text(json.dumps(LLAMA | (config or {})))
        (tmp_path / "job.json").write_text(json.dumps(job))
        return str(tmp_path / "job.json")

    return write


def price(path, **flags):
    return census(path, remedy=False, **flags)


@pytest.mark.parametrize(
    ("job", "config", "expected"),
    [
        (FACTORY | {"stage": "pt"}, {}, {"padded_from": None}),
        (FACTORY | {"stage": "pt", "packing": False}, {}, {"padded_from": 2}),
        (FACTORY | {"stage": "dpo", "packing": True}, {}, {"padded_from": 1}),
        (FACTORY, {"model_type": "gemma3n_text"}, {"recompute": "none"}),
        (FACTORY | {"gradient_checkpointing": True}, {}, {"recomputes_frozen": False}),
        (
            FACTORY | {"gradient_checkpointing": True, "disable_gradient_checkpointing": True},
            {},
            {"recompute": "full", "recomputes_frozen": True},
        ),
        (FACTORY | {"resize_vocab": True}, {}, {"modules_to_save": ("embed_tokens", "lm_head")}),
        (FACTORY | {"add_tokens": "a", "additional_target": "norm"}, {}, {"modules_to_save": ("norm",)}),
        (
            FACTORY | {"use_dft_loss": True, "enable_liger_kernel": True},
            {},
            {"token_weights": "dft", "liger": "layers"},
        ),
        (FACTORY | {"use_dft_loss": True, "stage": "pt"}, {}, {"token_weights": None}),
        (PACKED | {"packing_length": 32}, {}, {"seq_len": 64}),
        (PACKED | {"packing_length": 256, "rlhf_type": "dpo"}, {}, {"seq_len": 128}),
        (SWIFT | {"target_modules": ["up_proj"]}, VISION, {"freeze": ()}),
        (SWIFT | {"target_modules": ["all-linear", "lm_head"]}, VISION, {"freeze": ("tower", "projector")}),
        (GKD, {}, {"seq_len": 80, "divergence_beta": 0.5}),
        (GKD | {"beta": 1}, {}, {"divergence_beta": 1}),
        (GRPO | {"max_new_tokens": 32}, {}, {"seq_len": 96}),
        (COLOCATED | {"vllm_max_model_len": 72}, {}, {"seq_len": 72, "completion_len": 16}),
        (COLOCATED | {"vllm_max_model_len": 128}, {}, {"seq_len": 80}),
        (MEGATRON, {"dtype": "float32"}, {"dtype": "float16"}),
        (MEGATRON | {"freeze_vit": False, "recompute_granularity": "full"}, VISION, {"recompute": "full"}),
        (ADAPTER | {"optimizer_cpu_offload": True}, {}, {"offload": ()}),
    ],
)
def test_what_follows_is_priced(write, job, config, expected):
    found = locate(write(job, config), PICTURES if config == VISION else {"world_size": 8})[1]
    assert {name: getattr(found, name) for name in expected} == expected
    assert found.unpriced == ()


@pytest.mark.parametrize(
    ("job", "config", "words"),
    [
        (FACTORY | {"dataset": None, "tokenized_path": "saved"}, {}, "which cutoff_len does not limit"),
        (FACTORY | {"additional_target": "lm_head"}, {}, "the number of ranks"),
        (PACKED | {"max_length": None, "packing_length": 32}, {}, "beyond packing_length"),
        (SWIFT | {"eval_use_evalscope": True}, {}, "eval_use_evalscope"),
        (GRPO | {"chord_sft_dataset": "chat"}, {}, "chord_sft_dataset"),
        (GKD | {"truncation_strategy": "left"}, {}, "samples beyond max_length"),
        (COLOCATED | {"vllm_engine_kwargs": '{"kv_cache_memory_bytes": 1}'}, {}, "kv_cache_memory_bytes"),
        (
            GRPO | {"tuner_type": "full", "deepspeed": "zero3", "sync_ref_model": True, "ENV": {"NPROC_PER_NODE": 8}},
            {},
            "sync_ref_model",
        ),
        (MEGATRON | {"freeze_vit": False}, VISION, "vit_gradient_checkpointing: true"),
        (
            SWIFT | {"freeze_vit": False, "gradient_checkpointing": "false", "vit_gradient_checkpointing": True},
            VISION,
            "vit_gradient_checkpointing: true",
        ),
    ],
)
def test_what_follows_is_listed(write, job, config, words):
    [item] = locate(write(job, config), PICTURES if config else {})[1].unpriced
    assert words in item


@pytest.mark.parametrize(
    ("asked", "device", "used", "may_save"),
    [("auto", "910b3", "eager", False), ("fa2", "910b3", "eager", False), ("auto", "h100", "eager", True)],
)
def test_llamafactory_gives_gemma_2_eager_attention_without_flash_attention(write, asked, device, used, may_save):
    config, job = locate(write(FACTORY | {"flash_attn": asked}, {"model_type": "gemma2"}), {"device": device})
    assert (config.changes["attn_implementation"], bool(job.savings)) == (used, may_save)


@pytest.mark.parametrize(
    ("keys", "is_distributed", "may_save"),
    [({}, False, True), ({"use_mca": True}, False, False), ({"use_megatron_bridge": True}, True, False)],
)
def test_llamafactory_s_two_megatrons_differ_in_their_optimizer(write, keys, is_distributed, may_save):
    job = locate(write(ADAPTER | keys), {"world_size": 8})[1]
    assert (job.megatron.is_distributed, bool(job.savings)) == (is_distributed, may_save)


@pytest.mark.parametrize(
    ("keys", "flags", "may_spread"),
    [
        ({}, {}, True),
        ({"ENV": {"NPROC_PER_NODE": 4}}, {}, True),
        ({"ENV": {"NPROC_PER_NODE": 8}}, {}, False),
        ({"ENV": {"NPROC_PER_NODE": 8}}, {"device": "910c"}, True),
        ({"ENV": {"NPROC_PER_NODE": 4}}, {"node_size": 4}, False),
        ({"ENV": {"NPROC_PER_NODE": 4}, "deepspeed": "zero2"}, {}, False),
        ({"ENV": {"ASCEND_RT_VISIBLE_DEVICES": 0}}, {}, False),
        ({}, {"device_map": 1}, False),
        ({}, {"world_size": 2}, False),
    ],
)
def test_ms_swift_may_see_devices_that_its_file_does_not_list(write, keys, flags, may_spread):
    assert bool(locate(write(SWIFT | keys), flags)[1].savings) == may_spread


def test_ms_swift_starts_a_process_on_each_node(write):
    job = locate(write(SWIFT | {"ENV": {"NNODES": 2, "ASCEND_RT_VISIBLE_DEVICES": "0,1"}}), {})[1]
    assert (job.ranks, job.device_map) == (2, 2)


def test_what_can_only_save_is_listed_where_the_job_does_not_fit(write):
    roomy, cramped = (price(write(SWIFT), memory=size) for size in ("1GiB", "64KiB"))
    assert (roomy.verdict, roomy.unpriced, cramped.verdict) == ("fits", [], "unknown")
    assert "--device-map" in cramped.unpriced[0]


@pytest.mark.exhaustive
def test_the_flag_that_settles_the_devices_brings_the_remedy_back(write, tmp_path):
    path = write(SWIFT | {"ENV": {"NPROC_PER_NODE": 4}, "per_device_train_batch_size": 4})
    report = census(path, device_map=1, memory=price(path).peak_bytes, write=tmp_path / "fits.json")
    assert report.verdict == "does_not_fit"
    assert price(tmp_path / "fits.json").verdict == "fits"


def test_llamafactory_does_not_checkpoint_a_frozen_layer_that_the_backward_passes(write):
    first, last = (price(write(FREEZE | {"freeze_trainable_layers": n}), world_size=1) for n in (-1, 1))
    assert (first.unpriced, first.gradient_bytes) == ([], last.gradient_bytes)
    assert "model.layers.1.mlp" in first.saved_by_module
    assert not [name for name in last.saved_by_module if "mlp" in name or "layers.0." in name]


def test_freeze_tuning_trains_the_named_modules_in_fp32(write):
    keys = {"freeze_trainable_layers": 1, "freeze_trainable_modules": "mlp", "freeze_extra_modules": "lm_head"}
    report = price(write(FREEZE | keys), world_size=1, device="cpu")
    trained = LLAMA["hidden_size"] * (3 * LLAMA["intermediate_size"] + LLAMA["vocab_size"])
    assert report.gradient_bytes == 4 * trained
    with pytest.raises(CensusError, match="nothing to train"):
        price(write(FREEZE | {"freeze_trainable_modules": "mpl"}))


def test_frozen_weights_in_another_half_precision_are_cast_at_each_use(write):
    same, other = (price(write(FACTORY, {"dtype": dtype})) for dtype in ("bfloat16", "float16"))
    assert other.parameter_bytes == same.parameter_bytes
    assert other.saved_bytes - same.saved_bytes >= 2 * LLAMA["hidden_size"] * LLAMA["vocab_size"]


@pytest.mark.parametrize(
    ("job", "size"),
    [(SWIFT | {"new_special_tokens": ["<a>", "more.txt"]}, 768), (FACTORY | {"add_special_tokens": "<a>,<b>"}, 576)],
)
def test_new_tokens_grow_the_vocabulary(write, tmp_path, job, size):
    (tmp_path / "more.txt").write_text(" ".join(f"<{number}>" for number in range(128)))
    config, found = locate(write(job), {"world_size": 1})
    assert (config.changes["vocab_size"], found.unpriced) == (size, ())


@pytest.mark.exhaustive
def test_dora_is_listed_where_peft_s_own_layers_are_not_traced(write):
    [item] = price(write(SWIFT | {"use_dora": True, "deepspeed": "zero3"}), world_size=2).unpriced
    assert item.startswith("use_dora")
