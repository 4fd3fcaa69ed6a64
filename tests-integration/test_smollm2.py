"""The real SmolLM2-135M-Instruct, fused, against itself as Transformers runs it."""

import copy
import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from accelerate.state import AcceleratorState
from modules_support import assert_same_results, fused_copy, greedy_tokens, kernel_calls, saved_bytes, training_step
from torch.nn.functional import cross_entropy
from training_support import fused_kinds, with_operators
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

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
    assert (len(report.replaced), report.skipped, len(report.notes)) == (30 * 4 + 3, {}, 1)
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


@pytest.mark.exhaustive
def test_a_training_step_on_the_triton_kernels_is_stocks(stock, tokenizer):
    fused, inputs = fused_copy(stock, "triton"), step_on(tokenizer(TEXT, return_tensors="pt").input_ids[:, :6])
    results = {}
    calls = kernel_calls(lambda: results.update(training_step(fused, inputs)))
    assert_matches_stock(results, stock, inputs)
    operators = ("rms_norm", "rotary_mul_qk", "silu_mul", "linear_cross_entropy")
    assert set(calls) == {(f"{name}_{half}", "triton") for name in operators for half in ("forward", "backward")}


def test_the_command_checks_the_first_layer_on_the_triton_kernels():
    """It must turn on Triton's interpreter by itself."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "hp_modules", "check", MODEL, "--backend", "triton", "--layers", "1"]
    output = subprocess.check_output([*command, "--seq-len", "4", "--json"], env=environment)
    result = json.loads(output)
    assert (result["ok"], result["layers"], result["dtype"]) == (True, 1, "bfloat16")
    on_triton = {operator for operator, backends in result["backends"].items() if backends == ["triton"]}
    assert on_triton == {"rms_norm", "rotary_mul_qk", "silu_mul", "linear_cross_entropy"}


@pytest.mark.exhaustive
def test_the_whole_model_is_checked_in_bf16_on_text_that_it_can_read(tokenizer):
    result = hp_modules.check(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16))
    print(result)
    assert result.ok
    assert result.stock.loss < 5  # Random tokens give more than 10.


class CountingTrainer(Trainer):
    """Evaluates with no logits, as the manual shows, and counts our operators in every step."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.training_counts, self.evaluation_counts = [], []

    def training_step(self, *args):
        loss, operators = with_operators(super().training_step, *args)
        self.training_counts.append(operators)
        return loss

    def prediction_step(self, model, inputs, prediction_loss_only, ignore_keys=None):
        inputs = {**inputs, "skip_logits": prediction_loss_only}
        result, operators = with_operators(super().prediction_step, model, inputs, prediction_loss_only, ignore_keys)
        self.evaluation_counts.append(operators)
        return result


def train_and_evaluate(backend, tokens, folder, steps):
    """In a user's order: load, fuse, and hand the model to `Trainer`, which evaluates after every step."""
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    if backend is not None:
        hp_modules.fuse(model, backend, quiet=True)
    arguments = TrainingArguments(
        folder, use_cpu=True, report_to=[], disable_tqdm=True, save_strategy="no", logging_steps=1, max_steps=steps,
        per_device_train_batch_size=1, optim="sgd", learning_rate=0.02, eval_strategy="steps", eval_steps=1,
    )  # fmt: skip
    rows = [{"input_ids": row, "labels": row} for row in tokens]
    trainer = CountingTrainer(model, arguments, train_dataset=rows, eval_dataset=rows[:1])
    trainer.train()
    AcceleratorState._reset_state(reset_partial_state=True)
    history = trainer.state.log_history
    return trainer, [entry[name] for entry in history for name in ("loss", "grad_norm", "eval_loss") if name in entry]


@pytest.mark.parametrize(("backend", "steps", "length"), [("torch", 3, 12), ("triton", 1, 4)])
def test_trainer_stays_fused_and_follows_stocks_loss(backend, steps, length, tokenizer, tmp_path):
    tokens = tokenizer(TEXT, return_tensors="pt").input_ids[0, : steps * length].view(steps, length)
    _, expected = train_and_evaluate(None, tokens, tmp_path, steps)
    trainer, logged = train_and_evaluate(backend, tokens, tmp_path, steps)
    assert len(logged) == 3 * steps
    assert logged == pytest.approx(expected, rel=1e-3)
    first, last = trainer.training_counts[0], trainer.training_counts[-1]
    assert first == last
    assert (last["rms_norm_forward"], last["silu_mul_backward"]) == (61, 30)
    for counts in (last, trainer.evaluation_counts[-1]):
        assert fused_kinds(counts) >= {"rms_norm", "silu_mul", "linear_cross_entropy"}


@pytest.mark.exhaustive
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
