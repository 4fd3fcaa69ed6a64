"""The real SmolLM2-135M-Instruct, fused, against itself as Transformers runs it."""

import copy
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from modules_support import assert_same_results, fused_copy, greedy_tokens, kernel_calls, saved_bytes, training_step
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoTokenizer

import hp_modules

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "A lighthouse keeper writes the weather in a ledger each morning. After forty years the ledger says more about "
    "the coast than any chart, and the fishermen ask to read it before they buy a new boat."
)


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(MODEL, padding_side="left")


@pytest.fixture
def stock():
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).train()


def step_on(tokens):
    return {"input_ids": tokens, "labels": tokens, "use_cache": False}


def assert_matches_stock(results, stock, inputs):
    """The loss and the whole gradient within 1e-4 of stock's; each tensor within 1e-4 of stock's less its noise.

    torch's fp32 cross entropy over 49,152 logits alone moves some of stock's gradients by 6e-4 from their float64
    values. So for the comparison tensor by tensor, stock takes that one step in float64.
    """
    expected = training_step(stock, inputs)
    torch.testing.assert_close(results["loss"], expected.pop("loss"), rtol=1e-4, atol=0)
    difference = torch.stack([(results[name] - gradient).norm() for name, gradient in expected.items()]).norm()
    error = difference / torch.stack([gradient.norm() for gradient in expected.values()]).norm()
    print(f"relative error of the whole gradient: {error:.1e}")
    assert error <= 1e-4
    del expected
    stock.loss_function = lambda logits, labels, **_: cross_entropy(logits[0, :-1].double(), labels[0, 1:])
    assert_same_results(results, training_step(stock, inputs), tolerance=1e-4)


def test_every_module_is_fused_and_loss_and_gradients_are_stocks(stock, tokenizer):
    fused = copy.deepcopy(stock)
    report = hp_modules.fuse(fused, quiet=True)
    assert (len(report.replaced), report.skipped, report.notes) == (30 * 4 + 3, {}, [])
    inputs = step_on(tokenizer(TEXT, return_tensors="pt").input_ids)
    assert_matches_stock(training_step(fused, inputs), stock, inputs)


def test_greedy_text_is_stocks(stock, tokenizer):
    chats = [[{"role": "user", "content": question}] for question in ("What is the capital of France?", "Hello!")]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    expected = greedy_tokens(stock, prompts, new_tokens=12)
    hp_modules.fuse(stock, quiet=True)
    actual = greedy_tokens(stock, prompts, new_tokens=12)
    assert actual == expected
    assert "Paris" in tokenizer.decode(actual[0])


def test_a_training_step_on_the_triton_kernels_is_stocks(stock, tokenizer):
    fused, inputs = fused_copy(stock, "triton"), step_on(tokenizer(TEXT, return_tensors="pt").input_ids[:, :6])
    results = {}
    calls = kernel_calls(lambda: results.update(training_step(fused, inputs)))
    assert_matches_stock(results, stock, inputs)
    operators = ("rms_norm", "rotary_mul", "silu_mul", "linear_cross_entropy")
    assert set(calls) == {(f"{name}_{half}", "triton") for name in operators for half in ("forward", "backward")}


def test_saves_at_most_52_percent_of_stocks_bytes():
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16).train()
    inputs = step_on(torch.randint(model.config.vocab_size, (1, 1024)))
    stock_bytes = saved_bytes(model, inputs)
    hp_modules.fuse(model, quiet=True)
    fused_bytes = saved_bytes(model, inputs)
    print(f"saved for backward: stock {stock_bytes / 2**20:.1f} MiB, fused {fused_bytes / 2**20:.1f} MiB")
    assert fused_bytes <= 0.52 * stock_bytes


def test_the_example_lowers_the_loss_on_text_that_it_did_not_train_on(monkeypatch, capsys):
    example = str(Path(__file__).parents[1] / "docs" / "examples" / "finetune.py")
    monkeypatch.setattr(sys, "argv", [example, "--steps", "4", "--seq-len", "96"])
    runpy.run_path(example, run_name="__main__")
    output = capsys.readouterr().out
    before, after = map(float, re.search(r"held-out loss: (\S+) -> (\S+)", output).groups())
    assert "CausalLMLoss" in output
    assert after < before - 0.05
