"""Huawei's kernels for DeepSeek's sparse attention, its indexer and its hyper-connections, over the stand-ins."""

import inspect
import sys
from contextlib import contextmanager
from unittest import mock

import ops_transformer_stand_in
import pytest
import torch
from conformance import relaid, tensors_in
from ops_support import DEVICE, SUITES, assert_close, assert_matches_reference, on_backend
from ops_transformer_stand_in import ops_transformer_installed
from torch_npu_stand_in import torch_npu_installed
from vendor_cases import DEEPSEEK, changed, deepseek_topk, deepseek_v4, glm, kl_loss, mhc_pre

import hp_eager
import hp_ops
from hp_ops._conformance.cases import Draw
from hp_ops._conformance.compare import evaluate, expected_results, with_leaves
from hp_ops._core import backends
from hp_ops._core.chips import CHIPS
from hp_ops._core.operator import OPERATORS
from hp_ops._core.simulation import Simulation, simulate
from hp_ops._self_check.call import describe
from hp_ops._self_check.kind import kind_of
from hp_ops._self_check.trial import run_trial
from hp_ops.layers import listed_key_cost

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="the stand-ins compute on the host")
BF16, FP32 = torch.bfloat16, torch.float32
ATTENTION, TOPK, KL, MHC = "sparse_attention_with_sink", "compressed_causal_topk", "indexer_kl_loss", "mhc_pre"
MLA, SFA, KL_KERNEL = "sparse_flash_mla", "npu_sparse_flash_attention", "sparse_lightning_indexer_kl_loss_grad"
every_case = pytest.mark.parametrize(
    ("kernel", "case"), [(name, case) for name in DEEPSEEK for case in DEEPSEEK[name][1]]
)
each_kernel = pytest.mark.parametrize("kernel", DEEPSEEK)


@pytest.fixture(autouse=True)
def _not_deterministic():
    """The suite's own fixture turns that mode on, and resets it after each test."""
    torch._C._set_deterministic_algorithms(False)


@pytest.fixture(autouse=True)
def _without_triton(monkeypatch):
    monkeypatch.setattr("hp_ops._core.operator.require_triton", mock.Mock(side_effect=ImportError("not here")))


@contextmanager
def on(chip="910b3", cann="9.1.0", without=(), **replaced):
    """Yields a function that gives the kernels called so far, and the simulation."""
    with (
        torch_npu_installed(without) as first,
        ops_transformer_installed(without, **replaced) as second,
        simulate(Simulation(CHIPS[chip], cann=cann)) as simulation,
    ):
        yield lambda: [name for name, _, _ in first + second], simulation


def typical(kernel, dtype=BF16):
    operator, cases = DEEPSEEK[kernel]
    return SUITES[operator], next(iter(cases.values()))(Draw(dtype))


def refusal(operator, arguments, **machine):
    """Why `auto` passes over Huawei's kernel, or "" if it takes it."""
    with on(**machine):
        choice = hp_ops.explain_backend(getattr(hp_ops, operator), **with_leaves(arguments))
    return choice.passed_over.get("ascendc", "")


@every_case
def test_results_and_gradients_match_the_reference(kernel, case):
    operator, cases = DEEPSEEK[kernel]
    with on() as (called, _):
        assert_matches_reference(SUITES[operator], "ascendc", cases[case](Draw(BF16)), BF16)
    assert kernel in called()


@each_kernel
def test_fp16_on_an_a3_with_operands_and_gradients_in_other_layouts(kernel):
    suite, arguments = typical(kernel, torch.float16)
    arguments |= {name: relaid(tensor, "padded rows") for name, tensor in tensors_in(arguments).items()}
    before = {name: tensor.clone() for name, tensor in tensors_in(arguments).items()}

    def broadcast(root):
        return (
            (torch.arange(root.shape[-1]) % 3 - 1).to(root.dtype).expand(root.shape)
            if root.dim()
            else root.new_ones(())
        )

    with on("910c"):
        results = assert_matches_reference(suite, "ascendc", arguments, torch.float16, gradient=broadcast)
    own = evaluate(on_backend(suite, "torch"), arguments)
    assert {name: each.dtype for name, each in results.items()} == {name: each.dtype for name, each in own.items()}
    assert all(torch.equal(arguments[name], tensor) for name, tensor in before.items())


@each_kernel
def test_auto_takes_the_kernel_after_its_self_check(kernel):
    suite, arguments = typical(kernel)
    with on() as (called, simulation):
        assert_matches_reference(suite, "auto", arguments, BF16)
    assert simulation.choices[suite.operator] - {"eager"} == {"ascendc"}
    assert called().count(kernel) == 2


@pytest.mark.exhaustive
@every_case
def test_the_kernel_passes_the_self_check_for_every_call_that_it_takes(kernel, case):
    operator, cases = DEEPSEEK[kernel]
    call = inspect.signature(getattr(hp_eager, operator)).bind(**with_leaves(cases[case](Draw(BF16))))
    call.apply_defaults()
    kind = kind_of(OPERATORS[operator].folder, operator, describe(call.arguments), None, "off")
    with on():
        assert run_trial(kind, "ascendc", torch.device("cpu")).fault is None


def scaled(function, position):
    def faulty(*args, **kwargs):
        results = list(function(*args, **kwargs))
        results[position] = results[position] * 1.5
        return tuple(results)

    return faulty


def one_token_late(*args, cmp_residual_k, **kwargs):
    return ops_transformer_stand_in.lightning_indexer(*args, cmp_residual_k=cmp_residual_k + 1, **kwargs)


@pytest.mark.parametrize(
    ("kernel", "function", "faulty"),
    [
        (MLA, f"{MLA}_grad", scaled(ops_transformer_stand_in.sparse_flash_mla_grad, 2)),
        ("lightning_indexer", "lightning_indexer", one_token_late),
        (KL_KERNEL, KL_KERNEL, scaled(ops_transformer_stand_in.sparse_lightning_indexer_kl_loss_grad, 1)),
        ("mhc_pre_sinkhorn", "mhc_pre_sinkhorn", scaled(ops_transformer_stand_in.mhc_pre_sinkhorn, 2)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_self_check_keeps_a_faulty_kernel_from_auto(kernel, function, faulty, monkeypatch):
    monkeypatch.setattr("hp_ops._self_check.verdicts._warned", set())
    suite, arguments = typical(kernel)
    with on(**{function: faulty}) as (_, simulation), pytest.warns(RuntimeWarning, match="is off by"):
        assert_matches_reference(suite, "auto", arguments, BF16)
    assert simulation.choices[suite.operator] - {"eager"} == {"torch"}


@each_kernel
def test_other_chips_other_dtypes_and_a_library_without_the_kernel_are_refused(kernel):
    suite, arguments = typical(kernel)
    assert not refusal(suite.operator, arguments)
    assert f"has no {kernel}" in refusal(suite.operator, arguments, without=[kernel])
    assert "all fp16 or all bf16" in refusal(suite.operator, typical(kernel, FP32)[1])
    if suite.operator != MHC:
        assert "only on A2 and A3" in refusal(suite.operator, arguments, chip="950")


def test_without_the_library_the_reason_says_where_it_comes_from():
    suite, arguments = typical(MLA)
    with on(cann="9.0.0"), mock.patch.dict(sys.modules, cann_ops_transformer=None):
        with pytest.raises(ValueError, match=r"CANN installs it from 9\.1\.0"):
            suite.function(**arguments, backend="ascendc")
        assert hp_ops.explain_backend(suite.function, **arguments).backend == "torch"


def setting(case, **values):
    return lambda draw: case(draw) | values


def fewer_keys(case, name, axis):
    return changed(case, lambda keys: keys.narrow(axis, 0, keys.shape[axis] - 2), name)


@pytest.mark.parametrize(
    ("operator", "case", "reason"),
    [
        (ATTENTION, deepseek_v4(128, heads=3), "power of two"),
        (ATTENTION, deepseek_v4(128, heads=256), "up to 128"),
        (ATTENTION, deepseek_v4(128, width=256), "512 features"),
        (ATTENTION, setting(deepseek_v4(128), window_size=64), "window of 128"),
        (ATTENTION, deepseek_v4(128, mask_rows=1), "no window_mask"),
        (ATTENTION, setting(deepseek_v4(128), sinks=None), "needs sinks"),
        (ATTENTION, setting(deepseek_v4(128), scale=0.0), "scale above 0"),
        (ATTENTION, changed(deepseek_v4(128), torch.Tensor.float, "window_key_value"), "all fp16 or all bf16"),
        (ATTENTION, deepseek_v4(127), "a few queries"),
        (ATTENTION, deepseek_v4(128, 8), "compress_ratio of 4"),
        (ATTENTION, deepseek_v4(256, 128, 2), "without sparse_indices"),
        (ATTENTION, deepseek_v4(128, 128, cached=128), "no query_offset"),
        (ATTENTION, setting(deepseek_v4(128, 4, 32), full_lists=False), "only with full_lists"),
        (ATTENTION, deepseek_v4(128, 4, 31), "[512, 1024], not 31"),
        (ATTENTION, deepseek_v4(4100, 4), "[512, 1024], not 1025"),
        (ATTENTION, fewer_keys(deepseek_v4(128, 4, 32), "key_value", 2), "all 32 keys"),
        (ATTENTION, setting(glm(9, 9), value_width=None), "value_width=512"),
        (ATTENTION, setting(glm(9, 9), sinks=torch.zeros(2)), "no sinks"),
        (ATTENTION, setting(glm(9, 9), compress_ratio=2), "compress_ratio=1"),
        (ATTENTION, setting(glm(9, 9), query_offset=1), "no query_offset"),
        (ATTENTION, glm(600, 512), "not 512"),
        (ATTENTION, glm(1, 1, batch=257), "at most 256 samples"),
        (ATTENTION, fewer_keys(glm(9, 9), "key_value", 2), "all 9 keys"),
        (TOPK, deepseek_topk(8, 4, heads=65), "up to 64 heads"),
        (TOPK, deepseek_topk(8, 4, width=64), "of 128 features"),
        (TOPK, deepseek_topk(258, 129), "at most 128"),
        (TOPK, deepseek_topk(2100, 1, count=2049), "not 2049"),
        (TOPK, setting(deepseek_topk(8, 4), reduce_sum=torch.neg), "no reduce_sum"),
        (TOPK, setting(deepseek_topk(8, 4), visible_key_counts=torch.ones(2, 8).int()), "no visible_key_counts"),
        (TOPK, setting(deepseek_topk(8, 4), minimum_key_indices=torch.ones(2, 8).int()), "no minimum_key_indices"),
        (TOPK, fewer_keys(deepseek_topk(16, 4), "key", 1), "all 4 keys"),
        (KL, setting(kl_loss(1, 8, 2, 4), compress_ratio=0), "needs a compress_ratio"),
        (KL, kl_loss(1, 3, 4, 4), "needs a compress_ratio"),
        (KL, kl_loss(1, 8, 2, 4, index_heads=4), "8, 16, 32 or 64 heads"),
        (KL, kl_loss(1, 8, 2, 3), "not 3"),
        (KL, setting(kl_loss(1, 8, 2, 4), tp_context=mock.Mock()), "no tp_context"),
        (MHC, mhc_pre(2, n=4, width=128), "sinkhorn_iters=20, not 0"),
        (MHC, mhc_pre(2, n=4, width=128, sinkhorn_iters=19), "sinkhorn_iters=20, not 19"),
        (MHC, mhc_pre(2, n=6, width=128, sinkhorn_iters=20), "4 streams"),
        (MHC, mhc_pre(2, n=4, width=192, sinkhorn_iters=20), "multiple of 128"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_call_beyond_a_limit_goes_to_the_next_back_end(operator, case, reason):
    assert reason in refusal(operator, case(Draw(BF16, values=False)))


def test_cann_8_5_takes_one_length_of_list_and_no_fp32_weights():
    assert "[2048], not 1024" in refusal(ATTENTION, glm(1100, 1024)(Draw(BF16, values=False)), cann="8.5.0")
    assert "needs CANN 9.0.0" in refusal(TOPK, typical("npu_lightning_indexer")[1], cann="8.5.0")
    with on(cann="8.5.0"):
        assert_matches_reference(SUITES[ATTENTION], "ascendc", typical(SFA)[1], BF16)


@pytest.mark.parametrize("warn_only", [False, True])
def test_a_backward_that_is_not_deterministic_is_refused_in_that_mode(warn_only):
    torch._C._set_deterministic_algorithms(True, warn_only=warn_only)
    assert "even with warn_only" in refusal(ATTENTION, typical(MLA)[1])
    assert bool(refusal(ATTENTION, typical(SFA)[1], cann="8.5.0")) != warn_only
    assert not refusal(ATTENTION, typical(SFA)[1], cann="9.0.0")
    with torch.no_grad():
        assert not refusal(ATTENTION, typical(MLA)[1])


@pytest.mark.parametrize(
    ("kernel", "name"), [(MLA, "sparse_indices"), (SFA, "sparse_indices"), (KL_KERNEL, "topk_indices")]
)
def test_lists_that_overflowing_scores_left_short_read_nothing_outside_the_keys(kernel, name):
    suite, arguments = typical(kernel)
    arguments[name][:, -1] = -1
    with on():
        results = evaluate(on_backend(suite, "ascendc"), arguments)
    assert all(result.isfinite().all() for result in results.values())


def test_queries_that_see_no_key_reach_no_indexer():
    with on() as (called, _):
        assert_matches_reference(SUITES[TOPK], "ascendc", deepseek_topk(3, 4)(Draw(BF16)), BF16)
    assert not called()


def test_tied_keys_differ_from_the_references_only_in_which_are_chosen():
    arguments = deepseek_topk(24, 2)(Draw(BF16))
    arguments["merge_weight"].zero_()
    with on():
        chosen = hp_ops.compressed_causal_topk(**arguments, backend="ascendc")
    expected = hp_ops.compressed_causal_topk(**arguments, backend="eager")
    assert torch.equal(chosen < 0, expected < 0)
    assert chosen[0, -1].tolist() == [7, 8, 9, 10, 11]


def test_a_loss_scale_is_applied_before_fp16_gradients_are_rounded():
    suite, arguments = typical(KL_KERNEL, torch.float16)
    with on():
        options = {"gradient": lambda root: torch.full_like(root, 2.0**20)}
        assert_matches_reference(suite, "ascendc", arguments | {"loss_coeff": 2.0**-20}, torch.float16, **options)


@pytest.mark.parametrize("kernel", [MLA, SFA, KL_KERNEL, "mhc_pre_sinkhorn"])
def test_a_second_derivative_is_refused(kernel):
    suite, arguments = typical(kernel)
    leaves = with_leaves(arguments)
    with on():
        result = suite.function(**leaves, backend="ascendc")
        with pytest.raises(RuntimeError, match="no second derivative"):
            torch.autograd.grad(
                (result[0] if isinstance(result, tuple) else result).sum(),
                next(iter(leaves.values())),
                create_graph=True,
            )


@pytest.mark.exhaustive
@each_kernel
def test_a_compiled_call_takes_another_back_end(kernel):
    torch._dynamo.reset()
    suite, arguments = typical(kernel)
    function = suite.function
    with on() as (called, _):
        results = evaluate(
            torch.compile(lambda **leaves: function(**leaves), fullgraph=True, backend="eager"), arguments
        )
    assert not called()
    assert_close(results, expected_results(suite, arguments), suite.tolerance(BF16, "npu"))


class TestSinkhornIterations:
    def test_a_950_runs_its_two_kernels(self):
        suite, arguments = typical("mhc_pre_sinkhorn")
        with on("950") as (called, _):
            assert_matches_reference(suite, "ascendc", arguments, BF16)
        assert called() == ["npu_mhc_pre", "npu_mhc_sinkhorn"]

    def test_an_unused_result_gets_a_gradient_of_zeros(self):
        arguments = typical("mhc_pre_sinkhorn")[1]
        with on():
            results = evaluate(lambda **leaves: hp_ops.mhc_pre(**leaves, backend="ascendc")[0], arguments)
        assert not results["d bias"][4:].any()

    def test_without_gradients_the_library_is_given_no_tensor_that_asks_for_one(self):
        leaves = with_leaves(mhc_pre(2, n=4, width=128, parameters=FP32, sinkhorn_iters=20)(Draw(BF16)))
        spy = mock.Mock(wraps=ops_transformer_stand_in.mhc_pre_sinkhorn)
        with on(mhc_pre_sinkhorn=spy), torch.no_grad():
            hp_ops.mhc_pre(**leaves, backend="ascendc")
        assert not any(operand.requires_grad for operand in spy.call_args.args[:4])

    def test_a_back_end_that_the_user_set_for_sinkhorn_is_kept(self, monkeypatch):
        monkeypatch.setenv("HP_OPS_BACKEND", "sinkhorn=torch")
        assert "names another back end" in refusal(MHC, typical("mhc_pre_sinkhorn")[1])


@pytest.mark.parametrize("tokens", [1024, 8192])
@pytest.mark.parametrize("operator", [ATTENTION, TOPK, KL, MHC])
def test_check_and_tune_reach_the_kernels_at_a_models_size(operator, tokens, monkeypatch):
    monkeypatch.setattr("hp_ops._core.operator.require_triton", mock.Mock())
    arguments = SUITES[operator].realistic.at(tokens)(Draw(BF16, "meta", values=False))
    assert refusal(operator, arguments) == ""


def test_a_listed_key_is_cheaper_only_where_the_kernel_will_run():
    def cost(backend="auto", changes=(), **machine):
        with on(**machine):
            return listed_key_cost(**{**typical(SFA)[1], **dict(changes)}, backend=backend)

    on_our_kernels = cost("triton")
    assert all(2 * theirs < ours for theirs, ours in zip(cost(), on_our_kernels, strict=True))
    assert cost("ascendc") == cost()
    assert cost(changes={"full_lists": False}) == cost("ascendc", {"full_lists": False}) == on_our_kernels
    assert cost(without=[SFA]) == cost(chip="950") == on_our_kernels


def test_a_plug_in_with_mhc_pre_alone_takes_a_call_with_iterations():
    def kernel(x, phi, alpha, bias, gamma, norm_eps, hc_eps):
        return hp_eager.mhc_pre(x, phi, alpha, bias, gamma=gamma, norm_eps=norm_eps, hc_eps=hc_eps)

    backends.register(backends.Backend("planted", {MHC: backends.Kernel(kernel)}))
    try:
        assert_matches_reference(SUITES[MHC], "planted", SUITES[MHC].cases["with Sinkhorn's iterations"](Draw(FP32)))
    finally:
        backends.unregister("planted")
