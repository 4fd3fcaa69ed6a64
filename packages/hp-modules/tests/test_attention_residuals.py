"""Inkling 2's attention residuals, against Transformers' own modules."""

import copy
import inspect
from types import SimpleNamespace

import pytest
import torch
from modules_support import (
    assert_same_text,
    assert_same_training,
    batch,
    fused_copy,
    residual_calls,
    saved_bytes,
    tiny_model,
)
from torch import nn
from transformers.models.inkling2_loop import modeling_inkling2_loop

import hp_modules

WIDTH = 16


def inkling(**settings):
    """Its queries start at zero, where every softmax is uniform."""
    model = tiny_model("inkling2", **settings)
    for name, parameter in model.named_parameters():
        if name.endswith("_input.query"):
            nn.init.normal_(parameter)
    return model


def only_residuals_fused(model, backend="auto"):
    fused = copy.deepcopy(model)
    for parent in list(fused.modules()):
        for name, child in parent.named_children():
            if type(child).__name__ == "Inkling2BlockAttentionResidual":
                setattr(parent, name, hp_modules.AttentionResiduals(module=child, backend=backend))
    return fused


@pytest.mark.parametrize("layers_per_block", [1, 2])
def test_a_fused_inkling_trains_and_generates_as_transformers_does(layers_per_block):
    stock = inkling(n_layers_per_attn_res_block=layers_per_block)
    fused = fused_copy(stock)
    assert_same_training(stock, fused)
    assert_same_text(stock, fused, new_tokens=3)
    # Before each MLP, before the second layer's query, key and value, and at the end.
    assert residual_calls(fused, **batch()) == ["torch"] * 6


def test_inkling_on_the_triton_back_end():
    stock, inputs = inkling(), batch(1, 3)
    fused = only_residuals_fused(stock, "triton")
    assert_same_training(stock, fused, inputs)
    assert set(residual_calls(fused, **inputs)) == {"triton"}


@pytest.mark.parametrize("blocks", [0, 3])
def test_inkling_gives_fp32_for_half_precision_blocks(blocks):
    stock = inkling().model.layers[1].attention_input
    arguments = torch.randn(2, 5, blocks, 32).bfloat16(), torch.randn(2, 5, 32).bfloat16()
    torch.testing.assert_close(hp_modules.AttentionResiduals(module=stock)(*arguments), stock(*arguments))


def test_a_fused_inkling_saves_less():
    stock = inkling()
    assert saved_bytes(only_residuals_fused(stock)) < saved_bytes(stock)


def test_inkling_is_left_alone_when_ascendc_is_named():
    report = hp_modules.fuse(inkling().model.final_input, "ascendc", quiet=True)
    assert "normalised blocks" in report.skipped[""]


def test_a_hook_on_inklings_norm_still_runs():
    module, seen = hp_modules.AttentionResiduals(module=inkling().model.final_input), []
    module.norm.register_forward_hook(lambda *_: seen.append(True))
    assert not residual_calls(module, torch.randn(1, 2, 3, 32), torch.randn(1, 2, 32))
    assert seen


@pytest.mark.parametrize(("name", "extra"), [("Block", ()), ("Message", (1,))])
def test_the_residuals_of_inklings_loop(name, extra):
    config = SimpleNamespace(hidden_size=WIDTH, loop_layer_index_start=1, loop_layer_index_end=3)
    config._attn_implementation = "eager"
    stock = getattr(modeling_inkling2_loop, f"Inkling2Loop{name}AttentionResidual")(config)
    nn.init.normal_(stock.query)
    fused, arguments = fused_copy(stock), (torch.randn(2, 5, 3, WIDTH), torch.randn(2, 5, WIDTH), *extra)
    assert residual_calls(fused, *arguments)
    torch.testing.assert_close(fused(*arguments), stock(*arguments))


def test_inkling_with_a_patched_attention_function_is_left_alone(monkeypatch):
    module = inkling().model.final_input
    monkeypatch.setattr(inspect.getmodule(module), "repeat_kv", lambda states, count: 2 * states)
    assert hp_modules.fuse(module, quiet=True).skipped[""]
    assert not residual_calls(module, torch.randn(1, 2, 3, 32), torch.randn(1, 2, 32))
