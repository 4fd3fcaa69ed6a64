"""The back ends that call torch_npu, over a stand-in for it. test_ascendc_chips.py has what differs by chip."""

import sys
from unittest import mock

import pytest
import torch
from conformance import Conformance, floating_names, relaid, tensors_in, typical
from ops_support import DEVICE, assert_close, assert_matches_reference, on_backend, saved_beyond_inputs
from torch._subclasses.fake_tensor import FakeTensorMode
from torch_npu_stand_in import BACKWARD_OPS, OPS, opaque_to_dynamo, torch_npu_installed
from vendor_cases import MHC, OWN_SUITES, REFUSED, SPARSE, VENDOR_SUITES, attention, mhc_post, mhc_pre, rotary_mul

import hp_ops
from hp_ops._conformance.cases import Draw
from hp_ops._conformance.compare import evaluate, expected_results, incoming_gradient, with_leaves
from hp_ops._core.chips import CHIPS
from hp_ops._core.operator import OPERATORS
from hp_ops._core.simulation import Simulation, simulate
from hp_ops._ops.attention import ascendc_masks

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="the stand-in computes on the host")
BF16 = torch.bfloat16


@pytest.fixture(autouse=True)
def calls():
    with torch_npu_installed() as made, simulate(Simulation(CHIPS["950"], cann="9.1.0")):
        yield made


def check(operator, arguments, dtype=torch.float32, **options):
    return assert_matches_reference(VENDOR_SUITES[operator], "ascendc", arguments, dtype, **options)


def choice(operator, arguments, chip="950", cann="9.1.0"):
    with simulate(Simulation(CHIPS[chip], dry_run=True, cann=cann)):
        return hp_ops.explain_backend(getattr(hp_ops, operator), **arguments)


def assert_refused(operator, arguments, reason):
    with pytest.raises(ValueError, match=reason):
        getattr(hp_ops, operator)(**arguments, backend="ascendc")
    assert reason in choice(operator, arguments).passed_over["ascendc"]


class TestAscendC(Conformance):
    backend = "ascendc"
    # These do not reach a back end.
    test_invalid_arguments_are_named_before_any_launch = None
    test_a_tensor_on_another_device_is_named = None
    test_takes_the_arguments_of_the_reference = None

    def pytest_generate_tests(self, metafunc):
        for kind, field in (("case", "cases"), ("empty", "empty")):
            if kind in metafunc.fixturenames:
                pairs = [(suite, name) for suite in VENDOR_SUITES.values() for name in getattr(suite, field)]
                metafunc.parametrize(("suite", kind), pairs, ids=[f"{suite.operator}-{name}" for suite, name in pairs])
                return
        metafunc.parametrize("suite", VENDOR_SUITES.values(), ids=VENDOR_SUITES)

    def test_mixed_dtypes(self, suite):
        half, full = typical(suite, BF16), typical(suite)
        first = floating_names(half)[0]
        narrow_first, wide_first = {**full, first: half[first]}, {**half, first: full[first]}
        if suite.operator in ("rotary_mul", "rotary_mul_qk", "moe_token_unpermute"):
            assert_refused(suite.operator, with_leaves(narrow_first), "torch.bfloat16")
        else:
            self.check_dtypes(suite, narrow_first, self.check(suite, narrow_first, BF16))
        self.check_dtypes(suite, wide_first, self.check(suite, wide_first, BF16))

    def test_auto_does_not_copy_the_large_operands_of_a_one_pass_kernel(self, suite):
        arguments = typical(suite)
        worth_a_copy = suite.operator in ("attention", "grouped_matmul", "sinkhorn")
        for name in list(tensors_in(arguments))[: 2 if suite.operator == "mhc_post" else 1]:
            chosen = choice(suite.operator, {**arguments, name: relaid(arguments[name], "padded rows")})
            assert (
                chosen.backend == "ascendc" if worth_a_copy else f"would copy {name}" in chosen.passed_over["ascendc"]
            )

    def test_empty_inputs_launch_nothing_and_stay_connected(self, suite, empty, calls):
        super().test_empty_inputs_launch_nothing_and_stay_connected(suite, empty)
        assert not calls

    def test_the_result_may_be_written_to(self, suite):
        result = suite.function(**with_leaves(typical(suite)), backend="ascendc")
        (result[0] if isinstance(result, tuple) else result).mul_(2)

    def test_a_torch_npu_without_the_op_is_passed_over(self, suite):
        with torch_npu_installed(without=OPS):
            assert_refused(suite.operator, typical(suite), "this torch_npu has no npu_")

    def test_without_torch_npu_the_error_says_what_to_install(self, suite):
        with mock.patch.dict(sys.modules, torch_npu=None), pytest.raises(ImportError, match="Install the torch_npu"):
            suite.function(**typical(suite), backend="ascendc")


@pytest.mark.parametrize(
    ("operator", "case"),
    [
        *((name, "typical") for name in VENDOR_SUITES),
        *((name, "heads view") for name in ("rotary_mul", "rotary_mul_qk")),
        ("attention", "causal window"),
    ],
)
def test_compiles_to_one_graph_at_symbolic_sizes(operator, case):
    torch._dynamo.reset()
    suite, frozen = VENDOR_SUITES[operator], ["cos", "sin"] if case == "heads view" else []
    function, arguments = suite.function, suite.cases[case](Draw(torch.float32))
    compiled = torch.compile(
        lambda **leaves: function(**leaves, backend="ascendc"), fullgraph=True, dynamic=True, backend="eager"
    )
    if operator in MHC:  # their backwards cannot be compiled
        frozen = list(arguments)
    with opaque_to_dynamo():
        results = evaluate(compiled, arguments, frozen=frozen)
    assert_close(results, expected_results(suite, arguments, frozen=frozen), suite.tolerance(torch.float32))


def test_every_back_end_that_calls_torch_npu_is_tested_here():
    offered = {name for name, operator in OPERATORS.items() if "ascendc" in operator.backends}
    assert offered == {*VENDOR_SUITES, *SPARSE, "block_attention_residuals"}


@pytest.mark.parametrize(("operator", "case"), [(name, case) for name, cases in REFUSED.items() for case in cases])
def test_cases_beyond_the_limits_are_refused_and_auto_moves_on(operator, case):
    assert_refused(operator, with_leaves(OWN_SUITES[operator].cases[case](Draw(BF16))), REFUSED[operator][case])


def routes(tokens, each):
    return lambda draw: {"tokens": draw(tokens, 1), "indices": draw.integers(0, 2, 1, 1).expand(tokens, each)}


def weighted(each):
    return lambda draw: {
        "permuted_tokens": draw(each, 1),
        "sorted_indices": torch.arange(each),
        "probs": draw(1, each),
    }


def groups(count, inner, outer):
    return lambda draw: {
        "x": draw(1, inner),
        "weight": draw(count, inner, outer),
        "group_sizes": draw.integers(0, 1, count),
    }


# The operator, a case as a function of one size, the largest size taken, and the next one.
EDGES = {
    "rotary width": ("rotary_mul", lambda size: rotary_mul((1, 1, 2, size), (2, size)), 894, 896),
    "rotary batch": ("rotary_mul", lambda size: rotary_mul((size, 2, 3, 2), (2, 1, 2)), 999, 1000),
    "interleaved rows": ("rotary_mul", lambda size: rotary_mul((size, 1, 2, 2), (2, 2), "interleave"), 999, 1000),
    "attention width": ("attention", lambda size: attention(1, 1, features=(size, 1)), 768, 769),
    "value width": ("attention", lambda size: attention(1, 1, features=(8, size)), 8, 9),
    "heads": ("attention", lambda size: attention(1, 1, heads=(size, 1)), 256, 257),
    "keys": ("attention", lambda size: attention(1, size, heads=(1, 1), features=(1, 1)), 10**6, 10**6 + 1),
    "sequences": ("attention", lambda size: attention(1, 1, batch=1, ends=[1] * size), 1024, 1025),
    "mask": ("attention", lambda size: attention(size, size, batch=1, mask=(size,)), 2**15, 2**15 + 1),
    "routes a token": ("moe_token_permute", lambda size: routes(1, size), 512, 513),
    "routes": ("moe_token_permute", lambda size: routes(size, 2), 2**23 - 1, 2**23),
    "probs a token": ("moe_token_unpermute", weighted, 512, 513),
    "groups": ("grouped_matmul", lambda size: groups(size, 1, 1), 1024, 1025),
    "K": ("grouped_matmul", lambda size: groups(1, size, 1), 65535, 65536),
    "N": ("grouped_matmul", lambda size: groups(1, 1, size), 65535, 65536),
    "mhc_pre width": ("mhc_pre", lambda size: mhc_pre(1, n=4, width=size), 16384, 16400),
    "mhc_post width": ("mhc_post", lambda size: mhc_post(1, n=4, width=size), 16384, 16400),
    "iterations": ("sinkhorn", lambda size: lambda draw: {"logits": draw(4, 4), "iters": size}, 100, 101),
}


@pytest.mark.parametrize(("operator", "case", "largest", "beyond"), EDGES.values(), ids=EDGES)
def test_each_limit_lies_where_it_is_documented(operator, case, largest, beyond):
    draw = Draw(BF16, values=False)
    assert choice(operator, case(largest)(draw)).backend == "ascendc"
    assert choice(operator, case(beyond)(draw)).backend != "ascendc"


def test_other_refusals():
    draw = Draw(BF16)
    assert_refused("attention", attention(4, 4, batch=1, ends=[4], mask=(4,))(draw), "together with cu_seqlens")
    assert_refused("mhc_pre", mhc_pre(1, n=4, width=16)(Draw(torch.float32)), "fp16 or bf16")
    assert_refused("mhc_post", {**mhc_post(1, n=4, width=16)(draw), "x": draw(1, 16).float()}, "needs x in")
    many_rows = rotary_mul((33, 32, 2, 2), (33, 1, 2, 2))(draw)
    assert choice("rotary_mul", many_rows).backend == "ascendc"
    assert_refused("rotary_mul", with_leaves(many_rows), "cannot broadcast")


@pytest.mark.parametrize("operator", MHC)
def test_mhc_needs_a_release_with_the_derivative(operator):
    arguments = typical(VENDOR_SUITES[operator])
    assert choice(operator, arguments).backend == "ascendc"
    assert "needs CANN 9.1.0" in choice(operator, arguments, cann="9.0.0").passed_over["ascendc"]
    with torch_npu_installed(without=BACKWARD_OPS):
        assert_refused(operator, arguments, "_backward")


@pytest.mark.parametrize("used", range(3))
def test_mhc_pre_trains_through_any_one_of_its_results(used):
    gradients = []
    for backend in ("ascendc", "eager"):
        leaves = with_leaves(typical(VENDOR_SUITES["mhc_pre"]))
        gradients.append(torch.autograd.grad(hp_ops.mhc_pre(**leaves, backend=backend)[used].sum(), leaves["phi"]))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_an_offset_does_not_round_a_small_weight_away():
    x, weight = torch.randn(64, 64).to(BF16), torch.full([64], 0.003, dtype=BF16)
    results = [hp_ops.rms_norm(x, weight, offset=1.0, backend=backend) for backend in ("ascendc", "eager")]
    assert (results[0] != results[1]).float().mean() < 0.01


@pytest.mark.parametrize(
    ("operator", "case"),
    [(name, case) for name in ("rotary_mul", "rotary_mul_qk") for case in VENDOR_SUITES[name].cases],
)
def test_fixed_rotary_tables_save_nothing_more(operator, case):
    suite = VENDOR_SUITES[operator]
    arguments = suite.cases[case](Draw(torch.float32))
    check(operator, arguments, frozen=["cos", "sin"])

    def rotate_temporaries(cos, sin, rotary_mode, **rotated):
        return on_backend(suite, "ascendc")(*(x + 1 for x in rotated.values()), cos, sin, rotary_mode)

    assert saved_beyond_inputs(rotate_temporaries, arguments, frozen=["cos", "sin"]) == 0


@pytest.mark.parametrize("backend", ["ascendc", "torch"])
@pytest.mark.parametrize("tables_train", [False, True])
@pytest.mark.parametrize("used", [0, 1])
def test_one_of_query_and_key_may_go_unused(backend, tables_train, used):
    suite = VENDOR_SUITES["rotary_mul_qk"]
    leaves = with_leaves(typical(suite), () if tables_train else ("cos", "sin"))
    trained = [leaf for leaf in tensors_in(leaves).values() if leaf.requires_grad]
    outs = [suite.function(**leaves, backend=each)[used] for each in (backend, "eager")]
    torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), trained, allow_unused=True) for out in outs))


@pytest.mark.parametrize("ends", [None, [2, 7]])
def test_a_models_heads_reach_the_kernels_and_come_back_without_a_copy(calls, ends):
    query, key, value = (torch.randn(1, 7, heads, 8).transpose(1, 2) for heads in (4, 2, 2))
    table = torch.randn(1, 1, 7, 8)
    normed = hp_ops.rms_norm(query, None, backend="ascendc")
    turned = hp_ops.rotary_mul(normed, table, table, backend="ascendc")
    cu_seqlens = ends and torch.tensor([0, *ends])
    out = hp_ops.attention(turned, key, value, causal=True, cu_seqlens=cu_seqlens, backend="ascendc")
    given = [calls[0][1][0], calls[1][1][0], *calls[2][1][:3]]
    assert [tensor.data_ptr() for tensor in given] == [t.data_ptr() for t in (query, normed, turned, key, value)]
    assert out.transpose(1, 2).is_contiguous()


def test_the_stand_in_has_the_vendors_traps():
    """Without a mask it is not causal, and its scale is 1."""
    heads = torch.randn(1, 1, 4, 8)
    out = OPS["npu_fusion_attention"](heads, heads, heads, 1, "BNSD", sparse_mode=3)[0]
    torch.testing.assert_close(out, hp_ops.attention(heads, heads, heads, scale=1.0, backend="eager"))


@pytest.mark.parametrize(("case", "blind"), [("more queries than keys", 2), ("left padding", 4)])
def test_queries_that_see_no_key_give_exact_zeros(case, blind):
    results = check("attention", VENDOR_SUITES["attention"].cases[case](Draw(torch.float32)))
    for name in ("output 0", "d query"):
        assert not results[name][1, :, :blind].any()
    assert results["output 0"][1, :, blind:].all()


def test_bad_boundaries_never_reach_the_kernel(calls):
    with pytest.raises(ValueError, match="cu_seqlens must end with"):
        hp_ops.attention(**attention(9, 9, batch=1, ends=[4, 12])(Draw(BF16)), backend="ascendc")
    assert not calls


class TestMasks:
    @pytest.fixture(autouse=True)
    def _forget(self):
        with mock.patch.dict(ascendc_masks._compressed, clear=True):
            yield

    def mask_for(self, heads, **options):
        """The one that the kernel is given."""
        with mock.patch.dict(OPS, npu_fusion_attention=lambda query, *_, **__: [query]), torch_npu_installed() as calls:
            hp_ops.attention(heads, heads, heads, causal=True, backend="ascendc", **options)
        return calls[0][2]["atten_mask"]

    def test_the_compressed_mask_is_made_once_and_can_be_saved(self):
        with torch.inference_mode():
            first = self.mask_for(torch.ones(1, 1, 3, 2))
        assert self.mask_for(torch.ones(2, 2, 5, 4), window=2) is first
        assert not first.is_inference()
        assert first.equal(torch.arange(2048) > torch.arange(2048)[:, None])

    def test_nothing_fake_is_kept(self):
        real, tokens = torch.ones(1, 1, 3, 2), torch.ones(3, dtype=torch.bool)
        self.mask_for(real.to("meta"))
        with FakeTensorMode(allow_non_fake_inputs=True):
            for heads in (torch.ones(1, 1, 3, 2), real):
                self.mask_for(heads)
            self.mask_for(real, mask=tokens)
        assert not ascendc_masks._compressed
        assert type(self.mask_for(real)) is type(self.mask_for(real, mask=tokens)) is torch.Tensor

    def test_a_dry_run_shares_a_mask_of_its_own_and_drops_it(self):
        real = self.mask_for(torch.ones(1, 1, 3, 2))
        with simulate(Simulation(CHIPS["910b3"], dry_run=True)), FakeTensorMode():
            first, second = (self.mask_for(torch.ones(1, 1, length, 2)) for length in (3, 5))
        assert first is second is not real
        assert not ascendc_masks._compressed_of_dry_runs

    def test_layers_share_a_padding_mask_until_it_changes(self):
        heads, tokens = torch.ones(1, 1, 3, 2), torch.ones(3, dtype=torch.bool)
        first = self.mask_for(heads, mask=tokens)
        assert self.mask_for(heads, mask=tokens, window=1) is not first
        assert self.mask_for(heads, mask=tokens) is first
        tokens[0] = False
        assert self.mask_for(heads, mask=tokens)[..., 0].all()
        kept = len(ascendc_masks._full)
        del tokens
        assert len(ascendc_masks._full) == kept - 1


def test_rows_past_the_last_group_and_empty_groups_are_exact_zeros():
    x, weight = torch.randn(9, 4), torch.randn(3, 4, 5)
    x[5:] = torch.nan
    results = check("grouped_matmul", {"x": x, "weight": weight, "group_sizes": torch.tensor([2, 0, 3])})
    for unused in (results["output 0"][5:], results["d x"][5:], results["d weight"][1]):
        assert not unused.any()


def test_bad_group_sizes_keep_the_kernel_within_the_rows(calls):
    hp_ops.grouped_matmul(torch.ones(4, 2), torch.ones(3, 2, 2), torch.tensor([3, -2, 9]), backend="ascendc")
    assert calls[0][2]["group_list"].tolist() == [3, 3, 4]


def test_a_layer_of_experts_runs_on_the_vendors_kernels_alone(calls):
    """Expert 1 is unused, and 4 is another rank's."""
    draw, indices, results = Draw(torch.float32), torch.tensor([[0, 2], [3, 4], [2, 0], [4, 3], [0, 3]]), []
    tensors = [draw(*shape).requires_grad_() for shape in ((5, 8), (5, 2), (4, 12, 8), (4, 8, 6))]
    for backend in ("ascendc", "eager"):
        out = hp_ops.moe_experts(tensors[0], indices, *tensors[1:], backend=backend)
        results.append([out, *torch.autograd.grad(out, tensors, incoming_gradient(out))])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    steps = ("moe_token_permute", "grouped_matmul", "swiglu", "moe_token_unpermute")
    assert {name for name, _, _ in calls} == {f"npu_{step}" for step in steps}
