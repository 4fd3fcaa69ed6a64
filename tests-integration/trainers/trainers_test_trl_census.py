"""Run by `nox -s trl-full`: the census of each objective, from flags, against TRL's real peak."""

import json

import pytest
import trainer_support as support

from hp_census import census

USUAL = {"batch_size": 4, "seq_len": 128, "completion_len": 16, "recompute": "full"}
PURE = {"precision": "pure"}
LORA = {"lora": 8, "fp32_frozen": False}
FP32 = {"lora": 8, "dtype": "float32", "precision": "pure"}
PAIRS = {"objective": "dpo", "batch_size": 2, "completion_len": 96}
# Each job's model, and the census's flags, from which TRL's arguments follow.
JOBS = {
    "DPO": ("model", PAIRS),
    "DPO with LoRA": ("model", PAIRS | LORA | {"recompute": "none"}),
    "DPO in two tiles": ("wide", PAIRS | PURE | {"batch_size": 1}),
    "GRPO": ("model", {"objective": "grpo", "reference": False}),
    "GRPO with a reference": ("model", {"objective": "grpo", "global_batch": 8, "recompute": "none"} | PURE),
    "GRPO that peaks in its prompts": ("model", {"objective": "grpo", "batch_size": 2, "global_batch": 32} | FP32),
    "GRPO that peaks in its cache": (
        "model",
        {"objective": "grpo", "batch_size": 1, "global_batch": 64, "seq_len": 40, "completion_len": 36} | FP32,
    ),
    "GRPO with LoRA": ("model", {"objective": "grpo", "batch_size": 2, "global_batch": 32} | LORA),
    "RLOO": ("model", {"objective": "rloo"} | LORA),
    "KTO": ("model", {"objective": "kto", "completion_len": 96}),
    "distillation": ("model", {"objective": "distillation", "teacher": "teacher", "completion_len": 32}),
    "SFT": ("model", {"objective": "sft", "completion_len": 96}),
}


def for_trl(model, flags):
    flags = USUAL | flags
    options = {
        "per_device_train_batch_size": flags["batch_size"],
        "gradient_checkpointing": flags["recompute"] == "full",
    }
    options["gradient_accumulation_steps"] = flags.get("global_batch", flags["batch_size"]) // flags["batch_size"]
    if "dtype" not in flags and (flags.get("precision") == "pure" or "lora" in flags):
        options["model_init_kwargs"] = {"dtype": "bfloat16"}
    options["bf16"] = flags.get("precision") != "pure"
    if flags["objective"] == "grpo":
        options["beta"] = 0.04 if flags.get("reference", True) else 0.0
    lengths = {"prompt": flags["seq_len"] - flags["completion_len"], "completion": flags["completion_len"]}
    return {"objective": flags["objective"], "model": model, **lengths, "lora": flags.get("lora"), "options": options}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trl")
    support.save_tiny_model(folder / "model", **support.SIZES)
    support.save_tiny_model(folder / "wide", **support.SIZES | {"vocab_size": 40_000})
    support.save_tiny_model(folder / "teacher", **support.SIZES | {"hidden_size": 256})
    (folder / "jobs.json").write_text(json.dumps([for_trl(*job) for job in JOBS.values()]))
    stock, fused = support.stock_and_fused(["python", str(support.HERE / "trl_peaks.py")], folder, PROBE_PEAKS="1")
    return folder, {"none": stock.ranks[0], "fused": fused.ranks[0]}


@pytest.mark.parametrize("plan", ["none", "fused"])
@pytest.mark.parametrize("name", JOBS)
def test_the_census_gives_the_peak(runs, monkeypatch, name, plan):
    (folder, records), (model, flags) = runs, JOBS[name]
    monkeypatch.chdir(folder)
    report = census(model, device="cpu", plan=plan, head="trl", optimizer_kernel="fused", **USUAL | flags)
    support.assert_same_peak(report, [records[plan][list(JOBS).index(name)]], f"{name}, plan {plan}")
    if "peaks in" in name and plan == "fused":
        assert report.peak["operator"] == "generate"
