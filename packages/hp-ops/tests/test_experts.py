"""What `moe_experts` and its grouped products do on a GPU and an NPU, and the forms of expert that it takes."""

import functools
from collections import Counter

import pytest
import torch
from ops_support import (
    DEVICE,
    SUITES,
    assert_close,
    assert_matches_reference,
    draw_for,
    matmul_flops,
    on_backend,
    record_calls,
)
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.checkpoint import checkpoint
from torch_npu_stand_in import torch_npu_installed

import hp_ops
from hp_ops._conformance.cases import Draw
from hp_ops._conformance.compare import evaluate, expected_results
from hp_ops._core.chips import CHIPS
from hp_ops._core.simulation import Simulation, simulate

EXPERTS, BF16 = SUITES["moe_experts"], torch.bfloat16
needs_grouped_mm = pytest.mark.skipif(torch.__version__ < "2.9", reason="this torch has no grouped product")
on_the_host = pytest.mark.skipif(DEVICE != "cpu", reason="the stand-in computes on the host")


def names(calls):
    return Counter(name for name, _ in calls)


@needs_grouped_mm
@pytest.mark.parametrize("case", ["typical", "one token", "other ranks, limit", "gpt-oss"])
def test_on_a_gpu_the_experts_use_torchs_grouped_product(case):
    """Fresh buffers are NaN here, and torch's product writes no row past the last group."""
    arguments = EXPERTS.cases[case](draw_for(BF16))
    with simulate(Simulation(CHIPS["cuda"])):
        assert_matches_reference(EXPERTS, "torch", arguments, BF16)
        calls = names(record_calls(lambda: evaluate(on_backend(EXPERTS, "torch"), arguments)))
    assert (calls["_grouped_mm"], calls["mm"]) == (8 if "down_bias" in arguments else 6, 0)


@needs_grouped_mm
@pytest.mark.parametrize("case", SUITES["grouped_matmul"].cases)
@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_torchs_grouped_product_is_used_within_its_limits(case, dtype):
    suite = SUITES["grouped_matmul"]
    arguments = suite.cases[case](draw_for(dtype))
    with simulate(Simulation(CHIPS["cuda"])):
        calls = names(record_calls(lambda: assert_matches_reference(suite, "torch", arguments, dtype)))
    assert calls["_grouped_mm"] == (3 if dtype == BF16 and case != "one element" else 0)


def qwen3_30b_layer():
    draw = Draw(BF16, values=False)
    return {
        "tokens": draw(8192, 2048),
        "indices": draw.integers(0, 128, 8192, 8),
        "probs": draw(8192, 8),
        "gate_up_weight": draw(128, 1536, 2048),
        "down_weight": draw(128, 2048, 768),
    }


@needs_grouped_mm
def test_on_a_gpu_a_large_layer_takes_few_launches_and_no_host_wait():
    """Outside a dry run, reading a fake tensor raises."""
    launches = []
    with FakeTensorMode(), simulate(Simulation(CHIPS["cuda"], on_launch=launches.append)):
        arguments = qwen3_30b_layer()
        calls = record_calls(lambda: evaluate(on_backend(EXPERTS, "triton"), arguments, gradient=torch.ones_like))
    assert names(calls)["_grouped_mm"] == 6
    assert len(calls) + len(launches) <= 60


@needs_grouped_mm
def test_one_kernel_does_the_backward_between_the_projections():
    launches = []
    with FakeTensorMode(), simulate(Simulation(CHIPS["cuda"], on_launch=launches.append)):
        arguments = qwen3_30b_layer()
        calls = record_calls(lambda: evaluate(on_backend(EXPERTS, "triton"), arguments, gradient=torch.ones_like))
    assert [each.name for each in launches if ".swiglu." in each.module] == ["forward", "weighted_backward"]
    assert not {"mul", "mul_", "sum"} & names(calls).keys()


@on_the_host
@pytest.mark.parametrize("case", ["other ranks, limit", "gpt-oss"])
@pytest.mark.parametrize(("chip", "filled_rows"), [("910b3", set()), ("950", {1})])
def test_on_an_npu_nothing_large_is_filled_and_nothing_runs_on_the_auxiliary_cpu(case, chip, filled_rows):
    arguments = EXPERTS.cases[case](draw_for(BF16))
    arguments["indices"][arguments["indices"] == 1] = 2
    with torch_npu_installed() as vendor, simulate(Simulation(CHIPS[chip], cann="9.1.0")):
        results = assert_matches_reference(EXPERTS, "auto", arguments, BF16)
        calls = record_calls(lambda: evaluate(hp_ops.moe_experts, arguments))
    assert "npu_grouped_matmul" in {name for name, _, _ in vendor}
    assert not results["d gate_up_weight"][1].any()
    assert not results["d down_weight"][1].any()
    assert {len(args[0]) for name, args in calls if name == "masked_fill_"} == filled_rows
    slow = {"cumsum", "scatter_add_", "floor_divide"}
    assert {args[0].dtype for name, args in calls if name in slow} <= {torch.int32, torch.float32}


@pytest.mark.parametrize(
    ("frozen", "units"),
    [
        ((), 9),
        (("gate_up_weight", "down_weight"), 6),
        (("tokens", "gate_up_weight"), 4),
        (("tokens", "gate_up_weight", "down_weight"), 3),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, BF16])
def test_the_experts_make_only_the_products_that_their_gradients_need(frozen, units, dtype):
    """A unit is the down projection's FLOPs, and the gate and up projections are two."""
    arguments = EXPERTS.cases["typical"](draw_for(dtype))
    calls = record_calls(lambda: evaluate(on_backend(EXPERTS, "torch"), arguments, frozen=frozen))
    assert matmul_flops(calls) == units * 2 * 18 * 24 * 16


def test_a_checkpoint_stops_before_the_down_projection():
    def layer(**arguments):
        return checkpoint(functools.partial(hp_ops.moe_experts, **arguments, backend="torch"), use_reentrant=False)

    arguments = EXPERTS.cases["typical"](draw_for(BF16))
    assert matmul_flops(record_calls(lambda: evaluate(layer, arguments))) == (9 + 2) * 2 * 18 * 24 * 16


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("trained", ["tokens", "probs", "gate_up_weight", "down_weight", "gate_up_bias", "down_bias"])
def test_each_gradient_of_biased_experts_alone(trained, backend):
    arguments = EXPERTS.cases["gpt-oss"](draw_for())
    assert_matches_reference(EXPERTS, backend, arguments, frozen=set(arguments) - {trained})


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
def test_transposed_weights_get_their_gradients_in_their_own_order(dtype):
    arguments = EXPERTS.cases["typical"](draw_for(dtype))
    weights = {name: arguments[name].mT.contiguous().mT for name in ("gate_up_weight", "down_weight")}
    results = assert_matches_reference(EXPERTS, "torch", {**arguments, **weights}, dtype)
    assert all(results[f"d {name}"].stride() == weight.stride() for name, weight in weights.items())


@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_biased_experts_compile_to_one_graph(backend):
    torch._dynamo.reset()
    arguments = EXPERTS.cases["gpt-oss"](draw_for())

    def layer(**leaves):
        return hp_ops.moe_experts(**leaves, backend=backend)

    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert_close(evaluate(compiled, arguments), expected_results(EXPERTS, arguments), 1e-4)
