"""The fusion outlives whatever Transformers' hub kernels do, and `fuse` repairs what other libraries undo."""

import copy
import functools
import pickle
from types import MethodType

import kernels
import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module
from modules_support import FAMILIES, assert_same_training, kernels_beside_attention, tiny_model
from torch import nn

import hp_modules

NORM = "model.norm"


def switch_modes(model):
    model.eval().train()
    model.use_kernels = False
    model.use_kernels = True
    model.reset_kernels()
    model.set_use_kernels(True)
    kernels.kernelize(model, mode=kernels.Mode.TRAINING, device="cpu")
    return model.eval().train()


@pytest.mark.parametrize("family", FAMILIES)
def test_every_operator_survives_changes_of_mode_and_of_kernels(family):
    model = tiny_model(family)
    assert model.use_kernels
    first = hp_modules.fuse(model, quiet=True)
    expected = kernels_beside_attention(model)
    assert kernels_beside_attention(switch_modes(model)) == expected
    again = hp_modules.fuse(model, quiet=True)
    assert not again.replaced
    assert again.unchanged.items() >= first.replaced.items()


def by_hand(model):
    model.model.norm = hp_modules.RMSNorm(module=model.model.norm)
    return model


def decoder_alone(model):
    hp_modules.fuse(model.model, quiet=True)
    return model


def beneath_accelerate(model):
    add_hook_to_module(model.model.norm, ModelHook())
    return decoder_alone(model)


@pytest.mark.parametrize(
    "fuse",
    [
        by_hand,
        decoder_alone,
        beneath_accelerate,
        lambda model: copy.deepcopy(decoder_alone(model)),
        lambda model: pickle.loads(pickle.dumps(decoder_alone(model))),
    ],
)
def test_however_the_module_came_to_be_fused(fuse):
    model = fuse(tiny_model())
    expected = kernels_beside_attention(model)
    assert "rms_norm_forward" in expected
    assert kernels_beside_attention(switch_modes(model)) == expected


class HubNorm(nn.Module):
    can_torch_compile = True

    def forward(self, hidden_states):
        return nn.functional.rms_norm(hidden_states, self.weight.shape, self.weight, self.variance_epsilon)


class HubSilu(nn.Module):
    can_torch_compile = True

    def forward(self, input):
        return nn.functional.silu(input)


class Repository:
    """Serves a layer as a repository on the hub would."""

    def __init__(self, layer):
        self.layer_name, self.load = layer.__name__, lambda: layer


@pytest.mark.parametrize("fuse_first", [True, False])
def test_a_device_that_has_hub_kernels_stays_fused_and_another_model_keeps_them(fuse_first):
    plain, other, model = tiny_model(), tiny_model(), tiny_model()
    hp_modules.fuse(plain, quiet=True)
    if fuse_first:
        hp_modules.fuse(model, quiet=True)
    with kernels.use_kernel_mapping({"RMSNorm": {"cpu": Repository(HubNorm)}, "SiLU": {"cpu": Repository(HubSilu)}}):
        for each in (model, other):
            kernels.kernelize(each, mode=kernels.Mode.TRAINING, device="cpu")
    if not fuse_first:
        assert not hp_modules.fuse(model, quiet=True).skipped
    assert other.model.norm.forward.__func__ is HubNorm.forward
    assert model.model.layers[0].mlp.act_fn.forward.__func__ is HubSilu.forward
    assert kernels_beside_attention(model) == kernels_beside_attention(plain)
    torch.compiler.reset()
    model.model.layers[0].mlp.compile(backend="eager", fullgraph=True)
    assert_same_training(other, model)


@pytest.mark.parametrize("family", ["llama", "qwen3_5", "deepseek_v4"])
@pytest.mark.parametrize("how", ["deleted", "set to the class's"])
def test_fuse_puts_back_a_forward_that_was_removed(family, how):
    model = tiny_model(family)
    first = hp_modules.fuse(model, quiet=True)
    expected, stripped = kernels_beside_attention(model), set()
    for name, module in model.named_modules():
        if vars(module).pop("forward", None) is not None:
            stripped.add(name)
            if how != "deleted":
                module.forward = MethodType(type(module).forward, module)
    assert len(kernels_beside_attention(model)) < len(expected)
    assert set(hp_modules.fuse(model, quiet=True).replaced) >= stripped & set(first.replaced)
    assert kernels_beside_attention(model) == expected


def test_a_forward_that_took_the_place_of_ours_is_reported_and_kept():
    model = decoder_alone(tiny_model())
    theirs = model.model.norm.forward = MethodType(lambda self, x: 2 * x, model.model.norm)
    report = hp_modules.fuse(model, quiet=True)
    assert report.skipped == {NORM: "something else has replaced its forward since it was fused"}
    assert model.model.norm.forward is theirs


class Doubling:
    def __init__(self, inner):
        self.inner = inner

    def __call__(self, x):
        return 2 * self.inner(x)


@pytest.mark.parametrize(
    "wrap", [lambda inner: lambda x: 2 * inner(x), lambda inner: functools.partial(Doubling(inner)), torch.no_grad()]
)
def test_a_wrapper_around_ours_still_counts_as_fused_and_outlives_a_change_of_mode(wrap):
    model = decoder_alone(tiny_model())
    for _, module in model.named_modules():
        if module is model.model.norm:
            wrapper = module.forward = wrap(module.forward)
    assert hp_modules.fuse(switch_modes(model), quiet=True).unchanged[NORM] == "RMSNorm"
    assert model.model.norm.forward is wrapper
