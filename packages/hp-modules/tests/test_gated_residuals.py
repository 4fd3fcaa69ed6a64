"""Qwen4's residual streams and n-gram embeddings, against Transformers' own modules."""

import copy
import pickle
from collections import Counter

import pytest
import torch
from modules_support import (
    assert_same_results,
    assert_same_text,
    assert_same_training,
    batch,
    fused_copy,
    kernel_calls,
    saved_tensors,
    tiny_model,
    training_step,
)
from torch import nn
from torch.nn import functional

import hp_modules

NGRAMS = {"ple_layer_ids": [1], "ple_embed_dim": 16, "heads_per_ngram": 2, "ngram_vocab_size_base": 50}
NGRAMS |= {"eos_token_id": 3, "split_ngram_parts": 2}
WIDTH = 5 * 32  # of all the streams


@pytest.fixture(scope="module")
def stock():
    model = tiny_model("qwen4_moe", **NGRAMS)
    nn.init.normal_(model.model.layers[0].ple.conv1d.weight)  # It starts at zero, and would then mix no tokens.
    # Under the initial decay, which is strong, stock's gradients of the decay are largely rounding errors.
    nn.init.constant_(model.model.layers[0].linear_attn.A_log, -2.0)
    return model


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr("hp_modules._core.recompute.MIN_BYTES", 1)


def stream_calls(model):
    calls = Counter(name for name, _ in kernel_calls(model, **batch()))
    return calls["gated_mean_forward"], calls["mhc_add_forward"]


def test_every_part_is_fused_and_trains_and_generates_as_stock(stock, any_size):
    fused = copy.deepcopy(stock)
    report = hp_modules.fuse(fused, quiet=True)
    assert Counter(report.replaced.values())["GatedResiduals"] == 5 + 2 + 1
    assert not [name for name in report.skipped if "norm" in name]
    assert stream_calls(fused) == (5, 4)
    assert_same_training(stock, fused)
    assert_same_text(stock, fused)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_runs_each_layer_again(stock, reentrant, any_size):
    fused = fused_copy(stock)
    fused.gradient_checkpointing_enable({"use_reentrant": reentrant})
    inputs = batch() | {"use_cache": True}
    assert Counter(name for name, _ in kernel_calls(training_step, fused, inputs))["gated_mean_forward"] == 5 + 4
    assert_same_results(training_step(fused, inputs), training_step(stock))


@pytest.mark.parametrize("autocast", [False, True])
def test_of_the_streams_size_only_the_streams_are_saved(autocast, any_size):
    fused = fused_copy(tiny_model("qwen4_moe"))
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        saved = saved_tensors(fused, batch(length=13))
    assert [each.dtype for each in saved if each.numel() == 2 * 13 * WIDTH] == [torch.float32] * 5


def test_under_autocast_the_gates_are_as_near_to_fp32_as_stock(stock, any_size):
    theirs = stock.model.layers[0].attn_hyper_connection
    ours, x = fused_copy(theirs), torch.randn(2, 9, WIDTH, requires_grad=True)

    def step(module, autocast):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            mixed, _, gates = module(x)
        gradients = torch.autograd.grad(mixed.square().sum() + gates.square().sum(), [x, *module.parameters()])
        return dict(enumerate([mixed.detach(), gates.detach(), *gradients]))

    actual, expected = step(ours, True), step(theirs, True)
    assert [each.dtype for each in actual.values()] == [each.dtype for each in expected.values()]
    assert_same_results(actual, step(theirs, False), 2e-2)


@pytest.mark.parametrize("child", ["hc_norm", "input_mix_weight_down", "input_mix_weight_up", "block_inject_weight"])
def test_a_hook_on_a_child_still_acts(stock, child, any_size):
    theirs = copy.deepcopy(stock.model.layers[0].attn_hyper_connection)
    ours, x, results = fused_copy(theirs), torch.randn(2, 5, WIDTH, requires_grad=True), []
    for module in (ours, theirs):
        getattr(module, child).register_forward_hook(lambda _, inputs, out: out + 0.5)
        mixed, _, gates = module(x)
        results.append([mixed, gates, *torch.autograd.grad(mixed.sum() + gates.sum(), [x, *module.parameters()])])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    assert "gated_mean_forward" in dict(kernel_calls(ours, x))


@pytest.mark.parametrize("described_by", ["position_ids", "seq_idx"])
def test_packed_samples_stay_apart(stock, described_by):
    """The rows hold different numbers of samples, some shorter than an n-gram or the convolution."""
    rows, tokens = [[5, 1, 2, 12], [13, 7]], batch(length=20)["input_ids"]
    positions = torch.stack([torch.cat([torch.arange(length) for length in lengths]) for lengths in rows])
    description = {"position_ids": positions}
    if described_by == "seq_idx":
        description["seq_idx"] = (positions == 0).cumsum(1).int() - 1
    fused = fused_copy(stock)
    packed = fused(input_ids=tokens, use_cache=False, **description).logits
    samples = [sample for row, lengths in zip(tokens, rows, strict=True) for sample in row.split(lengths)]
    alone = torch.cat([stock(input_ids=sample[None], use_cache=False).logits for sample in samples], 1).view_as(packed)

    def results(model, logits):
        model.zero_grad()
        logits.square().mean().backward()
        return {"logits": logits.detach()} | {
            name: p.grad for name, p in model.named_parameters() if p.grad is not None
        }

    assert_same_results(results(fused, packed), results(stock, alone))


def test_packed_samples_are_refused_while_the_ngrams_are_stock(stock):
    fused = copy.deepcopy(stock)
    hp_modules.fuse(fused, skip=["*.ple"], quiet=True)
    with pytest.raises(ValueError, match="cannot be kept apart: Qwen4MoeTextPLELayer mixes tokens"):
        fused(**batch(), position_ids=torch.arange(6).repeat(2, 2))


def test_a_stored_model_is_fused_again_and_can_be_unfused(stock):
    loaded = pickle.loads(pickle.dumps(fused_copy(stock)))
    assert stream_calls(loaded) == (5, 4)
    hp_modules.unfuse(loaded)
    assert not kernel_calls(loaded, **batch())


class OwnGates(nn.Module):
    """Qwen4's formula in other words, with settings that make it another."""

    def __init__(self, divisor=4, gain=2, limit=None, projects_raw_streams=False):
        super().__init__()
        self.write, self.widen, self.narrow = nn.Linear(32, 4), nn.Linear(6, 32), nn.Linear(32, 6)
        self.norm = nn.LayerNorm(32)
        self.divisor, self.gain, self.limit, self.projects_raw_streams = divisor, gain, limit, projects_raw_streams

    def forward(self, x):
        y = self.norm(x)
        logits = self.widen(functional.silu(self.narrow(x if self.projects_raw_streams else y) / self.divisor))
        if self.limit is not None:
            logits = logits.clamp(max=self.limit)
        mixed = (y * logits.sigmoid()).view(*x.shape[:-1], 4, 8).mean(-2)
        return mixed, x, (self.write(y) * 0.25).sigmoid() * self.gain


def test_a_users_own_gates_are_recognised():
    theirs, x = OwnGates(), torch.randn(5, 32)
    ours = fused_copy(theirs)
    assert kernel_calls(ours, x) == [("gated_mean_forward", "torch")]
    torch.testing.assert_close(ours(x), theirs(x))


@pytest.mark.parametrize(
    "change", [{"divisor": 3}, {"gain": 1}, {"limit": 1e4}, {"projects_raw_streams": True}], ids=str
)
def test_look_alikes_are_left_alone(change):
    report = hp_modules.fuse(nn.Sequential(OwnGates(**change)), quiet=True)
    assert "0" in report.skipped
    assert not report.replaced


@pytest.mark.exhaustive
def test_the_triton_back_end_matches(stock):
    fused, inputs = copy.deepcopy(stock), batch(rows=1, length=9)
    hp_modules.fuse(fused, "gated_mean=triton,mhc_post=triton,rms_norm=triton", quiet=True)
    assert {("gated_mean_forward", "triton"), ("mhc_add_forward", "triton")} <= {*kernel_calls(fused, **inputs)}
    assert_same_training(stock, fused, inputs)


@pytest.mark.exhaustive
def test_lora_on_the_projections(stock, any_size):
    peft = pytest.importorskip("peft")
    models = []
    for model in (copy.deepcopy(stock), fused_copy(stock)):
        torch.manual_seed(0)
        targets = ["input_mix_weight_down", "input_mix_weight_up", "block_inject_weight", "key_proj"]
        models.append(peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)))
    assert stream_calls(models[1]) == (5, 4)
    assert_same_training(*models)


@pytest.mark.exhaustive
def test_an_activation_budget_and_the_check(stock, any_size):
    fused = copy.deepcopy(stock)
    fused.gradient_checkpointing_enable()
    hp_modules.fuse(fused, activation_budget="1GiB", quiet=True)
    for _ in range(3):
        assert_same_training(stock, fused)
    assert hp_modules.check(fused, batch()).ok


@pytest.mark.exhaustive
def test_the_gates_compile_whole(stock):
    theirs, x = stock.model.layers[0].attn_hyper_connection, torch.randn(2, 5, WIDTH, requires_grad=True)
    ours = torch.compile(fused_copy(theirs), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(*(torch.autograd.grad(each(x)[0].square().sum(), x) for each in (ours, theirs)))
