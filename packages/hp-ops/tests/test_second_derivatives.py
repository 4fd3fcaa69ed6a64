"""The autograd Functions that the conformance tests do not reach on a CPU, and the decorator that they share."""

import pytest
import torch
from conformance import assert_second_derivatives
from torch.nn.functional import linear, silu
from torch.utils.checkpoint import checkpoint

import hp_ops
from hp_ops.layers import glu_linear


@pytest.mark.parametrize("backend", ["torch", "eager"])
def test_a_gated_projection(backend):
    arguments = {"gate": torch.randn(3, 8), "up": torch.randn(3, 8), "weight": torch.randn(4, 8), "bias": torch.ones(4)}
    assert_second_derivatives(
        lambda **leaves: glu_linear(**leaves, backend=backend),
        lambda gate, up, weight, bias: linear(silu(gate) * up, weight, bias),
        arguments,
        list(arguments),
        may_refuse=backend != "eager",
    )


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_gradient_with_a_graph_has_the_usual_value(checkpointed):
    hidden, weight = torch.randn(40, 8, requires_grad=True), torch.randn(9, 8, requires_grad=True)
    operands = hidden, weight, torch.randint(9, (40,))
    expected = torch.autograd.grad(hp_ops.linear_cross_entropy(*operands, backend="eager"), (hidden, weight))
    if checkpointed:
        loss = checkpoint(hp_ops.linear_cross_entropy, *operands, use_reentrant=False)
    else:
        loss = hp_ops.linear_cross_entropy(*operands)
    for _ in range(2):
        gradients = torch.autograd.grad(2 * loss, (hidden, weight), create_graph=True)
        torch.testing.assert_close([gradient / 2 for gradient in gradients], list(expected))
    with pytest.raises(RuntimeError, match=r"linear_cross_entropy.* has no second derivative"):
        torch.autograd.grad(loss + gradients[1].square().sum(), hidden)
