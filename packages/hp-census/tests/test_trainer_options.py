"""The trainers' options that change what is traced: uncounted images, Liger, rerankers, trained copies and engines.

The sessions `peers`, `llamafactory` and `ms-swift` hold these to real runs.
"""

import json

import pytest
import transformers
from census_support import SMALL_MODELS

from hp_census import census
from hp_census._inputs.locate import locate

SWIFT = {"model": "model", "dataset": ["chat.jsonl"], "max_length": 256}
FACTORY = {"model_name_or_path": "model", "dataset": "chat", "bf16": True, "cutoff_len": 256}
LLAMA = {"model_type": "llama", **SMALL_MODELS["llama"]}
TEXT = {"hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 128}
TEXT |= {"num_attention_heads": 1, "num_key_value_heads": 1, "vocab_size": 64}
if transformers.__version__.startswith("4."):  # Its Qwen3-VL has no default for this.
    TEXT["rope_scaling"] = {"rope_type": "default", "mrope_section": [24, 20, 20]}
TOWER = {"depth": 1, "hidden_size": 512, "intermediate_size": 2048, "num_heads": 4, "out_hidden_size": 128}
VISION = {"model_type": "qwen3_vl", "text_config": TEXT, "vision_config": TOWER | {"deepstack_visual_indexes": []}}
VISION |= {"image_token_id": 60, "video_token_id": 61, "vision_start_token_id": 62, "vision_end_token_id": 63}
PICTURES = SWIFT | {"max_length": 1024, "max_pixels": 100 * 32 * 32}
GRPO = SWIFT | {"rlhf_type": "grpo", "use_vllm": True, "vllm_mode": "colocate", "max_completion_length": 16}


@pytest.fixture
def write(tmp_path):
    def write(job, config=LLAMA):
        (tmp_path / "model").mkdir(exist_ok=True)
        (tmp_path / "model/config.json").write_text(json.dumps(config))
        (tmp_path / "job.json").write_text(json.dumps(job))
        return str(tmp_path / "job.json")

    return write


def price(path, **flags):
    return census(path, remedy=False, **flags)


def test_uncounted_images_get_a_firm_verdict_only_where_their_count_cannot_change_it(write):
    path = write(PICTURES, VISION)
    worst, text = price(path), price(path, images=0)
    assert (worst.verdict, worst.unpriced) == ("fits", [])
    assert any("all image" in note for note in worst.notes)
    assert text.peak_bytes < price(path, images=9).peak_bytes < worst.peak_bytes  # No tenth of that size has room.
    assert worst.settings["image_pixels"] <= PICTURES["max_pixels"]

    between = price(path, memory=worst.peak_bytes)
    assert (between.verdict, between.peak_bytes) == ("unknown", text.peak_bytes)
    assert "--images" in between.unpriced[0]
    assert price(path, memory=text.peak_bytes, world_size=1).verdict == "does_not_fit"


@pytest.mark.exhaustive
@pytest.mark.parametrize("keys", [{}, {"gradient_checkpointing": False}], ids=str)
def test_many_images_in_one_call_of_attention_cost_what_they_do_apart(write, monkeypatch, keys):
    path = write(PICTURES | {"tuner_type": "full", "freeze_vit": False} | keys, VISION)
    together = price(path, images=9, device="cpu")
    monkeypatch.setattr("hp_census._setup.images._MOST_WINDOWS", 9)
    apart = price(path, images=9, device="cpu")
    assert together.saved_bytes == pytest.approx(apart.saved_bytes, rel=0.01)
    assert together.peak_bytes == pytest.approx(apart.peak_bytes, rel=0.01)


@pytest.mark.exhaustive
@pytest.mark.parametrize("keys", [{}, GRPO | {"vllm_max_model_len": 256}], ids=["sft", "grpo"])
def test_the_images_of_a_steps_other_micro_batches_wait_on_the_device(write, keys):
    two, five = (price(write(PICTURES | keys | {"gradient_accumulation_steps": n}, VISION), images=1) for n in (2, 5))
    assert two.unpriced == []
    assert five.peak_bytes - two.peak_bytes == 3 * (400 * 3 * 2 * 16 * 16) * 4  # Each has 400 patches in fp32.


@pytest.mark.exhaustive
def test_lora_llm_trains_the_encoders_whole_and_unwidened(write):
    adapters, both = (
        price(write(PICTURES | {"tuner_type": name}, VISION), world_size=1) for name in ("lora", "lora_llm")
    )
    encoders = price(write(PICTURES | {"tuner_type": "full", "freeze_llm": True}, VISION), freeze="language", images=1)
    assert both.unpriced == []
    assert both.gradient_bytes == adapters.gradient_bytes + encoders.gradient_bytes


@pytest.mark.parametrize("keys", [{"truncation_strategy": "left"}, {"attn_impl": "eager"}], ids=str)
def test_images_that_the_length_does_not_bound_stay_listed(write, keys):
    report = price(write(PICTURES | keys, VISION))
    assert report.verdict == "unknown"
    assert "--images" in report.unpriced[0]


@pytest.mark.parametrize(
    ("job", "parts"),
    [
        (FACTORY | {"enable_liger_kernel": True}, "loss"),
        (SWIFT | {"use_liger_kernel": True, "loss_scale": "last_round+ignore_empty_think"}, "loss"),
        (SWIFT | {"use_liger_kernel": True, "loss_scale": "hermes"}, "layers"),
        (SWIFT | {"use_liger_kernel": True, "enable_dft_loss": True}, "layers"),
        (SWIFT | {"use_liger_kernel": False}, None),
    ],
)
def test_liger_takes_the_loss_unless_the_trainer_does(write, job, parts):
    read = locate(write(job), {})[1]
    assert (read.liger, read.unpriced) == (parts, ())


@pytest.mark.exhaustive
def test_liger_is_priced_on_an_npu_and_listed_on_a_gpu(write):
    plain = price(write(SWIFT))
    liger = price(path := write(SWIFT | {"use_liger_kernel": True}))
    assert (liger.unpriced, set(liger.replaced)) == ([], {"liger_rms_norm", "liger_rope", "liger_swiglu"})
    assert liger.saved_bytes < plain.saved_bytes
    assert price(path, device="h100").unpriced == ["Liger's kernels on --device h100"]


def test_a_rerankers_sample_has_the_documents_that_its_collator_takes(write):
    job = SWIFT | {"task_type": "reranker", "loss_type": "listwise_reranker"}
    assert locate(write(job), {})[1].documents == 8
    ranked = price(write(job | {"ENV": {"MAX_NEGATIVE_SAMPLES": 2}}))
    classified = price(write(SWIFT | {"task_type": "seq_cls", "per_device_train_batch_size": 3}))
    assert (ranked.unpriced, ranked.saved_bytes) == ([], classified.saved_bytes)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("job", "key", "itemsize"), [(SWIFT, "modules_to_save", 2), (FACTORY, "additional_target", 4)])
def test_a_trained_copy_stands_beside_its_original(write, job, key, itemsize):
    plain, copied = price(write(job)), price(write(job | {key: "lm_head"}), world_size=1)
    size = LLAMA["vocab_size"] * LLAMA["hidden_size"] * itemsize
    assert copied.unpriced == []
    assert copied.parameter_bytes - plain.parameter_bytes == size
    assert copied.gradient_bytes - plain.gradient_bytes == size


@pytest.mark.parametrize(
    ("keys", "length", "is_limited"),
    [
        ({"vllm_max_model_len": 128}, 128, True),
        ({"vllm_max_model_len": 128, "max_length": None}, 128, True),
        ({"vllm_max_model_len": 512}, 272, False),
        ({"vllm_max_model_len": 128, "vllm_mode": "server"}, 272, False),
    ],
)
def test_an_engine_limits_the_samples_only_if_it_sees_them_uncut(write, keys, length, is_limited):
    job = locate(write(GRPO | keys), {})[1]
    assert (job.seq_len, not job.unpriced) == (length, is_limited)


def test_zero_3_gathers_its_weights_for_an_engine_before_anything_is_offloaded(write):
    job = GRPO | {"vllm_max_model_len": 17, "deepspeed": "zero3", "sleep_level": 1, "offload_model": True}
    job |= {"vllm_gpu_memory_utilization": 0.01, "vllm_tensor_parallel_size": 2}
    config = LLAMA | {"hidden_size": 1024, "intermediate_size": 1024, "num_hidden_layers": 8}
    whole, parted = (
        price(write(job | keys, config), world_size=8, memory="1GiB") for keys in ({}, {"move_model_batches": 8})
    )
    assert (whole.unpriced, whole.peak["operator"]) == ([], "sync weights")
    # They are the gathered weights, and this device's half of the engine's.
    assert whole.peak["bytes"]["temporaries"] == pytest.approx(1.5 * 2 * whole.parameters, rel=0.1)
    assert parted.peak_bytes < whole.peak_bytes
