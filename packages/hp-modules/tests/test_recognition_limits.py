"""A trial sees one state of a module and one kind of call. What it did not see must not be taken as proved."""

import copy
import functools
import sys
from types import SimpleNamespace

import pytest
import torch
from modules_support import kernel_calls, tiny_model
from torch import nn
from torch.nn import functional
from transformers.models.cohere.modeling_cohere import CohereLayerNorm
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm

import hp_modules

EPS = 1e-6
SETTINGS = SimpleNamespace(power=2)
root = functools.partial(torch.pow, exponent=-0.5)


class Norm(nn.Module):
    offset = 0.0

    def __init__(self, width=8):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(width))

    def forward(self, x, **options):
        out = x * root(x.pow(SETTINGS.power).mean(-1, keepdim=True) + EPS) * (self.weight + self.offset)
        return -out if options else out


class MLP(nn.Module):
    def __init__(self, layer_idx=0):
        super().__init__()
        self.layer_idx = layer_idx
        self.gate, self.up, self.down = nn.Linear(8, 12), nn.Linear(8, 12), nn.Linear(12, 8)

    def forward(self, x, **options):
        out = self.down(functional.silu(self.gate(x)) * self.up(x))
        return -out if options else out


class Experts(nn.Module):
    def __init__(self, guards_fp16=False):
        super().__init__()
        self.guards_fp16 = guards_fp16
        self.gate_up, self.down = nn.Parameter(torch.randn(3, 24, 8)), nn.Parameter(torch.randn(3, 8, 12))

    def forward(self, x, indices, weights, **options):
        gate, up = (self.gate_up[indices] * x[:, None, None]).sum(-1).chunk(2, -1)
        gated = functional.silu(gate) * up
        gated = gated.clamp(-6e4, 6e4) if self.guards_fp16 and x.dtype == torch.float16 else gated
        out = ((self.down[indices] * gated[:, :, None]).sum(-1) * weights[..., None]).sum(1)
        return -out if options else out


def assert_same_output(stock, fused, *args, **kwargs):
    x = torch.randn(4, 8, generator=torch.Generator().manual_seed(0)) + 1
    torch.testing.assert_close(fused(x.clone(), *args, **kwargs), stock(x.clone(), *args, **kwargs))


def fuse_and_compare(stock, *args, **kwargs):
    fused = copy.deepcopy(stock)
    report = hp_modules.fuse(fused, quiet=True)
    assert_same_output(stock, fused, *args, **kwargs)
    return report


@pytest.mark.parametrize("kind", [Gemma2RMSNorm, CohereLayerNorm])
@pytest.mark.parametrize("keeps_shape", [True, False], ids=["as ZeRO-3 does", "as FSDP1 may"])
def test_a_norm_whose_weight_is_empty_between_calls(kind, keeps_shape):
    stock, fused = kind(8), kind(8)
    fused.weight.data = torch.empty(0)
    if keeps_shape:
        fused.weight.ds_shape = stock.weight.shape
    report = hp_modules.fuse(fused, quiet=True)
    fused.weight.data = stock.weight.data
    assert_same_output(stock, fused)
    assert bool(report.replaced) == (keeps_shape and kind is Gemma2RMSNorm)


def test_a_norm_with_one_gain_is_left_alone():
    assert "too few" in fuse_and_compare(Norm(1)).skipped[""]


def test_a_norm_over_groups_of_its_weights_width():
    class Grouped(Norm):
        def forward(self, x):
            return super().forward(x.unflatten(-1, (-1, 4))).flatten(-2)

    assert fuse_and_compare(Grouped(4)).replaced


@pytest.mark.parametrize("kind", [Norm, MLP, Experts])
def test_a_call_with_further_keywords_runs_the_modules_own_code(kind):
    routes = (torch.tensor([[0, 2]] * 4), torch.rand(4, 2)) if kind is Experts else ()
    assert fuse_and_compare(kind(), *routes, negate=True).replaced


@pytest.mark.parametrize(
    ("holder", "name", "value"),
    [
        (sys.modules[__name__], "EPS", 0.5),
        (sys.modules[__name__], "root", functools.partial(torch.pow, exponent=-1.0)),
        (SETTINGS, "power", 4),
        (Norm, "offset", 1.0),
    ],
)
def test_a_verdict_is_not_reused_after_a_change_outside_the_instance(holder, name, value, monkeypatch):
    assert fuse_and_compare(Norm()).replaced
    monkeypatch.setattr(holder, name, value)
    fuse_and_compare(Norm())


def test_the_index_of_the_first_layer_is_not_taken_for_a_dropout_rate():
    class WithDropout(MLP):
        def forward(self, x):
            return functional.dropout(super().forward(x), 0.0, self.training)

    assert len(fuse_and_compare(nn.Sequential(WithDropout(0), WithDropout(1))).replaced) == 2


def test_the_epsilon_of_torchs_norm_may_change_after_fusing():
    stock, fused = nn.RMSNorm(8, 0.5), hp_modules.RMSNorm(module=nn.RMSNorm(8, 1e-3))
    fused.eps = 0.5
    assert_same_output(stock, fused)


class ScalesItsInput(MLP):
    def forward(self, x):
        x *= 2
        return super().forward(x)


class ScalesItsResultInEvaluation(MLP):
    def forward(self, x):
        out = super().forward(x)
        return out if self.training else out.mul_(0.5)


@pytest.mark.parametrize("kind", [ScalesItsInput, ScalesItsResultInEvaluation])
def test_an_mlp_that_works_in_place_is_left_alone(kind):
    assert "in place" in fuse_and_compare(kind().eval()).skipped[""]


def test_experts_that_clamp_in_half_precision_only_are_left_alone():
    assert "half precision only" in hp_modules.fuse(Experts(guards_fp16=True), quiet=True).skipped[""]


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_module_in_the_model_is_passed_over():
    model = tiny_model(num_hidden_layers=1)
    model.value_head = torch.jit.script(nn.Linear(32, 1))
    model.model.layers[0].mlp.act_fn = torch.jit.script(nn.SiLU())
    assert hp_modules.fuse(model, quiet=True).replaced[""] == "CausalLMLoss"
    assert kernel_calls(model.model.norm, torch.randn(2, 32))


def test_a_decoder_that_leaves_its_masks_to_a_base_class_is_reported():
    model = tiny_model(num_hidden_layers=1)

    class Decoder(type(model.model)):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs)

    model.model.__class__ = Decoder
    assert "packed samples may mix" in hp_modules.fuse(model, quiet=True).skipped["model"]
