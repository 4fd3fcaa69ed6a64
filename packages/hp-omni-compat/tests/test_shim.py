"""The shim's aggregate-hidden and mHC operators, called as code written for Omni calls them."""

from unittest import mock

import pytest
import strict_omni
import torch
from omni_support import as_tuple, assert_near, assert_tensors_are_checked, differentiate, normal
from torch.autograd import forward_ad

import hp_eager
from hp_ops.simulation import simulate

pytestmark = pytest.mark.usefixtures("omni")
OPS, BF16 = torch.ops.custom, torch.bfloat16
PRE, POST = "npu_manifold_constrained_hyper_connection_pre", "npu_ai_infra_manifold_constrained_hyper_connection_post"


def calls():
    """Each operator's strict namesake, and arguments within Omni's limits."""
    hidden, mask = [normal(5, 2, 384, dtype=BF16), normal(3, 384, dtype=BF16)], {"mask": torch.rand(2, 5) > 0.3}
    x, d_x, block = normal(2, 3, 4, 512, dtype=BF16), normal(2, 3, 4, 512, dtype=BF16), normal(2, 3, 512, dtype=BF16)
    pre, options = [x, normal(24, 2048, scale=0.02), normal(3), normal(24)], {"gamma": normal(4, 512), "hc_eps": 0.05}
    _, h_post, h_res, *kept = strict_omni.pre(*pre, **options, out_flag=1)
    pre_grad = [*pre[:3], block, normal(2, 3, 4), normal(2, 3, 4, 4), *kept, h_post]
    rounds, post = {"out_flag": 1, "eps": 0.01, "num_iters": 3}, [x, h_res, block, h_post]
    return {
        "npu_aggregate_hidden": (strict_omni.aggregate_hidden, hidden, mask),
        "npu_aggregate_hidden_grad": (strict_omni.aggregate_hidden_grad, [hidden[0].flip(0), *hidden], mask),
        PRE: (strict_omni.pre, pre, options | {"out_flag": True, "norm_eps": 0.1}),
        f"{PRE}_grad": (strict_omni.pre_grad, pre_grad, options),
        "npu_sinkhorn": (strict_omni.sinkhorn, [h_res], rounds),
        "npu_sinkhorn_grad": (strict_omni.sinkhorn_grad, [h_res.mT, *strict_omni.sinkhorn(h_res, **rounds)[1:]], {}),
        POST: (strict_omni.post, post, {}),
        f"{POST}_grad": (strict_omni.post_grad, [d_x, *post], {}),
        "npu_ai_infra_mhc_post_grad": (strict_omni.post_grad, [d_x, *post], {}),
    }


every_operator = pytest.mark.parametrize("name", list(calls()))


@every_operator
def test_every_result_and_cache_is_as_omni_documents_it(name):
    strict, args, kwargs = calls()[name]
    actual, expected = as_tuple(getattr(OPS, name)(*args, **kwargs)), as_tuple(strict(*args, **kwargs))
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.dtype, ours.is_contiguous()) == (theirs.dtype, True)
        assert_near(ours, theirs, 1e-5 if theirs.dtype == torch.float32 else 1e-3)


@every_operator
def test_the_schema_and_the_fake_rule_hold(name):
    _, args, kwargs = calls()[name]
    torch.library.opcheck(getattr(OPS, name).default, args, kwargs, test_utils=("test_schema", "test_faketensor"))


@every_operator
def test_a_wrong_dtype_or_device_goes_by_omnis_name(name):
    (_, args, kwargs), op = calls()[name], getattr(OPS, name)
    names = [argument.name for argument in op.default._schema.arguments]
    assert_tensors_are_checked(op, dict(zip(names, args, strict=False)) | kwargs)


@every_operator
def test_on_an_npu_it_never_asks_for_the_omni_back_end(name):
    strict, args, kwargs = calls()[name]
    with (
        mock.patch("hp_omni_compat._backend.stand_in", lambda: None),  # even if `auto` took the shim for Omni
        simulate("910b3") as simulation,
    ):
        assert_near(getattr(OPS, name)(*args, **kwargs), strict(*args, **kwargs), 1e-2)
    assert set().union(*simulation.choices.values()) <= {"triton", "torch"}


@pytest.mark.parametrize(("name", "results"), [(PRE, 3), ("npu_sinkhorn", 1)])
def test_without_out_flag_the_caches_are_empty_and_the_backward_says_so(name, results):
    _, args, kwargs = calls()[name]
    full, lean = getattr(OPS, name)(*args, **kwargs), getattr(OPS, name)(*args, **kwargs | {"out_flag": 0})
    assert_near(lean[:results], full[:results], 1e-6)
    assert [cache.numel() for cache in lean[results:]] == [0] * (len(full) - results)
    _, args, _ = calls()[f"{name}_grad"]
    args = [*args[:6], *lean[3:], args[-1]] if name == PRE else [args[0], *lean[1:]]
    with pytest.raises(ValueError, match="out_flag=1"):
        getattr(OPS, f"{name}_grad")(*args)


def test_grad_x_post_is_added_to_the_gradient_of_x():
    _, args, kwargs = calls()[f"{PRE}_grad"]
    args, extra, op = [tensor.float() for tensor in args], normal(2, 3, 4, 512), getattr(OPS, f"{PRE}_grad")
    d_x, *others = op(*args, **kwargs)
    assert_near(op(*args, kwargs["gamma"], kwargs["hc_eps"], extra), (d_x + extra, *others), 1e-6)


def mhc_block(x, phi, alpha, bias):
    h_in, h_post, logits, *_ = getattr(OPS, PRE)(x, phi, alpha, bias)
    return getattr(OPS, POST)(x, OPS.npu_sinkhorn(logits)[0], h_in.tanh_(), h_post).mul_(2)


def reference_block(x, phi, alpha, bias):
    h_in, h_post, logits = hp_eager.mhc_pre(x, phi, alpha, bias)
    return 2 * hp_eager.mhc_post(h_in.tanh(), x.flatten(-2), h_post, hp_eager.sinkhorn(logits), 3).view(x.shape)


@pytest.mark.parametrize(("dtype", "tokens"), [(torch.float32, 5), (torch.float64, 5), (torch.float32, 0)])
def test_the_mhc_operators_have_autograd_at_any_size(dtype, tokens):
    arguments = {"x": normal(tokens, 3, 7), "phi": normal(15, 21, scale=0.2), "alpha": normal(3), "bias": normal(15)}
    expected = differentiate(reference_block, arguments, torch.float64)
    assert_near(differentiate(mhc_block, arguments, dtype), expected, 1e-5 if dtype == torch.float32 else 1e-12)


@pytest.mark.parametrize("compiled", [False, True])
def test_aggregate_hidden_has_autograd_at_any_size(compiled):
    def doubled(input_tensor, weight, mask):
        return OPS.npu_aggregate_hidden(input_tensor, weight, mask=mask).mul_(2)

    arguments = {"input_tensor": normal(6, 9, 5), "weight": normal(4, 5), "mask": torch.rand(9, 6) > 0.3}
    function = torch.compile(doubled, fullgraph=True, backend="aot_eager") if compiled else doubled
    expected = differentiate(lambda **given: 2 * hp_eager.aggregate_hidden(**given), arguments, torch.float64)
    assert_near(differentiate(function, arguments), expected, 1e-5)


def test_a_backward_through_an_operator_without_a_derivative_fails():
    hidden = normal(4, 1, 2).requires_grad_()
    d_input, _ = OPS.npu_aggregate_hidden_grad(hidden, hidden, normal(3, 2))
    with pytest.raises(RuntimeError, match=r"npu_aggregate_hidden_grad\.default has no derivative"):
        d_input.sum().backward()


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")  # which torch's own make_dual calls
def test_forward_mode_is_refused():
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="has no forward-mode derivative"):
        OPS.npu_sinkhorn(forward_ad.make_dual(normal(2, 4, 4), normal(2, 4, 4)))


def test_sinkhorn_needs_an_iteration():
    with pytest.raises(ValueError, match="num_iters must be at least 1"):
        OPS.npu_sinkhorn(normal(2, 4, 4), num_iters=0)


@pytest.mark.parametrize(
    ("name", "position", "argument"),
    [
        ("npu_aggregate_hidden", 1, "weight"),
        ("npu_aggregate_hidden_grad", 0, "grad_output"),
        (PRE, 1, "phi"),
        (f"{PRE}_grad", 7, "mm_res"),
        ("npu_sinkhorn", 0, "x"),
        ("npu_sinkhorn_grad", 0, "grad_output"),
        ("npu_sinkhorn_grad", 1, "norm_out"),
        (POST, 2, "h_out"),
        ("npu_ai_infra_mhc_post_grad", 0, "grad_output"),
    ],
)
def test_a_wrong_shape_is_named(name, position, argument):
    _, args, kwargs = calls()[name]
    args[position] = args[position][..., :1]
    with pytest.raises(ValueError, match=f"{argument} must have shape"):
        getattr(OPS, name)(*args, **kwargs)


@pytest.mark.parametrize("name", ["npu_aggregate_hidden_grad", f"{POST}_grad"])
def test_a_backward_that_uses_autograd_runs_in_inference_mode(name):
    strict, args, kwargs = calls()[name]
    with torch.inference_mode():
        assert_near(getattr(OPS, name)(*map(torch.clone, args), **kwargs), strict(*args, **kwargs), 1e-2)
