"""The census's plan `vendor`, against ms-swift's own patches run through the contracts."""

import importlib

import pytest
import torch
import transformers

import hp_census

SIZES = {"vocab_size": 512, "hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 2, "head_dim": 128}
SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 2, "num_experts": 16, "moe_intermediate_size": 384}


def priced(model_type, plan):
    config = transformers.AutoConfig.for_model(model_type, **SIZES)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return hp_census.census(model, plan=plan, device="910b3", seq_len=4096)


def test_the_vendor_plan_costs_what_ms_swifts_patches_do():
    types = ("qwen3", "qwen3_moe")
    ours, stock = ([priced(model_type, plan) for model_type in types] for plan in ("vendor", "none"))
    patches = importlib.import_module("swift.model.npu_patch")
    with hp_census.npu_contracts():
        importlib.import_module(f"{patches.__name__}.model").apply_patch()
        theirs = [priced(model_type, "none") for model_type in types]
    for plan, patched, unpatched in zip(ours, theirs, stock, strict=True):
        assert patched.saved_bytes < 0.9 * unpatched.saved_bytes
        assert plan.saved_bytes == pytest.approx(patched.saved_bytes, rel=0.001)
        assert plan.peak_bytes == pytest.approx(patched.peak_bytes, rel=0.001)
        assert plan.cost["step_seconds"] == pytest.approx(patched.cost["step_seconds"], rel=0.01)
