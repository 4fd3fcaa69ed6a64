"""`auto` on each simulated Ascend chip, and the limits that only the source of Huawei's kernels shows."""

import itertools
import os
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from conformance import typical
from ops_support import DEVICE, SUITES, assert_close, assert_matches_reference, on_backend
from torch_npu_stand_in import opaque_to_dynamo, torch_npu_installed
from vendor_cases import MHC, VENDOR_SUITES, WITH_SINKS, attention, changed, mhc_post, mhc_pre, rotary_mul

import hp_ops
from hp_ops._cli.trial import Trial, run_trial
from hp_ops._conformance.cases import Draw
from hp_ops._conformance.compare import evaluate, expected_results, with_leaves
from hp_ops._core.chips import CHIPS, ascend_chip
from hp_ops._core.simulation import Simulation, simulate
from hp_ops._ops.attention import sdpa

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="the stand-in computes on the host")
BF16, FP32 = torch.bfloat16, torch.float32
KNOWN = {"A2": CHIPS["910b3"], "A3": CHIPS["910c"], "950": CHIPS["950"]}
ALL_CHIPS = {**KNOWN, "unknown": ascend_chip(SimpleNamespace(name="Ascend960"))}
# Interpreting every Triton kernel for three more chips takes minutes, and test_conformance.py runs them on each case.
# So unless HP_TEST_ALL_TRITON=1, the other operators run here as they do where triton-ascend is not installed.
WITH_TRITON = set(SUITES) if os.environ.get("HP_TEST_ALL_TRITON") == "1" else set(VENDOR_SUITES) - set(MHC)
each_dtype = pytest.mark.parametrize("dtype", [FP32, BF16], ids=["fp32", "bf16"])


@contextmanager
def on(chip, cann="9.1.0"):
    with torch_npu_installed(), simulate(Simulation(ALL_CHIPS[chip], cann=cann)) as simulation:
        yield simulation


def refusal(chip, operator, arguments, cann="9.1.0"):
    """Why `auto` passes over Huawei's kernel, or "" if it takes it."""
    with on(chip, cann):
        return hp_ops.explain_backend(getattr(hp_ops, operator), **arguments).passed_over.get("ascendc", "")


def every_case(suites):
    pairs = [(suite, case) for suite in suites.values() for case in suite.cases]
    return pytest.mark.parametrize(("suite", "case"), pairs, ids=[f"{suite.operator}-{case}" for suite, case in pairs])


@pytest.mark.stack_independent
@each_dtype
@every_case(SUITES)
def test_auto_passes_every_conformance_case_on_every_chip(suite, case, dtype, monkeypatch):
    if suite.operator not in WITH_TRITON:
        monkeypatch.setattr("hp_ops._core.operator.require_triton", mock.Mock(side_effect=ImportError("not here")))
    arguments = suite.cases[case](Draw(dtype))
    expected = expected_results(suite, arguments)
    for chip in KNOWN:
        with on(chip):
            assert_close(evaluate(suite.function, arguments), expected, suite.tolerance(dtype, "npu"))


@each_dtype
@every_case({name: VENDOR_SUITES[name] for name in ("rotary_mul", "attention")})
def test_an_a2_keeps_the_kernel_for_the_calls_that_a_950_takes(suite, case, dtype):
    with on("A2"):
        assert_matches_reference(suite, "ascendc", suite.cases[case](Draw(dtype)), dtype)


@pytest.mark.parametrize("operator", ["rotary_mul", "attention"])
@pytest.mark.parametrize("chip", ["A2", "950"])
def test_the_check_command_passes_in_fp32(chip, operator):
    with on(chip), mock.patch("hp_ops._cli.trial.load_torch_npu"):
        trial = run_trial(Trial(operator, "ascendc", "float32"), "cpu", full=True)
    assert trial.status == "ok"
    assert "typical" not in trial.refused


@pytest.mark.parametrize("case", WITH_SINKS)
class TestSinks:
    @pytest.fixture(autouse=True)
    def _not_deterministic(self):
        """The suite's own fixture turns that mode on, and resets it after each test."""
        torch._C._set_deterministic_algorithms(False)

    @each_dtype
    @pytest.mark.parametrize("chip", ALL_CHIPS)
    def test_they_train_on_the_kernel_and_only_a_half_precision_a2_or_a3_is_given_them(self, chip, case, dtype):
        for frozen in ([], ["sinks"], ["query", "key", "value"]):
            with on(chip), torch_npu_installed() as calls:
                assert_matches_reference(
                    SUITES["attention"], "auto", WITH_SINKS[case](Draw(dtype)), dtype, frozen=frozen
                )
            name, _, keywords = calls[0]
            assert name == "npu_fusion_attention"
            assert ("sink" in keywords) == (chip in ("A2", "A3") and dtype == BF16)

    @pytest.mark.parametrize("chip", ["A2", "950"])
    def test_without_gradients(self, chip, case):
        arguments = WITH_SINKS[case](Draw(FP32))
        with on(chip):
            assert_matches_reference(SUITES["attention"], "ascendc", arguments, frozen=arguments)


@pytest.mark.parametrize("warn_only", [False, True])
@pytest.mark.parametrize("rule", [{}, {"causal": True}, {"causal": True, "ends": [4, 9]}], ids=str)
def test_sinks_train_under_deterministic_algorithms(rule, warn_only):
    case = attention(9, 9, batch=1, features=(16, 16), sinks=True, **rule)
    arguments = changed(case, torch.Tensor.contiguous, "query", "key", "value")(Draw(BF16))
    torch._C._set_deterministic_algorithms(True, warn_only=warn_only)
    with on("A2"):
        assert_matches_reference(SUITES["attention"], "ascendc", arguments, BF16)


def test_a_compiled_step_follows_the_switch_to_deterministic_algorithms():
    torch._dynamo.reset()
    suite, case = SUITES["attention"], attention(9, 9, features=(16, 16), sinks=True)
    arguments = changed(case, torch.Tensor.contiguous, "query", "key", "value")(Draw(BF16))
    expected = expected_results(suite, arguments)
    compiled = torch.compile(lambda **leaves: hp_ops.attention(**leaves), fullgraph=True, backend="eager")
    with on("A2"), opaque_to_dynamo():
        for deterministic in (False, True):
            torch._C._set_deterministic_algorithms(deterministic)
            assert_close(evaluate(compiled, arguments), expected, suite.tolerance(BF16, "npu"))


@pytest.mark.parametrize("compiled", [False, True])
def test_experts_with_an_fp32_router_keep_the_vendors_weighted_sum(compiled):
    torch._dynamo.reset()
    suite = SUITES["moe_experts"]
    arguments = changed(suite.cases["typical"], torch.Tensor.float, "probs")(Draw(BF16))

    def layer(**leaves):
        return hp_ops.moe_experts(**leaves)

    with on("A2") as simulation, opaque_to_dynamo():
        results = evaluate(torch.compile(layer, backend="eager") if compiled else layer, arguments)
    assert simulation.choices["moe_token_unpermute"] == {"ascendc"}
    assert_close(results, expected_results(suite, arguments), suite.tolerance(BF16, "npu"))


def test_the_weighted_sum_refuses_fp32_probs_only_for_training():
    arguments = SUITES["moe_token_unpermute"].cases["fp32 probs"](Draw(BF16))
    for frozen in (["probs"], ["permuted_tokens"]):
        assert "needs probs in" in refusal("A2", "moe_token_unpermute", with_leaves(arguments, frozen))
    with on("A2"), torch_npu_installed() as calls, torch.no_grad():
        out = hp_ops.moe_token_unpermute(**with_leaves(arguments))
    assert calls[0][2]["probs"].dtype == FP32
    torch.testing.assert_close(out, hp_ops.moe_token_unpermute(**arguments, backend="eager"))


def test_sinks_on_a_950_compile_to_one_graph():
    with on("950"):
        assert_compiles(
            SUITES["attention"], WITH_SINKS["typical"](Draw(FP32)), "ascendc", fullgraph=True, backend="eager"
        )


@pytest.mark.parametrize("trained", [False, True], ids=["fixed", "trained"])
@pytest.mark.parametrize("width", [8, 16], ids=["unaligned", "aligned"])
def test_every_broadcast_of_rotary_tables_is_right_or_refused(width, trained):
    frozen, refused = [] if trained else ["cos", "sin"], []
    for sizes in itertools.product((1, 2, 9), repeat=3):
        for table in sorted(set(itertools.product(*((1, size) for size in sizes)))):
            arguments = rotary_mul((*sizes, width), (*table, width))(Draw(FP32))
            if refusal("A2", "rotary_mul", with_leaves(arguments, frozen)):
                refused.append((sizes, table))
                continue
            with on("A2"):
                assert_matches_reference(SUITES["rotary_mul"], "ascendc", arguments, frozen=frozen)
    no_backward = [((b, n, s), (b, 1, s)) for b, n, s in itertools.product((2, 9), repeat=3) if b >= s]
    assert refused == (no_backward if trained else [])


@pytest.mark.parametrize(("positions", "width", "taken"), [(128, 32, True), (127, 32, False), (128, 24, False)])
def test_rotary_rows_too_many_to_join_keep_the_kernel_where_its_tiling_allows(positions, width, taken):
    arguments = rotary_mul((32, 32, positions, width), (positions, width))(Draw(BF16, values=False))
    assert (not refusal("A2", "rotary_mul", arguments)) == taken


@pytest.mark.parametrize("operator", MHC)
def test_each_mhc_kernel_is_taken_on_the_chips_that_it_is_built_for(operator):
    suite = VENDOR_SUITES[operator]
    taken = [chip for chip in ALL_CHIPS if not refusal(chip, operator, typical(suite))]
    assert taken == (list(KNOWN) if operator == "mhc_post" else ["950"])
    for chip in taken:
        with on(chip):
            assert_matches_reference(suite, "ascendc", typical(suite))


@pytest.mark.parametrize(
    ("n", "width", "cann", "reason"),
    [
        (4, 99_968, "9.1.0", ""),
        (4, 100_096, "9.1.0", "at most"),
        (4, 192, "9.1.0", "multiple of 128"),
        (8, 128, "9.1.0", "4 streams"),
        (4, 128, "9.0.0", "CANN 9.1.0"),
    ],
)
def test_mhc_post_has_other_limits_on_an_a2(n, width, cann, reason):
    found = refusal("A2", "mhc_post", mhc_post(1, n=n, width=width)(Draw(BF16, values=False)), cann)
    assert reason in found if reason else not found


def test_an_unknown_chip_keeps_the_kernels_that_every_chip_has():
    assert not refusal("unknown", "rms_norm", typical(SUITES["rms_norm"]))
    with mock.patch("hp_ops._ops.attention_residuals.ascendc_backend.require"):
        arguments = typical(SUITES["block_attention_residuals"])
        assert not refusal("A2", "block_attention_residuals", arguments)
        assert "not for the 960" in refusal("unknown", "block_attention_residuals", arguments)


def test_mhc_pre_trains_at_fewer_widths_than_it_runs_at():
    arguments = mhc_pre(3, n=4, width=48)(Draw(BF16))
    assert "multiple of 64" in refusal("950", "mhc_pre", with_leaves(arguments))
    with on("950"):
        assert_matches_reference(SUITES["mhc_pre"], "ascendc", arguments, BF16, frozen=arguments)


def assert_compiles(suite, arguments, named, **options):
    torch._dynamo.reset()
    function = suite.function
    compiled = torch.compile(lambda **leaves: function(**leaves, backend=named), **options)
    with opaque_to_dynamo():
        assert_close(evaluate(compiled, arguments), expected_results(suite, arguments), suite.tolerance(FP32))


@pytest.mark.parametrize("operator", MHC)
def test_a_compiled_training_step_takes_our_own_mhc_kernels(operator):
    suite = VENDOR_SUITES[operator]
    with on("950") as simulation:
        assert_compiles(suite, typical(suite), "auto", fullgraph=True, backend="aot_eager")
    assert simulation.choices[operator] - {"eager"} == {"triton"}  # eager gave the expected results


@pytest.mark.parametrize("ends", [None, [3, 7]], ids=["whole", "packed"])
def test_compiled_attention_keeps_the_kernel_and_avoids_its_wrong_shape_rules(ends):
    arguments = attention(7, 7, batch=1, features=(24, 8), ends=ends, causal=True)(Draw(FP32))
    with on("A2"):
        assert_compiles(SUITES["attention"], arguments, "ascendc", fullgraph=ends is None, backend="eager")


@pytest.mark.parametrize("queries", [1, 5])
def test_sdpa_is_given_no_mask_that_torch_npu_would_expand(queries):
    arguments = attention(queries, 12, mask=(2, 1, 1, 12))(Draw(FP32))
    with (
        on("A2"),
        mock.patch.object(sdpa, "scaled_dot_product_attention", wraps=sdpa.scaled_dot_product_attention) as spy,
    ):
        on_backend(SUITES["attention"], "torch")(**arguments)
    assert spy.call_count == (queries == 1)
    for call in spy.call_args_list:
        query, key, _, mask = call.args
        assert mask.shape == (*query.shape[:3], key.shape[2])
