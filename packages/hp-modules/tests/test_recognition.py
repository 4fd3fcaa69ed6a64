"""A module is fused for what it computes. Look-alikes are left alone, and copies under other names are fused."""

import copy
import importlib.util
import inspect
import sys

import pytest
import torch
import transformers
from modules_support import assert_same_training, batch, fused_copy, kernel_calls, tiny_config, tiny_model
from torch import nn
from torch.nn import functional
from transformers.models.llama import modeling_llama as llama
from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen3_moe

import hp_modules

MLP, EXPERTS, ATTENTION = "model.layers.0.mlp", "model.layers.1.mlp.experts", "model.layers.0.self_attn"


def with_forward(module, forward):
    """The module under its own class's name, running `forward`."""
    module.__class__ = type(type(module).__name__, (type(module),), {"forward": forward})
    return module


def fuse_and_compare(stock):
    fused = copy.deepcopy(stock)
    report = hp_modules.fuse(fused, quiet=True)
    assert_same_training(stock, fused)
    return report


def normed(x, eps=1e-6):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


def _keeps_its_input(self, x):
    self.last = x
    return self.weight * normed(x)


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda self, x: self.weight * x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 1e-6), "does not compute"),
        (lambda self, x: self.weight * normed(x - x.mean(-1, keepdim=True)), "does not compute"),
        (lambda self, x: self.weight.detach() * normed(x), "does not compute"),
        (lambda self, x: self.weight * normed(x.clamp(-6e4, 6e4)), "clamps"),
        (lambda self, x: self.weight * normed(torch.nan_to_num(x)), "nan_to_num"),
        (lambda self, x: self.weight * normed(x) * (2 if self.training else 1), "does not compute"),
        (lambda self, x: self.weight * normed(x) * (1 if self.training else 2), "does not compute"),
        (lambda self, x: self.weight * normed(x) * (2 if x.shape[1] > 4096 else 1), "branches on the size"),
        (lambda self, x: self.weight * normed(x) * (2 if x.numel() // 32 > 4096 else 1), "branches on the size"),
        (lambda self, x: self.weight * normed(x) * (2 if x.sum() > 1e30 else 1), "torch's gt"),
        (
            lambda self, x: (self.weight * normed(x) * (2 if x.dtype == torch.half else 1)).to(x.dtype),
            "in torch.float16",
        ),
        (lambda self, x: self.weight * normed(x[:, :4096]), "cuts a tensor at 4096"),
        (_keeps_its_input, "keeps something"),
    ],
)
def test_a_norm_that_only_looks_like_one(forward, reason):
    stock = tiny_model(num_hidden_layers=1)
    with_forward(stock.model.norm, forward)
    assert reason in fuse_and_compare(stock).skipped["model.norm"]


@pytest.mark.parametrize(
    "make",
    [
        lambda norm: nn.RMSNorm(32, eps=1e-3),
        lambda norm: with_forward(norm, lambda self, h: functional.rms_norm(h, (32,), self.weight, 0.25)),
        lambda norm: with_forward(
            norm, lambda self, h: h / (h.square().mean(-1, keepdim=True) + 0.1) ** 0.5 * (self.weight + 1)
        ),
    ],
)
def test_a_norm_in_other_words(make):
    stock = tiny_model(num_hidden_layers=1)
    stock.model.norm = make(stock.model.norm)
    assert fuse_and_compare(stock).replaced["model.norm"] == "RMSNorm"


def test_an_epsilon_changed_after_fusing_is_used():
    stock = tiny_model(num_hidden_layers=1)
    fused = fused_copy(stock)
    stock.model.norm.variance_epsilon = fused.model.norm.variance_epsilon = 0.5
    assert_same_training(stock, fused)


def gated(self, x):
    return self.act_fn(self.gate_proj(x)) * self.up_proj(x)


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda self, x: self.down_proj(gated(self, x).clamp(-6e4, 6e4)), "does not compute"),
        (
            lambda self, x: self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=500)) * self.up_proj(x)),
            "does not compute",
        ),
        (lambda self, x: self.down_proj(torch.tanh(gated(self, x) / 1e5) * 1e5), "does not compute"),
        (lambda self, x: self.down_proj(gated(self, x) * (0.5 if self.training else 1)), "does not compute"),
        (lambda self, x: self.down_proj(functional.dropout(gated(self, x), 0.0, self.training)), "dropout"),
        (lambda self, x: self.down_proj(gated(self, 2 * x)), "does more than gate"),
        (lambda self, x: self.down_proj(gated(self, x)) * 2, "does more than gate"),
        (lambda self, x: self.down_proj(self.gate_proj(x).relu() * self.up_proj(x)), "torch's relu"),
    ],
)
def test_an_mlp_that_only_looks_like_one(forward, reason):
    stock = tiny_model(num_hidden_layers=1)
    with_forward(stock.get_submodule(MLP), forward)
    assert reason in fuse_and_compare(stock).skipped[MLP]


def _with_roles_swapped_and_clamped(self, x):
    return self.down_proj(self.gate_proj(x).clamp(-0.5, 0.5) * functional.gelu(self.up_proj(x).clamp(max=0.5)))


def test_an_mlp_in_other_words():
    stock = tiny_model(num_hidden_layers=1)
    with_forward(stock.get_submodule(MLP), _with_roles_swapped_and_clamped)
    assert fuse_and_compare(stock).replaced[MLP] == "SwiGLUMLP"


def test_an_mlps_last_dropout_drops_what_stock_drops():
    stock, x = tiny_model().get_submodule(MLP), torch.randn(3, 32)
    stock.rate = 0.5
    with_forward(stock, lambda self, x: functional.dropout(self.down_proj(gated(self, x)), self.rate, self.training))
    results = []
    for mlp in (stock, hp_modules.SwiGLUMLP(module=stock)):
        torch.manual_seed(0)
        results.append(mlp(x))
    torch.testing.assert_close(*results)
    assert (results[1] == 0).any()


def experts_loop(self, x, indices, weights, capacity=None, before=False):
    out = torch.zeros_like(x)
    for expert in indices.unique():
        rows, places = (each[:capacity] for each in torch.where(indices == expert))
        scale = weights[rows, places, None]
        gate, up = ((x[rows] * scale if before else x[rows]) @ self.gate_up_proj[expert].T).chunk(2, -1)
        out = out.index_add(0, rows, (functional.silu(gate) * up) @ self.down_proj[expert].T * (1 if before else scale))
    return out


@pytest.mark.parametrize(
    ("options", "reason"),
    [({}, None), ({"capacity": 1000}, "cuts a tensor at 1000"), ({"before": True}, "does not compute")],
)
def test_a_users_own_experts(options, reason):
    stock = tiny_model("qwen3_moe")
    with_forward(stock.get_submodule(EXPERTS), lambda self, x, i, w: experts_loop(self, x, i, w, **options))
    report = fuse_and_compare(stock)
    if reason is None:
        assert report.replaced[EXPERTS] == "GroupedExperts"
    else:
        assert reason in report.skipped[EXPERTS]
        assert "model.layers.1.mlp" in report.skipped


def test_experts_whose_gate_was_patched(monkeypatch):
    hp_modules.fuse(tiny_model("qwen3_moe"), quiet=True)
    monkeypatch.setattr(qwen3_moe.Qwen3MoeExperts, "_apply_gate", lambda self, x: x.chunk(2, -1)[0])
    assert EXPERTS in fuse_and_compare(tiny_model("qwen3_moe")).skipped


def _neighbours(x):
    return torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)


@pytest.mark.parametrize(("turn", "is_known"), [(_neighbours, True), (lambda x: x.flip(-1), False)])
def test_a_patched_helper_of_the_rope_helper(turn, is_known, monkeypatch):
    hp_modules.fuse(tiny_model(num_hidden_layers=1), quiet=True)
    monkeypatch.setattr(llama, "rotate_half", turn)
    stock = tiny_model(num_hidden_layers=1)
    notes = fuse_and_compare(stock).notes
    assert any("keeps its own apply_rotary_pos_emb" in note for note in notes) != is_known
    assert any("rotary" in name for name, _ in kernel_calls(fused_copy(stock), **batch())) == is_known


def test_a_patched_cross_entropy_is_not_bypassed(monkeypatch):
    hp_modules.fuse(tiny_model(num_hidden_layers=1), quiet=True)
    smoothed = lambda logits, labels, *_, **__: functional.cross_entropy(logits, labels, label_smoothing=0.1)  # noqa: E731
    monkeypatch.setattr("transformers.loss.loss_utils.fixed_cross_entropy", smoothed)
    assert "patched" in fuse_and_compare(tiny_model(num_hidden_layers=1)).skipped[""]


def users_llama(folder, monkeypatch, old="", new=""):
    """A model from a user's file, which holds the installed Llama's code under other names, with one edit."""
    source = (
        inspect.getsource(llama)
        .replace("from ...", "from transformers.")
        .replace("from .c", "from transformers.models.llama.c")
    )
    source = (
        source.replace("Llama", "Alpaca")
        .replace("AlpacaConfig", "LlamaConfig")
        .replace("@auto_docstring\n", "@(lambda f: f)\n")
    )
    source = (
        source.replace("rotate_half", "quarter_turn").replace("apply_rotary_pos_emb", "spin").replace("gate_proj", "w1")
    )
    assert old in source
    path = folder / "alpaca.py"
    path.write_text(source.replace(old, new, 1))
    module = importlib.util.module_from_spec(importlib.util.spec_from_file_location("alpaca", path))
    monkeypatch.setitem(sys.modules, "alpaca", module)
    module.__spec__.loader.exec_module(module)
    return module.AlpacaForCausalLM(tiny_config("llama")).train()


PADDED = batch() | {"attention_mask": torch.arange(12) >= torch.tensor([[0], [3]])}


def test_a_renamed_copy_of_llama_is_fused_as_llama_is(tmp_path, monkeypatch):
    stock, original = users_llama(tmp_path, monkeypatch), tiny_model()
    assert fuse_and_compare(stock) == hp_modules.fuse(original, quiet=True)
    assert kernel_calls(fused_copy(stock), **PADDED) == kernel_calls(original, **PADDED)


@pytest.mark.parametrize(
    ("line", "extra"),
    [
        ("        loss = None\n", "logits = logits - 0.1 * logits.detach().roll(1, -1)"),
        ("        loss = None\n", "logits[..., 0] = 0"),
        ("        loss = None\n", "logits = logits * -1.5"),
        ("        loss = None\n", "logits = torch.tanh(torch.tanh(logits * 3) * 3) * logits"),
        ("        loss = None\n", "logits = 0.5 * torch.tanh(logits / 0.1)"),
        ("        input_shape = hidden_states.shape[:-1]\n", "attention_mask = attention_mask.flip(0)"),
        ("        residual = hidden_states\n", "attention_mask = attention_mask.flip(0)"),
        ("        hidden_states = inputs_embeds\n", "causal_mask = causal_mask.flip(0)"),
        ("        hidden_states = inputs_embeds\n", "inputs_embeds = inputs_embeds * attention_mask[..., None]"),
    ],
)
def test_a_copy_that_does_more_with_its_logits_or_its_mask(line, extra, tmp_path, monkeypatch):
    stock = users_llama(tmp_path, monkeypatch, line, f"        {extra}\n{line}")
    assert_same_training(stock, fused_copy(stock), PADDED)


def test_fusing_reads_no_weight_and_leaves_the_random_stream_alone():
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(tiny_config("qwen3_moe", rms_norm_eps=0.0123))
        state = torch.random.get_rng_state()
        report = hp_modules.fuse(model, quiet=True)
    assert not report.skipped
    assert torch.equal(torch.random.get_rng_state(), state)
