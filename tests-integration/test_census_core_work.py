"""The census prices hp-ops' Triton kernels on Ascend by the compiler's counts."""

import pytest
import torch
from torch import nn

import hp_ops
from hp_census import CensusError, census


class Rule(nn.Module):
    def __init__(self, backend="triton"):
        super().__init__()
        self.backend, self.scale = backend, nn.Parameter(torch.ones(()))

    def forward(self, q, v, g):
        return hp_ops.chunk_gated_delta_rule(q, q, v, g * self.scale, g, backend=self.backend)[0].sum()


def seconds(device="910b3", backend="triton", **speed):
    """At Qwen3-Next's size."""
    q, v, g = (torch.empty(1, 8192, *sizes, dtype=torch.bfloat16) for sizes in ((16, 128), (32, 128), (32,)))
    return census(Rule(backend), (q, v, g), device=device, speed=speed).cost["step_seconds"]


def test_each_wait_of_the_delta_rule_is_priced():
    """The compiler plans 8,928 of them."""
    assert seconds(core_wait_us=2000) - seconds(core_wait_us=1000) == pytest.approx(8.928, rel=0.02)


@pytest.mark.parametrize("slower", [{"vector_step_us": 1}, {"copy_gbps": 1}])
def test_steps_and_copies_are_priced_on_ascend_only(slower):
    assert seconds(**slower) > 100 * seconds()
    assert seconds("h100", **slower) == seconds("h100")


def test_fla_cannot_be_priced():
    with pytest.raises(CensusError, match="cannot follow FLA"):
        seconds(backend="fla")
