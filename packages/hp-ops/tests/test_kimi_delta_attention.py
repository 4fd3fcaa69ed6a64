"""What a decay for each key feature adds. The windows and the chunk table are tested with the gated delta rule."""

import math
from unittest import mock

import pytest
import torch
from ops_support import (
    INTERPRETING,
    SUITES,
    assert_close,
    assert_matches_reference,
    draw_for,
    on_backend,
    saved_beyond_inputs,
)

import hp_ops
from hp_ops._conformance.compare import evaluate, expected_results
from hp_ops._conformance.launches import planned_launches
from hp_ops._core import tiling
from hp_ops._core.chips import CHIPS
from hp_ops._core.simulation import Simulation, simulate
from hp_ops._costs.source import kernel_cost
from hp_ops._ops.kimi_delta_attention.cases import repeating_case, rule_case

SUITE = SUITES["chunk_kimi_delta_attention"]
slow = pytest.mark.exhaustive
triton_seldom = pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=slow)])


def assert_within(tolerance, backend, arguments):
    results = evaluate(on_backend(SUITE, backend), arguments)
    assert_close(results, expected_results(SUITE, arguments), tolerance)
    return results


@triton_seldom
@pytest.mark.parametrize("length", [1, 63, 64, 65, 200])
@pytest.mark.parametrize("decay", [0.0, 0.01, 5.0], ids=["no decay", "weak", "extreme"])
def test_matches_the_recurrence(backend, length, decay):
    assert_within(1e-5, backend, rule_case(1, length, decay=decay)(draw_for()))


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_gates_that_close_cost_the_open_ones_no_precision(backend):
    """Differences of these cumulated gates would be 1e-4 off, and a cut at a chunk's start would overflow."""
    arguments = rule_case(1, 70, decay=0.01)(draw_for())
    g = arguments["g"]
    g.masked_fill_(draw_for()(*g.shape).flip(1) > 0, -1000)[:, [9, 64]] = -math.inf
    results = assert_within(2e-6, backend, arguments)
    assert not results["d g"][g < -40].any()


@triton_seldom
def test_the_tiny_gradient_of_strong_decay_is_not_lost_in_cancellation(backend):
    arguments = rule_case(1, 70)(draw_for())
    results = assert_within(1e-5, backend, arguments | {"g": torch.full_like(arguments["g"], -20.0)})
    assert 0 < results["d g"].abs().max() < 1e-6


@triton_seldom
def test_gates_in_bf16_that_mark_packed_samples_equal_boundaries(backend):
    packed = rule_case(1, 100, (1, 2), states=False, bounds=[0, 37, 64, 100])(draw_for(torch.bfloat16))
    packed["g"] = packed["g"].bfloat16()
    marked = packed | {"cu_seqlens": None, "g": packed["g"].clone()}
    marked["g"][:, [37, 64]] = -math.inf
    assert_close(evaluate(on_backend(SUITE, backend), marked), expected_results(SUITE, packed), 4e-3)


@triton_seldom
def test_a_nan_stays_in_its_own_sequence(backend):
    arguments, by_token = rule_case(1, 12, bounds=[0, 5, 12])(draw_for()), ("q", "k", "v", "g", "beta")
    for name in by_token:
        arguments[name][:, 5:] = math.nan
    results = evaluate(on_backend(SUITE, backend), arguments)
    assert all(results[name][:, :5].isfinite().all() for name in ("output 0", *(f"d {name}" for name in by_token)))


@triton_seldom
@pytest.mark.parametrize(
    ("case", "dtype"),
    [
        pytest.param(repeating_case(70, noise=0.02, queries="keys"), torch.bfloat16, id="queries like the keys"),
        *(
            pytest.param(case, dtype, id=f"{name}, {dtype}", marks=slow)
            for dtype in (torch.bfloat16, torch.float16)
            for name, case in {
                "one key": repeating_case(130, states=False),
                "reflections": repeating_case(130, rate=2.0, decay=0.0),
                "beta 1": repeating_case(130, rate=1.0, decay=0.0, states=False),
                "two tokens": repeating_case(260, keys=2, queries="keys", same_values=True, states=False),
                "several blocks of features": repeating_case(66, keys=3, heads=(1, 2), sizes=(144, 136)),
                "no norm": repeating_case(130, noise=0.01, decay=0.1, normalize=False),
                "long reflections": repeating_case(1100, noise=0.01, rate=2.0, decay=0.0),
            }.items()
        ),
    ],
)
def test_half_precision_holds_when_keys_repeat(case, dtype, backend):
    assert_within(1e-2, backend, case(draw_for(dtype)))


@pytest.mark.parametrize("bounds", [None, [0, 200, 200, 333]])
def test_torch_windows_of_several_chunks_and_rows(bounds):
    arguments = rule_case(3 if bounds is None else 1, 333, (2, 4), (4, 4), bounds=bounds)(draw_for())
    with mock.patch.multiple(tiling, _HOST_TILE=4096, _ACCELERATOR_TILE=4096):
        assert_matches_reference(SUITE, "torch", arguments)


@pytest.mark.parametrize(
    ("chip", "backend"), [("910b3", "torch"), *([pytest.param("cuda", "triton", marks=slow)] if INTERPRETING else [])]
)
def test_a_chips_own_branches(chip, backend):
    with simulate(Simulation(CHIPS[chip])):
        assert_within(1e-2, backend, repeating_case(70, noise=0.03, sizes=(80, 48))(draw_for(torch.bfloat16)))


@slow
@pytest.mark.skipif(not INTERPRETING, reason="another chip's tiles run only in the interpreter")
def test_the_halved_tile_of_cann_8_5():
    with simulate(Simulation(CHIPS["910b3"], cann="8.5.0")):
        assert_within(1e-4, "triton", repeating_case(70, noise=0.03, sizes=(80, 48))(draw_for()))


def test_kernels_with_fp32_products_are_single_buffered():
    launches = planned_launches(SUITE, rule_case(1, 128), CHIPS["910b3"], torch.bfloat16)
    wide = [launch for launch in launches if "float32" in kernel_cost(launch).matmul_flops]
    assert {launch.ascend.get("multibuffer") for launch in wide} == {False}


@pytest.mark.parametrize(("chip", "widest"), [("910b3", 256), ("950", 128)])
def test_triton_refuses_keys_that_its_scans_cannot_hold(chip, widest):
    arguments = rule_case(1, 3, sizes=(widest + 1, 4))(draw_for())
    with simulate(Simulation(CHIPS[chip])), pytest.raises(ValueError, match=f"at most {widest}"):
        hp_ops.chunk_kimi_delta_attention(**arguments, backend="triton")


def test_saves_two_matrix_rows_for_each_token_and_nothing_of_gs_size():
    arguments = rule_case(1, 128, (2, 2), (128, 128), states=False)(draw_for(torch.bfloat16))
    assert saved_beyond_inputs(on_backend(SUITE, "torch"), arguments) == 128 * 2 * 64 * (4 + 2)
