"""Norms that work in groups, or have a gate, against Transformers' own modules."""

import importlib

import pytest
import torch
from modules_support import fused_copy, kernel_calls
from torch import nn
from torch.utils.checkpoint import checkpoint

import hp_modules

NORMS = [
    ("qwen4_moe", "Qwen4MoeTextRMSNorm", {"group_size": 8}, 1),
    ("qwen4_moe", "Qwen4MoeTextRMSNormGated", {"activation": "sigmoid"}, 2),
    ("mamba2", "Mamba2RMSNormGated", {"group_size": 12}, 2),
    ("zamba2", "Zamba2RMSNormGated", {"group_size": 24}, 2),
]


def stock_norm(model_type, name, options):
    module = importlib.import_module(f"transformers.models.{model_type}.modeling_{model_type}")
    norm = getattr(module, name)(24, **options)
    nn.init.normal_(norm.weight)
    return norm


def results(norm, inputs):
    out = norm(*inputs)
    return [out, *torch.autograd.grad(out.sin().sum(), [*inputs, norm.weight])]


@pytest.mark.parametrize(("model_type", "name", "options", "count"), NORMS, ids=str)
def test_it_is_fused_and_equals_stock(model_type, name, options, count):
    stock = stock_norm(model_type, name, options)
    fused, inputs = fused_copy(stock), [torch.randn(2, 5, 24, requires_grad=True) for _ in range(count)]
    assert kernel_calls(fused, *inputs) == [("rms_norm_forward", "torch")]
    torch.testing.assert_close(results(fused, inputs), results(stock, inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("norm", "factory"), [(NORMS[1], "GatedDeltaNet"), (NORMS[2], "RMSNorm")])
def test_only_a_delta_nets_gated_norm_goes_by_that_name(norm, factory):
    fused = stock_norm(*norm[:3])
    assert hp_modules.fuse(fused, quiet=True).replaced == {"": factory}

    def change_the_input(x):
        y = x.sin()
        y += fused(y, x)
        return y.cos()

    out = checkpoint(change_the_input, torch.randn(5, 24, requires_grad=True), use_reentrant=False)
    with pytest.raises(RuntimeError, match=f"--skip {factory}"):
        out.sum().backward()


def test_a_new_group_size_is_noticed():
    stock, x = stock_norm(*NORMS[0][:3]), torch.randn(5, 24)
    fused = fused_copy(stock)
    stock.group_size = fused.group_size = 6
    torch.testing.assert_close(fused(x), stock(x))
    assert kernel_calls(fused, x) == [("rms_norm_forward", "torch")]


def test_groups_that_are_not_runs_of_features_are_left_alone():
    class InterleavedNorm(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(24))

        def forward(self, x):
            groups = x.unflatten(-1, (8, 3))
            return (groups * torch.rsqrt(groups.pow(2).mean(-2, keepdim=True) + 1e-6)).flatten(-2) * self.weight

    assert hp_modules.fuse(nn.Sequential(InterleavedNorm()), quiet=True).skipped == {
        "0": "it does not compute an RMS norm"
    }
