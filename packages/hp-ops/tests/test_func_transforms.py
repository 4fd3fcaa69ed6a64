"""Under torch.func an operator gives the reference's answer, or an error that names the way out."""

import pytest
import torch
from conformance import typical
from ops_support import SUITES, assert_close, draw_for

import hp_ops
from hp_ops._conformance.compare import evaluate, outputs_of

DIFFERENTIABLE = [suite for name, suite in SUITES.items() if not name.startswith("compressed_")]


def of_main_tensor(suite, backend):
    """The typical call as a function of its first argument alone, and that argument."""
    (name, main), *others = typical(suite).items()
    return lambda x: outputs_of(suite.function(**{name: x}, **dict(others), backend=backend))[0], main


@pytest.mark.parametrize("suite", SUITES.values(), ids=SUITES)
def test_vmap_equals_a_loop(suite):
    (function, main), (reference, _) = of_main_tensor(suite, "torch"), of_main_tensor(suite, "eager")
    batch = {"xs": torch.stack((main, -main / 2), 1)}
    mapped = evaluate(lambda xs: torch.vmap(function, in_dims=1)(xs), batch)
    looped = evaluate(lambda xs: torch.stack([reference(x) for x in xs.unbind(1)]), batch)
    assert_close(mapped, {name: result.cpu() for name, result in looped.items()}, 1e-4)


@pytest.mark.parametrize("suite", DIFFERENTIABLE, ids=lambda suite: suite.operator)
def test_grad_names_the_way_out_and_that_works(suite):
    (function, main), (reference, _) = of_main_tensor(suite, "torch"), of_main_tensor(suite, "eager")
    with pytest.raises(RuntimeError, match=r'torch\.func\.grad.*backend="eager"'):
        torch.func.grad(lambda x: function(x).square().sum())(main)
    expected = torch.autograd.grad(function(main.requires_grad_()).square().sum(), main)[0]
    actual = torch.func.grad(lambda x: reference(x).square().sum())(main.detach())
    assert_close({"gradient": actual}, {"gradient": expected.cpu()}, 1e-4)


@pytest.mark.parametrize(
    "transform",
    [
        torch.func.jacrev,
        torch.func.jacfwd,
        torch.func.hessian,
        lambda f: lambda x: torch.func.vjp(f, x),
        lambda f: torch.vmap(torch.func.grad(f)),
        lambda f: torch.func.grad(lambda x: torch.vmap(f)(x).sum()),
        lambda f: torch.func.jacfwd(torch.vmap(f)),
    ],
    ids=["jacrev", "jacfwd", "hessian", "vjp", "vmap of grad", "grad of vmap", "jacfwd of vmap"],
)
def test_other_derivatives_name_the_way_out(transform):
    with pytest.raises((RuntimeError, ValueError), match='backend="eager"'):
        transform(lambda x: hp_ops.rms_norm(x, None, backend="torch").sum())(draw_for()(2, 4))


def test_grad_passes_an_operator_that_it_need_not_differentiate():
    x = draw_for()(2, 4)
    gradient = torch.func.grad(lambda y: (hp_ops.rms_norm(x, None) * y).sum())(torch.ones_like(x))
    torch.testing.assert_close(gradient, hp_ops.rms_norm(x, None))
