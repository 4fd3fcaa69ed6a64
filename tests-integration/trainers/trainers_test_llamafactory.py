"""Run by `nox -s llamafactory`."""

import json
from types import SimpleNamespace

import pytest
import torch
import trainer_support as support
import transformers
import yaml
from probe.step_peaks import StepPeaks
from trainer_support import SUMS, assert_fused, assert_same_logs, save_tiny_model, stock_and_fused, write_lines

from hp_census import census

JOB = {
    "model_name_or_path": "model", "do_train": True, "template": "qwen3_nothink", "dataset_dir": ".", "cutoff_len": 128,
    "output_dir": "out", "overwrite_output_dir": True, "max_steps": 3, "learning_rate": 3e-3, "logging_steps": 1,
    "per_device_train_batch_size": 2, "save_strategy": "no", "report_to": "none", "use_cpu": True,
}  # fmt: skip
COLUMNS = {"prompt": "instruction", "chosen": "output", "rejected": "worse"}


def write_data(folder, rows):
    lines = [dict(zip(COLUMNS.values(), row, strict=True), input="", tag=n % 2 == 0) for n, row in enumerate(rows)]
    write_lines(folder / "sums.jsonl", lines)
    pairs = {"file_name": "sums.jsonl", "ranking": True, "columns": COLUMNS}
    tagged = {"file_name": "sums.jsonl", "columns": {"prompt": "instruction", "response": "output", "kto_tag": "tag"}}
    info = {"sums": {"file_name": "sums.jsonl"}, "pairs": pairs, "tagged": tagged}
    (folder / "dataset_info.json").write_text(json.dumps(info))


@pytest.fixture
def train(tmp_path):
    def train(job, **variables):
        (tmp_path / "job.yaml").write_text(yaml.safe_dump(JOB | job))
        return stock_and_fused(["llamafactory-cli", "train", "job.yaml"], tmp_path, **variables)

    save_tiny_model(tmp_path / "model")
    write_data(tmp_path, SUMS)
    return train


def test_full_sft_on_two_ranks_with_accumulation_and_accuracy(train):
    job = {"stage": "sft", "finetuning_type": "full", "dataset": "sums", "gradient_accumulation_steps": 2}
    job |= {"val_size": 4, "eval_strategy": "steps", "eval_steps": 1, "compute_accuracy": True, "ddp_backend": "gloo"}
    stock, fused = train(job, FORCE_TORCHRUN="1", NPROC_PER_NODE="2")
    assert fused.reported.count("Replaced (") == fused.reported.count("Back ends:") == 1
    assert len(fused.ranks) == 2
    for (theirs,), (ours,) in zip(stock.ranks, fused.ranks, strict=True):
        assert_same_logs(theirs, ours, "eval_loss", "eval_accuracy")
        assert_fused(ours, passes=4, losses=2)  # Its checkpointing runs each of the two forwards again.


FULL = {"finetuning_type": "full"}
FREEZE = {"finetuning_type": "freeze"}
PAIRS = {"stage": "dpo", "dataset": "pairs", "per_device_train_batch_size": 1}
PRICED = {
    "lora": ({}, "none", 1),
    "lora-fused": ({"lora_target": "q_proj,v_proj"}, "fused", 1),
    "full-accumulating": (FULL | {"gradient_accumulation_steps": 2, "ddp_backend": "gloo"}, "none", 2),
    "qlora": ({"quantization_bit": 4, "upcast_layernorm": True}, "none", 1),
    "qlora-4": ({"quantization_bit": 4}, "fused", 1),
    "qlora-8-fused": ({"quantization_bit": 8}, "fused", 1),
    "full-fused": (FULL, "fused", 1),
    "no-checkpoints": (FULL | {"disable_gradient_checkpointing": True}, "none", 1),
    "copies": ({"additional_target": "embed_tokens,lm_head"}, "none", 1),
    "new-tokens": ({"add_special_tokens": ",".join(f"<{n}>" for n in range(512))}, "none", 1),
    "dora": ({"use_dora": True, "neftune_noise_alpha": 5, "disable_gradient_checkpointing": True}, "none", 1),
    "dora-fused": ({"use_dora": True, "lora_dropout": 0.1}, "fused", 1),
    "freeze-last": (FREEZE | {"freeze_trainable_layers": 1, "freeze_trainable_modules": "mlp"}, "none", 1),
    "freeze-first": (FREEZE | {"freeze_trainable_layers": -1, "freeze_extra_modules": "lm_head"}, "none", 1),
    "freeze-fused": (FREEZE | {"freeze_trainable_layers": -1}, "fused", 1),
    "dft-fused": (FULL | {"use_dft_loss": True}, "fused", 1),
    "eaft": ({"use_eaft_loss": True}, "none", 1),
    "fp16-checkpoint": ({}, "fused", 1),
    "reward": (PAIRS | {"stage": "rm"}, "none", 1),
    "dpo": (FULL | PAIRS, "none", 1),
    "dpo-lora-fused": (PAIRS, "fused", 1),
    "simpo": (FULL | PAIRS | {"pref_loss": "simpo"}, "none", 1),
    "kto": ({"stage": "kto", "dataset": "tagged"}, "none", 1),
    "kto-fused": (FULL | {"stage": "kto", "dataset": "tagged"}, "fused", 1),
}


def write_long_job(folder, job, dtype=torch.bfloat16):
    classes = support.SIZES["vocab_size"] if "add_special_tokens" in job else 0
    save_tiny_model(folder / "model", dtype, classes, **support.SIZES)
    write_data(folder, support.LONG_SUMS)
    job = JOB | {"dataset": "sums", "bf16": True, "cutoff_len": 255, "max_steps": 4} | job
    (folder / "job.yaml").write_text(yaml.safe_dump(job))


@pytest.mark.parametrize("name", PRICED)
def test_the_census_of_the_same_file_gives_its_peak(tmp_path, name):
    job, plan, ranks = PRICED[name]
    write_long_job(tmp_path, job, torch.float16 if name == "fp16-checkpoint" else torch.bfloat16)
    command = [*["hp-fuse"] * (plan == "fused"), "llamafactory-cli", "train", "job.yaml"]
    launch = {"FORCE_TORCHRUN": "1", "NPROC_PER_NODE": "2"} if ranks > 1 else {}
    real = support.run(command, tmp_path, "probe", PROBE_PEAKS="1", **launch)
    report = census(tmp_path / "job.yaml", device="cpu", plan=plan, world_size=ranks)
    support.assert_same_peak(report, [records[0] for records in real.ranks], name)


@pytest.mark.parametrize(
    "keys", [{}, FULL, FULL | {"freeze_language_model": True, "freeze_multi_modal_projector": False}], ids=str
)
def test_the_census_saves_what_its_checkpointing_does_in_a_model_with_frozen_parts(tmp_path, keys):
    """Its processors need torchvision, so this prepares the model as it does, and makes up the batch."""
    from llamafactory.hparams import FinetuningArguments, ModelArguments
    from llamafactory.model.adapter import init_adapter
    from llamafactory.model.model_utils.checkpointing import prepare_model_for_training

    text = support.SIZES | {"num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 2}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}
    tower = {"depth": 4, "hidden_size": 64, "intermediate_size": 128, "num_heads": 2, "out_hidden_size": 128}
    tokens = {"image_token_id": 60, "video_token_id": 61, "vision_start_token_id": 62, "vision_end_token_id": 63}
    config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=tower, dtype="bfloat16", **tokens)
    config.save_pretrained(tmp_path / "model")
    job = JOB | {"dataset": "sums", "bf16": True, "cutoff_len": 160, "image_max_pixels": 144 * 28 * 28} | keys
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job | {"per_device_train_batch_size": 1, "packing": True}))
    report = census(tmp_path / "job.yaml", device="cpu", world_size=1, images=1)

    model, arguments = transformers.AutoModelForImageTextToText.from_config(config), ModelArguments("model")
    prepare_model_for_training(model, arguments)
    model = init_adapter(config, model, arguments, FinetuningArguments(**keys), is_trainable=True).train()
    ids = torch.tensor([[62, *[60] * 144, *[5] * 15]])
    images = {"pixel_values": torch.zeros(24 * 24, 1176), "image_grid_thw": torch.tensor([[1, 24, 24]])}
    batch = {"input_ids": ids, "labels": ids, "position_ids": torch.arange(160).repeat(3, 1, 1), **images}
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], fused=True)
    peaks, state = StepPeaks(), SimpleNamespace(global_step=0)
    for _ in range(3):
        peaks.begin(None, None, state)
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(**batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        state.global_step += 1
        peaks.end(None, None, state)
    support.assert_same_peak(report, [{"peaks": peaks}], f"images, {keys}")


@pytest.mark.parametrize("name", ["lora", "qlora-4", "freeze-last", "full-accumulating", "dpo"])
def test_the_census_with_an_accelerate_config_gives_the_peak_under_fsdp2(tmp_path, name):
    write_long_job(tmp_path, PRICED[name][0] | {"ddp_backend": "gloo"})
    sharding = {"fsdp_version": 2, "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP"}
    config = {"distributed_type": "FSDP", "num_processes": 2, "mixed_precision": "bf16", "fsdp_config": sharding}
    (tmp_path / "fsdp.yaml").write_text(yaml.safe_dump(config))
    command = support.torchrun(str(support.HERE / "llamafactory_fsdp.py"), "job.yaml")
    real = support.run(command, tmp_path, "probe", support.CENSUS_PATHS, PROBE_PEAKS="1")
    report = census(tmp_path / "job.yaml", accelerate=tmp_path / "fsdp.yaml", device="cpu")
    support.assert_same_peak(report, [records[0] for records in real.ranks], f"{name} under FSDP2")
