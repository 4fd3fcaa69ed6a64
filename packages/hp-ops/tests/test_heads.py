"""What `linear_log_probs` and `linear_divergence` promise beyond the conformance suite."""

import pytest
import torch
from ops_support import DEVICE, SUITES, assert_close, assert_matches_reference, draw_for, matmul_flops, record_calls
from torch.utils._pytree import tree_leaves

import hp_eager
import hp_ops
from hp_ops._conformance.compare import evaluate, expected_results, outputs_of, relative_error, with_leaves
from hp_ops._core import host_matmul, tiling
from hp_ops._core.chips import CHIPS
from hp_ops._core.simulation import Simulation, simulate
from hp_ops._ops.linear_log_probs import torch_backend
from hp_ops._ops.linear_log_probs.chunks import Head
from hp_ops._ops.linear_log_probs.softmax import Sums
from hp_ops._self_check import call

OWN, OPERATORS = ["torch", "triton"], ["linear_log_probs", "linear_divergence"]
BF16 = torch.bfloat16


def batch(operator, tokens, width=16, classes=50, dtype=torch.float32, **options):
    draw = draw_for(dtype)
    arguments = {"hidden": draw(tokens, width), "weight": draw(classes, width, scale=width**-0.5), **options}
    if operator == "linear_divergence":
        teacher = {"teacher_hidden": draw(tokens, width), "teacher_weight": draw(classes, width, scale=width**-0.5)}
        return {**arguments, **teacher, "mask": torch.ones(tokens, dtype=torch.bool, device=DEVICE)}
    return {**arguments, "labels": draw.integers(0, classes, tokens)}


def ignore(arguments, tokens):
    if "mask" in arguments:
        arguments["mask"][tokens] = False
    else:
        arguments["labels"][tokens] = -100


def step(operator, arguments, frozen=(), trained_results=1):
    """The calls of the forward and those of the backward."""
    leaves, results = with_leaves(arguments, frozen), []
    forward = record_calls(lambda: results.extend(outputs_of(getattr(hp_ops, operator)(**leaves, backend="torch"))))
    return forward, record_calls(sum(result.sum() for result in results[:trained_results]).backward)


def products(operator, arguments, **options):
    """How many times one model's logits' FLOPs the forward and the backward multiply."""
    unit = 2 * arguments["hidden"].numel() * len(arguments["weight"])
    return [matmul_flops(calls) / unit for calls in step(operator, arguments, **options)]


@pytest.mark.parametrize("chip", ["cpu", "910b3"])
def test_a_frozen_head_and_a_logged_entropy_cost_no_backward_work(chip):
    plain, few = batch("linear_log_probs", 300), batch("linear_log_probs", 8, return_entropy=True)
    entropy, pair = {**plain, "return_entropy": True}, batch("linear_divergence", 300, return_entropy=True)
    with simulate(Simulation(CHIPS[chip])):
        assert products("linear_log_probs", entropy, frozen=["weight"]) == [2, 0]
        assert products("linear_log_probs", entropy, frozen=["weight"], trained_results=2) == [2, 2]
        assert products("linear_log_probs", plain) == [2, 2]
        assert products("linear_log_probs", entropy) == [1, 3]
        assert products("linear_log_probs", few, trained_results=2) == [1, 2]
        assert products("linear_divergence", pair, frozen=["weight"]) == [3, 0]
        assert products("linear_divergence", pair) == [3, 3]


def test_a_logged_entropy_adds_no_call_to_the_backward():
    def backward(return_entropy, trained_results):
        arguments = batch("linear_log_probs", 8, return_entropy=return_entropy)
        return [name for name, _ in step("linear_log_probs", arguments, (), trained_results)[1]]

    assert backward(False, 1) == backward(True, 1) != backward(True, 2)


@pytest.mark.parametrize("frozen", [(), ("weight",)])
@pytest.mark.parametrize("backend", OWN)
@pytest.mark.parametrize("result", [0, 1], ids=["log_probs", "entropy"])
def test_a_gradient_of_one_result_alone(backend, result, frozen):
    arguments = batch("linear_log_probs", 20, return_entropy=True, temperature=0.5)
    ours = evaluate(lambda **each: hp_ops.linear_log_probs(**each, backend=backend)[result], arguments, frozen=frozen)
    assert_close(
        ours, evaluate(lambda **each: hp_eager.linear_log_probs(**each)[result], arguments, frozen=frozen), 1e-5
    )


@pytest.mark.parametrize("operator", OPERATORS)
def test_ignored_tokens_are_neither_multiplied_nor_read(operator):
    arguments = batch(operator, 40, return_entropy=True)
    whole = products(operator, arguments)
    ignore(arguments, slice(0, None, 2))
    assert products(operator, arguments) == [count / 2 for count in whole]

    def nan_if_ignored(output):
        return torch.ones_like(output).index_fill(0, torch.arange(0, 40, 2, device=DEVICE), torch.nan)

    clean = evaluate(getattr(hp_ops, operator), arguments, gradient=torch.ones_like)
    for name in {"hidden", "teacher_hidden"} & arguments.keys():
        arguments[name][::2] = torch.nan
    torch.testing.assert_close(evaluate(getattr(hp_ops, operator), arguments, gradient=nan_if_ignored), clean)


@pytest.mark.parametrize("operator", OPERATORS)
def test_a_device_multiplies_in_half_precision_and_never_holds_the_logits(operator):
    tokens, classes = 1024, 2048
    with simulate(Simulation(CHIPS["910b3"])):
        forward, backward = step(operator, batch(operator, tokens, 4, classes, BF16, return_entropy=True))
    calls = forward + backward
    assert matmul_flops(calls) == matmul_flops(calls, BF16) > 0
    assert not any(name == "addmm_" for name, _ in calls)
    assert max(each.numel() for each in tree_leaves(calls) if isinstance(each, torch.Tensor)) == tokens * classes / 4


@pytest.mark.skipif(DEVICE != "cpu", reason="this is about a CPU's instructions")
@pytest.mark.parametrize("operator", [*OPERATORS, "linear_cross_entropy"])
@pytest.mark.parametrize(("is_emulated", "dtype"), [(False, BF16), (True, torch.float32)])
def test_a_cpu_multiplies_in_bf16_only_if_it_has_the_instructions(operator, is_emulated, dtype, monkeypatch):
    monkeypatch.setattr(host_matmul, "_SLOW_DTYPES", ())
    monkeypatch.setattr(host_matmul, "_EMULATES_BF16", is_emulated)
    arguments = batch(operator, 300, 8, 600, BF16, bias=draw_for(BF16)(600))
    calls = [each for side in step(operator, arguments) for each in side]
    assert matmul_flops(calls) == matmul_flops(calls, dtype) > 0
    assert_matches_reference(SUITES[operator], "torch", arguments, BF16, gradient=torch.ones_like)


@pytest.mark.parametrize("operator", OPERATORS)
def test_bf16_gradients_do_not_drift_over_many_chunks(operator):
    """The features have a mean, so the tokens' terms add up. A running sum in bf16 would stop growing."""
    suite, arguments = SUITES[operator], batch(operator, 4096, 4, 600, BF16, return_entropy=True)
    arguments["hidden"] += 1
    if "labels" in arguments:
        arguments["labels"] %= 4
    options = {"gradient": torch.ones_like, "frozen": suite.constants}

    def first_result(**leaves):
        return suite.function(**leaves)[0]

    with simulate(Simulation(CHIPS["910b3"])):
        ours = evaluate(first_result, {**arguments, "backend": "torch"}, **options)
    exact = expected_results(suite, arguments, function=first_result, **options)
    rounded_once = relative_error(exact["d weight"].to(BF16), exact["d weight"])
    assert relative_error(ours["d weight"], exact["d weight"]) < 1.25 * rounded_once
    # The error along the true gradient is a bias, which steps of training would add up.
    along = (ours["d hidden"].cpu().double() * exact["d hidden"]).sum() / exact["d hidden"].square().sum()
    assert along == pytest.approx(1, abs=5e-4)


@pytest.mark.parametrize("backend", OWN)
@pytest.mark.parametrize(
    ("operator", "options"),
    [("linear_log_probs", {}), *(("linear_divergence", {"beta": beta}) for beta in (0, 0.5, 1))],
)
def test_a_class_with_a_logit_of_minus_infinity_is_as_good_as_absent(operator, options, backend):
    arguments = batch(operator, 6, return_entropy=True, **options)
    bias = torch.tensor([0.0] * 50 + [-torch.inf] * 3, device=DEVICE)
    padded = dict(arguments)
    for prefix in ("", "teacher_") if operator == "linear_divergence" else ("",):
        weight = arguments[f"{prefix}weight"]
        padded |= {f"{prefix}weight": torch.cat((weight, weight[:3])), f"{prefix}bias": bias}
    results = assert_matches_reference(SUITES[operator], backend, padded, torch.float32)
    expected = expected_results(SUITES[operator], arguments)
    assert_close({**results, "d weight": results["d weight"][:50], "d bias": bias}, {**expected, "d bias": bias}, 1e-5)


@pytest.mark.parametrize("backend", OWN)
@pytest.mark.parametrize("beta", [0, 0.5, 1])
def test_a_student_that_equals_its_teacher_has_no_divergence_at_large_logits(backend, beta):
    arguments = batch("linear_divergence", 6, beta=beta, bias=torch.full((50,), 100.0, device=DEVICE))
    arguments |= {f"teacher_{name}": arguments[name] for name in ("hidden", "weight", "bias")}
    results = evaluate(hp_ops.linear_divergence, {**arguments, "backend": backend})
    assert max(result.abs().max() for result in results.values()) < 1e-6


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter warns of arithmetic on NaN.
@pytest.mark.parametrize("backend", OWN)
@pytest.mark.parametrize("operator", OPERATORS)
def test_a_nan_reaches_its_tokens_results_and_gradient(operator, backend):
    arguments = batch(operator, 6, return_entropy=True, backend=backend)
    arguments["hidden"][2, 0] = torch.nan
    results = evaluate(getattr(hp_ops, operator), arguments)
    for name in ("output 0", "output 1", "d hidden"):
        assert results[name].isnan().view(6, -1).any(1).tolist() == [token == 2 for token in range(6)], name


@pytest.mark.parametrize("operator", OPERATORS)
def test_results_may_be_masked_in_place(operator):
    def masked(**leaves):
        results = getattr(hp_ops, operator)(**leaves)
        for result in results:
            result[:3] = 0
        return results

    arguments = batch(operator, 20, return_entropy=True)
    assert_close(evaluate(masked, arguments), expected_results(SUITES[operator], arguments, function=masked), 1e-5)


@pytest.mark.parametrize("beta", [0, 0.5, 1])
def test_a_loss_scale_brings_an_fp16_divergence_into_range(beta):
    arguments = batch("linear_divergence", 40, dtype=torch.float16, beta=beta)
    arguments["hidden"] *= 2**10
    arguments["weight"] *= 2**-10
    with simulate(Simulation(CHIPS["910b3"])):
        assert_matches_reference(
            SUITES["linear_divergence"], "torch", arguments, torch.float16, frozen=["weight"],
            gradient=lambda result: torch.full_like(result, 2**14),
        )  # fmt: skip


def test_the_metrics_reach_the_self_check_of_a_compiled_call():
    def traced(metrics):
        call.show_to_compiler({"metrics": metrics})

    torch._dynamo.reset()
    torch.compile(traced, fullgraph=True, backend="eager")(("mean_logits", "is_top1"))
    assert call.traced_description() == (("metrics", ("mean_logits", "is_top1")),)


def test_a_label_that_is_no_class_is_refused():
    with pytest.raises(IndexError, match="labels holds 30"):
        hp_ops.linear_log_probs(torch.ones(2, 4), torch.ones(30, 4), torch.tensor([3, 30]), backend="torch")


@pytest.mark.parametrize("dtype", [torch.float32, BF16, torch.float16])
@pytest.mark.parametrize("options", [{}, {"logit_scale": 0.5}, {"softcap": 2.0}], ids=["plain", "scaled", "capped"])
@pytest.mark.parametrize("tokens", [4, 40])
@pytest.mark.parametrize("operator", ["linear_cross_entropy", "linear_log_probs"])
def test_an_accelerator_without_triton_takes_torchs_own_softmax(operator, tokens, options, dtype, monkeypatch):
    monkeypatch.setattr(tiling, "_ACCELERATOR_TILE", 7 * 50)
    arguments = batch(operator, tokens, dtype=dtype, bias=draw_for(dtype)(50), **options)
    arguments["labels"] %= 40
    arguments["bias"][40:] = -torch.inf
    ignore(arguments, 1)
    with simulate(Simulation(CHIPS["910b3"])):
        assert_matches_reference(SUITES[operator], "torch", arguments, dtype)
        forward = {name for name, _ in step(operator, arguments)[0]}
    assert "_softmax" in forward
    assert "exp_" not in forward


@pytest.mark.parametrize("chip", ["cpu", "910b3"])
def test_a_ranks_share_of_a_row_may_be_all_minus_infinity(chip):
    logits, sums = torch.tensor([[-torch.inf] * 2, [1.0, 1.0]], device=DEVICE), Sums(*torch.empty(2, 2, device=DEVICE))
    with simulate(Simulation(CHIPS[chip])):
        torch_backend.softmax(Head(logits, logits, None, 1.0, None), logits, sums, None, add_up=True)
    assert sums.peak.isfinite().all()
    assert sums.total.tolist() == [0, 2]
