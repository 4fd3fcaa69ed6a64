"""What `fuse` replaces, what it leaves alone, and what it says."""

import copy
import functools
import pkgutil
import re
import sys
from pathlib import Path
from types import MethodType

import pytest
import torch
from modules_support import (
    FAMILIES,
    assert_same_training,
    batch,
    fused_copy,
    kernel_calls,
    kernels_beside_attention,
    tiny_model,
    training_step,
)
from torch import nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextRMSNorm

import hp_modules
from hp_modules._core.factory import builtins
from hp_modules._layers.loss import factory as causal_lm_loss
from hp_ops.simulation import simulate


def test_prints_what_was_replaced_what_was_not_and_why(capsys):
    report = hp_modules.fuse(tiny_model(hidden_act="relu"), "triton")
    assert capsys.readouterr().out == f"{report}\n"
    assert str(report).splitlines() == [
        "Replaced (9):",
        "  GQAAttention: model.layers.*.self_attn x2, model",
        "  RMSNorm: model.layers.*.input_layernorm x2, model.layers.*.post_attention_layernorm x2, model.norm",
        "  CausalLMLoss: the model itself",
        "Left alone (2):",
        "  it uses torch's relu, which no fused form has: model.layers.*.mlp x2",
        "Note: attention has no triton back end, and chooses as auto does",
        "Note: in training, a call with labels returns no logits: pass skip_logits=False to get them, or "
        "return_token_accuracy=True for the accuracy alone",
    ]


def test_names_cannot_steer_the_terminal():
    report = hp_modules.fuse(nn.ModuleDict({"a\x1b[2J\nb": nn.LayerNorm(2)}), quiet=True)
    assert str(report).splitlines()[-1] == r"  no factory knows LayerNorm: a\x1b[2J\nb"


def test_fusing_twice_changes_nothing():
    model = tiny_model("qwen3")
    first = hp_modules.fuse(model, quiet=True)
    before = [dict(vars(module)) for module in model.modules()]
    second = hp_modules.fuse(model, quiet=True)
    assert (second.replaced, second.unchanged) == ({}, first.replaced)
    assert [vars(module) for module in model.modules()] == before


def test_fusing_again_changes_the_backend():
    model = tiny_model("qwen3")
    hp_modules.fuse(model, "eager", quiet=True)
    assert not kernel_calls(model, **batch())
    hp_modules.fuse(model, "torch", quiet=True)
    assert len(kernels_beside_attention(model)) == 14


def test_an_error_in_the_last_factory_undoes_all_the_others(monkeypatch):
    model = tiny_model("qwen3")
    before = [dict(vars(module)) for module in model.modules()]

    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    monkeypatch.setattr(causal_lm_loss, "replacement", interrupt)
    with pytest.raises(KeyboardInterrupt):
        hp_modules.fuse(model)
    assert [vars(module) for module in model.modules()] == before
    assert not kernel_calls(training_step, model)


def test_bad_arguments():
    with pytest.raises(ValueError, match="unknown backend 'cuda'"):
        hp_modules.fuse(nn.Identity(), "cuda")
    with pytest.raises(TypeError, match=r"model must be an nn\.Module, not str"):
        hp_modules.fuse("Qwen/Qwen3-8B")


class DoubledNorm(LlamaRMSNorm):
    def forward(self, hidden_states):
        return 2 * super().forward(hidden_states)


class UncentredNorm(Qwen3NextRMSNorm):
    def _norm(self, x):
        return x


class RenamedNorm(LlamaRMSNorm):
    def extra_repr(self):
        return "renamed"


def _with_own_forward():
    norm = LlamaRMSNorm(32)
    norm.forward = MethodType(lambda self, x: x * self.weight, norm)
    return norm


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: DoubledNorm(32), "it does not compute an RMS norm"),
        (lambda: UncentredNorm(32), "it does not compute an RMS norm"),
        (_with_own_forward, "something else has replaced its forward"),
        (lambda: nn.LayerNorm(32), "no factory knows LayerNorm"),
        (lambda: type("LlamaRMSNorm", (nn.Identity,), {})(), "no factory knows LlamaRMSNorm"),
        (lambda: RenamedNorm(32), None),
    ],
)
def test_a_module_that_may_compute_something_else_is_left_alone(make, reason):
    stock = tiny_model()
    stock.model.norm = make()
    fused = copy.deepcopy(stock)
    report = hp_modules.fuse(fused, quiet=True)
    assert report.skipped == ({"model.norm": reason} if reason else {})
    assert_same_training(stock, fused)


def test_what_another_library_has_patched_is_left_alone(monkeypatch):
    model = tiny_model(num_hidden_layers=1)
    monkeypatch.setattr(LlamaRMSNorm, "forward", lambda self, x: x)
    monkeypatch.setattr(sys.modules[LlamaRMSNorm.__module__], "apply_rotary_pos_emb", lambda q, k, cos, sin: (q, k))
    stock = copy.deepcopy(model)
    report = hp_modules.fuse(model, quiet=True)
    assert report.skipped["model.norm"] == "it does not compute an RMS norm"
    assert (
        "LlamaAttention keeps its own apply_rotary_pos_emb: it is not a rotary embedding that we know" in report.notes
    )
    assert_same_training(stock, model)


@pytest.mark.parametrize(
    ("family", "patched", "name"),
    [
        ("deepseek_v4", "apply_rotary_pos_emb", "model.layers.0.self_attn"),
        ("deepseek_v4", "eager_attention_forward", "model.layers.0.self_attn"),
    ],
)
def test_a_patch_that_passes_for_the_original_is_noticed(family, patched, name, monkeypatch):
    model = tiny_model(family)
    path = f"{type(model).__module__}.{patched}"
    original = pkgutil.resolve_name(path)
    monkeypatch.setattr(path, functools.wraps(original)(lambda *args, **kwargs: original(*args, **kwargs)))
    assert f"something else has patched {patched}" in hp_modules.fuse(model, quiet=True).skipped[name]


@pytest.mark.parametrize(
    ("family", "patched"),
    [("llama", "LlamaRMSNorm.forward"), ("llama", "rotate_half"), ("qwen3_next", "Qwen3NextRMSNorm._norm")],
)
def test_a_patch_that_passes_for_the_original_is_never_bypassed(family, patched, monkeypatch):
    model = tiny_model(family)
    unpatched, path = fused_copy(model)(**batch()).loss, f"{type(model).__module__}.{patched}"
    original = pkgutil.resolve_name(path)
    monkeypatch.setattr(path, functools.wraps(original)(lambda *args: 2 * original(*args)))
    assert abs(model(**batch()).loss - unpatched) > 1e-3
    assert_same_training(model, fused_copy(model))


def test_a_global_patched_after_one_model_was_fused_reaches_the_next(monkeypatch):
    hp_modules.fuse(tiny_model(), quiet=True)
    stock = tiny_model(attn_implementation="eager")
    monkeypatch.setattr(f"{type(stock).__module__}.eager_attention_forward", lambda _, query, *a, **k: (query, None))
    assert_same_training(stock, fused_copy(stock))


def test_a_dry_runs_own_tensors_take_the_fused_path():
    class StandIn(torch.Tensor):
        pass

    norm, x = hp_modules.RMSNorm(module=LlamaRMSNorm(8)), torch.ones(2, 8).as_subclass(StandIn)
    assert not kernel_calls(norm, x)
    with simulate("cpu", dry_run=True):
        assert kernel_calls(norm, x)


def test_every_factory_is_public():
    assert {name for name in hp_modules.__all__ if name[0].isupper()} == {
        *builtins(),
        "CheckResult",
        "ImportNotAllowed",
    }


def test_the_manual_lists_every_factory():
    page = (Path(__file__).parents[3] / "docs" / "fusing.md").read_text()
    assert set(re.findall(r"^\| `(\w+)` \|", page, re.MULTILINE)) >= set(builtins())


def test_nothing_is_left_alone_in_the_families_of_these_tests():
    assert [family for family in FAMILIES if hp_modules.fuse(tiny_model(family), quiet=True).skipped] == ["inkling2"]
