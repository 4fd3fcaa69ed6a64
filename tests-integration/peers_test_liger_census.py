"""The census of a job with Liger, against Liger's own Ascend back end on the CPU, with its launches skipped."""

import functools
import importlib
import json
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers

from hp_census import census
from hp_census._setup import liger
from tools.bench.host_time import launches_skipped

sys.path.append(str(Path(__file__).parents[1] / "packages/hp-census/tests"))
support = importlib.import_module("census_support")

SIZES = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 2, "head_dim": 32, "vocab_size": 2048}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "dtype": "bfloat16"}
JOB = {"model": "model", "dataset": "chat.jsonl", "tuner_type": "full", "use_liger_kernel": True, "max_length": 256}
JOB |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 1, "padding_free": True}
JOB |= {"optim": "adamw_torch", "gradient_checkpointing": False}


@pytest.fixture
def ascend(monkeypatch):
    """Makes Liger's modules call its Ascend functions, as they do on an NPU. Returns the module of its loss."""
    modules = functools.partial(importlib.import_module, package="liger_kernel")
    monkeypatch.setenv("ASCEND_UB_CAPACITY_BITS", str(192 * 1024 * 8))
    # Only triton-ascend has these names, and no kernel runs.
    for name in ("triton.language.extra.cann", "triton.language.extra.cann.extension"):
        monkeypatch.setitem(sys.modules, name, mock.Mock())
    monkeypatch.setattr(importlib.import_module("triton.language.math"), "tanh", None, raising=False)
    norm, swiglu, rope, loss = (
        modules(f".ops.backends._ascend.ops.{name}")
        for name in ("rms_norm", "swiglu", "rope", "fused_linear_cross_entropy")
    )
    monkeypatch.setattr(modules(".transformers.rms_norm"), "LigerRMSNormFunction", norm.LigerRMSNormFunction)
    monkeypatch.setattr(modules(".transformers.swiglu"), "_swiglu_dispatch", swiglu.LigerSiLUMulFunction.apply)
    monkeypatch.setattr(modules(".transformers.monkey_patch"), "liger_rotary_pos_emb", rope.LigerRopeFunction.apply)
    function = loss.LigerFusedLinearCrossEntropyFunction
    monkeypatch.setattr(modules(".transformers.functional"), "LigerFusedLinearCrossEntropyFunction", function)
    monkeypatch.setattr(liger, "_DEVICE", "cpu")
    return loss


@pytest.mark.parametrize(
    ("model_type", "keys", "saves_logits"),
    [
        ("qwen3", {}, True),
        ("qwen2", {"gradient_checkpointing": True}, True),
        ("llama", {"gradient_checkpointing": True, "per_device_train_batch_size": 40}, False),
        ("qwen2", {"loss_scale": "hermes"}, True),
    ],
    ids=["plain", "checkpoints", "chunks", "weighted tokens"],
)
def test_saved_bytes_and_peak_are_ligers(tmp_path, monkeypatch, ascend, model_type, keys, saves_logits):
    job, config = JOB | keys, transformers.AutoConfig.for_model(model_type, **SIZES)
    config.save_pretrained(tmp_path / "model")
    (tmp_path / "job.json").write_text(json.dumps(job))
    if not saves_logits:  # The real limit is 4 GiB.
        monkeypatch.setattr(ascend, "_get_logits_save_limit_bytes", lambda device: 0)
        monkeypatch.setattr(liger, "_MOST_SAVED_LOGITS", 0)
    report = census(tmp_path / "job.json", device="cpu", world_size=1)

    model = transformers.AutoModelForCausalLM.from_config(config).train()
    if job["gradient_checkpointing"]:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    tokens = torch.ones(job["per_device_train_batch_size"], job["max_length"], dtype=torch.long)

    def loss():
        return model(tokens, labels=tokens, use_cache=False, skip_logits="loss_scale" not in job).loss

    with mock.patch.dict(vars(sys.modules[type(model).__module__])), launches_skipped():
        importlib.import_module("liger_kernel.transformers")._apply_liger_kernel_to_instance(model)
        saved, peak = support.real_held_bytes(model, loss, []), support.real_peak_bytes(model, loss, [tokens])
    print(f"saved: {report.saved_bytes / saved - 1:+.1%}, peak: {report.peak_bytes / peak - 1:+.1%}")
    assert report.unpriced == []
    assert report.saved_bytes == pytest.approx(saved, rel=0.05)
    assert report.peak_bytes == pytest.approx(peak, rel=0.05)
