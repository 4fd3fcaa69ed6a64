"""What `fuse` replaces, what it leaves alone, and what it says."""

import copy
import pkgutil
import sys
from types import MethodType

import pytest
from modules_support import assert_same_training, batch, kernel_calls, tiny_model, training_step
from torch import nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextRMSNorm

import hp_modules
from hp_modules._factories import causal_lm_loss
from hp_modules._factory import builtins
from hp_modules._stock import qualified_name


def test_prints_what_was_replaced_what_was_not_and_why(capsys):
    report = hp_modules.fuse(tiny_model(hidden_act="gelu"), "triton")
    assert capsys.readouterr().out == f"{report}\n"
    assert str(report).splitlines() == [
        "Replaced (9):",
        "  GQAAttention: model.layers.*.self_attn x2, model",
        "  RMSNorm: model.layers.*.input_layernorm x2, model.layers.*.post_attention_layernorm x2, model.norm",
        "  CausalLMLoss: the model itself",
        "Left alone (2):",
        "  its activation is GELUActivation, not SiLU: model.layers.*.mlp x2",
        "Note: attention has no triton back end, and chooses as auto does",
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
    assert len(kernel_calls(model, **batch())) == 16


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
        (lambda: DoubledNorm(32), "its class DoubledNorm overrides forward"),
        (lambda: UncentredNorm(32), "its class UncentredNorm overrides _norm"),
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
    assert report.skipped["model.norm"] == "something else has patched LlamaRMSNorm.forward"
    assert "patched apply_rotary_pos_emb" in report.skipped["model.layers.0.self_attn"]
    assert_same_training(stock, model)


def test_every_declared_class_exists_and_has_one_factory():
    names = [name for entry in builtins().values() for name in entry.classes]
    assert len(names) == len(set(names))
    for name in names:
        assert qualified_name(pkgutil.resolve_name(name)) == name


def test_every_factory_is_public():
    assert {name for name in hp_modules.__all__ if name[0].isupper()} == set(builtins())
