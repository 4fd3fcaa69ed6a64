import math
from itertools import pairwise
from unittest import mock

import pytest
import torch
from ops_support import (
    DEVICE,
    INTERPRETING,
    SUITES,
    assert_close,
    assert_matches_reference,
    draw_for,
    on_backend,
    saved_beyond_inputs,
)

import hp_ops
from hp_ops._conformance.compare import evaluate, expected_results, incoming_gradient, is_floating
from hp_ops._conformance.launches import planned_launches
from hp_ops._core import tiling
from hp_ops._core.chips import CHIPS
from hp_ops._core.simulation import Simulation, simulate
from hp_ops._costs.source import kernel_cost
from hp_ops._ops.gated_delta_rule import chunk_table
from hp_ops._ops.gated_delta_rule.cases import repeating_case, rule_case

SUITE = SUITES["chunk_gated_delta_rule"]
BY_TOKEN = ("q", "k", "v", "g", "beta")
own_backends = pytest.mark.parametrize("backend", ["torch", "triton"])


def tokens_of(arguments, start, end):
    return arguments | {name: arguments[name][:, start:end] for name in BY_TOKEN}


@pytest.mark.parametrize("backend", ["eager", "torch", "triton"])
@pytest.mark.parametrize("length", [1, 63, 64, 65, pytest.param(300, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("decay", [0.0, 0.01, 5.0], ids=["no decay", "weak", "extreme"])
def test_matches_the_recurrence(backend, length, decay):
    arguments = rule_case(1, length, decay=decay)(draw_for())
    if decay == 5.0 and length > 1:
        assert arguments["g"][:, :64].sum() < -200
    assert_matches_reference(SUITE, backend, arguments)


@own_backends
@pytest.mark.parametrize("decay", [0.0, 5.0], ids=["no decay", "extreme"])
def test_bf16_holds_over_many_chunks(backend, decay):
    assert_matches_reference(SUITE, backend, rule_case(1, 200, decay=decay)(draw_for(torch.bfloat16)), torch.bfloat16)


@own_backends
def test_the_tiny_gradient_of_strong_decay_is_not_lost_in_cancellation(backend):
    arguments = rule_case(1, 70)(draw_for())
    results = assert_matches_reference(SUITE, backend, arguments | {"g": torch.full_like(arguments["g"], -20.0)})
    assert 0 < results["d g"].abs().max() < 1e-6


@own_backends
@pytest.mark.parametrize("gate", [-1e4, -math.inf])
def test_a_gate_that_closes_leaves_the_later_tokens_precise(backend, gate):
    arguments = rule_case(1, 70)(draw_for())
    arguments["g"][:, [0, 9, 10, 63]] = gate
    assert_matches_reference(SUITE, backend, arguments)


@own_backends
@pytest.mark.parametrize("rate", [1.0, 1.9])
def test_one_key_repeated_without_decay(backend, rate):
    """The worst case for inverting a chunk: a power series would need terms of 1e17 to cancel."""
    arguments = rule_case(1, 64, decay=0.0)(draw_for())
    arguments |= {"k": arguments["k"][:, :1].expand(-1, 64, -1, -1), "beta": torch.full_like(arguments["beta"], rate)}
    assert_matches_reference(SUITE, backend, arguments)


def nearly_repeated_keys(length):
    """In bf16, with weak decay and beta near 1, so that each token's update almost cancels the one before."""
    draw = draw_for(torch.bfloat16)
    arguments = rule_case(1, length, sizes=(32, 32), decay=0.001, states=False)(draw)
    return arguments | {"k": arguments["k"] + draw(32, scale=30.0), "beta": draw(1, length, 1, shift=5.0).sigmoid()}


@pytest.mark.parametrize("length", [100, 200])
def test_torch_rounds_once_when_bf16_keys_nearly_repeat(length):
    arguments, two_chunks = nearly_repeated_keys(length), 2 * 64 * 64
    with mock.patch.multiple(tiling, _HOST_TILE=two_chunks, _ACCELERATOR_TILE=two_chunks):
        assert_close(evaluate(on_backend(SUITE, "torch"), arguments), expected_results(SUITE, arguments), 4e-3)


def slow(*values, id):
    return pytest.param(*values, id=id, marks=pytest.mark.exhaustive)


@own_backends
@pytest.mark.parametrize("dtype", [torch.bfloat16, slow(torch.float16, id="fp16")])
@pytest.mark.parametrize(
    "case",
    [
        pytest.param(repeating_case(130, states=False), id="one key"),
        pytest.param(repeating_case(130, rate=2.0, decay=0.0), id="reflections"),
        pytest.param(repeating_case(70, noise=0.02, queries="keys"), id="queries like the keys"),
        slow(repeating_case(130, noise=0.03, states=False, sizes=(128, 128)), id="nearly one key"),
        slow(repeating_case(130, noise=0.003, rate=1.0, decay=0.0, states=False), id="beta 1"),
        slow(repeating_case(130, rate=1.0, decay=0.0, sizes=(256, 32)), id="beta 1 with a state, K 256"),
        slow(repeating_case(130, keys=3, heads=(1, 2), states=False, sizes=(64, 80)), id="three keys, grouped heads"),
        slow(repeating_case(260, keys=2, noise=0.01, queries="keys", states=False), id="two keys that are the queries"),
        slow(repeating_case(260, keys=2, queries="keys", same_values=True, states=False), id="two tokens"),
        slow(repeating_case(130, decay=0.1, states=False), id="moderate decay"),
        slow(repeating_case(130, keys=2, decay=3.0), id="fast decay"),
        slow(repeating_case(130, noise=0.01, normalize=False, states=False), id="no norm"),
        slow(repeating_case(200, bounds=[0, 70, 70, 200]), id="packed"),
        slow(repeating_case(1100, states=False), id="long"),
        slow(repeating_case(1100, noise=0.01, rate=2.0, decay=0.0), id="long reflections"),
        slow(repeating_case(1100, rate=0.5, decay=0.0, queries="repeat", same_values=True), id="one token"),
    ],
)
def test_half_precision_holds_when_keys_repeat(case, dtype, backend):
    """To half of the operator's tolerance. Each update almost cancels the one before."""
    arguments = case(draw_for(dtype))
    assert_close(evaluate(on_backend(SUITE, backend), arguments), expected_results(SUITE, arguments), 1e-2)


@own_backends
@pytest.mark.parametrize(("values", "gradients"), [(2**40, 2**-27), slow(2**-27, 2**40, id="tiny values")])
def test_bf16_is_as_precise_at_any_scale(backend, values, gradients):
    """Scaling by a power of two changes no rounding, unless an intermediate has less range than bf16."""
    rule, arguments = on_backend(SUITE, backend), repeating_case(70, noise=0.03)(draw_for(torch.bfloat16))
    scaled = arguments | {name: arguments[name] * values for name in ("v", "initial_state")}
    results = evaluate(rule, scaled, gradient=lambda output: incoming_gradient(output) * gradients)
    for name, plain in evaluate(rule, arguments).items():
        factor = values if "output" in name else gradients if name in ("d v", "d initial_state") else values * gradients
        assert torch.equal(results[name], plain * factor), name


@own_backends
@pytest.mark.parametrize("rate", [1.0, slow(255 / 256, id="the last bf16 below 1")])
def test_a_gate_gradient_that_cancels_is_tiny_beside_its_usual_size(backend, rate):
    """With beta at 1 one key erases all that the state held, so decay has no effect, and no error is relative."""
    arguments, usual = (repeating_case(130, rate=rate, keys=n, states=False)(draw_for(torch.bfloat16)) for n in (1, 2))
    actual, expected = evaluate(on_backend(SUITE, backend), arguments), expected_results(SUITE, arguments)
    error = (actual.pop("d g").cpu() - expected.pop("d g")).norm()
    assert error < 2e-4 * expected_results(SUITE, usual)["d g"].norm()
    assert_close(actual, expected, 1e-2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_kernels_with_fp32_products_are_single_buffered(dtype):
    launches = planned_launches(SUITE, rule_case(1, 128), CHIPS["910b3"], dtype)
    wide = [launch for launch in launches if "float32" in kernel_cost(launch).matmul_flops]
    assert {launch.ascend.get("multibuffer") for launch in wide} == {False}
    if dtype == torch.bfloat16:
        assert [launch.name for launch in wide] == ["chunk_inverses"]


def test_triton_is_precise_on_such_keys_when_v_is_fp32():
    arguments = nearly_repeated_keys(128)
    arguments["v"] = arguments["v"].float()
    assert_close(evaluate(on_backend(SUITE, "triton"), arguments), expected_results(SUITE, arguments), 4e-3)


@own_backends
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the unwanted gradient of a zero key overflows fp16
def test_zero_keys_and_a_state_beyond_the_range_of_fp16(backend):
    arguments = rule_case(1, 20, scale=1e-3)(draw_for(torch.float16))
    arguments["k"][:, :3] = 0
    arguments["initial_state"] = arguments["initial_state"].float() * 1e5
    assert_matches_reference(SUITE, backend, arguments, torch.float16, frozen=[*BY_TOKEN])


@own_backends
def test_packed_equals_separate(backend):
    bounds = [0, 0, 1, 71, 71, 135]
    rule, arguments = on_backend(SUITE, backend), rule_case(1, 135, bounds=bounds)(draw_for())

    def separately(**leaves):
        results = [
            rule(**tokens_of(leaves, *span) | {"initial_state": state, "cu_seqlens": None})
            for span, state in zip(pairwise(bounds), leaves["initial_state"].split(1), strict=True)
        ]
        return torch.cat([out for out, _ in results], 1), torch.cat([state for _, state in results])

    assert_close(evaluate(rule, arguments), evaluate(separately, arguments), 1e-6)


@own_backends
def test_a_nan_stays_in_its_own_sequence(backend):
    arguments = rule_case(1, 12, bounds=[0, 5, 12])(draw_for())
    for name in BY_TOKEN:
        arguments[name][:, 5:] = math.nan
    results = evaluate(on_backend(SUITE, backend), arguments)
    assert all(results[name][:, :5].isfinite().all() for name in ("output 0", *(f"d {name}" for name in BY_TOKEN)))


@own_backends
@pytest.mark.parametrize("cut", [1, 67])
def test_two_parts_joined_by_the_state_equal_the_whole(backend, cut):
    rule, arguments = on_backend(SUITE, backend), rule_case(1, 80)(draw_for())

    def in_two(**leaves):
        first, state = rule(**tokens_of(leaves, 0, cut))
        second, state = rule(**tokens_of(leaves, cut, None) | {"initial_state": state})
        return torch.cat([first, second], 1), state

    assert_close(evaluate(in_two, arguments), expected_results(SUITE, arguments), 1e-5)


@own_backends
@pytest.mark.parametrize("used", [0, 1], ids=["output", "final state"])
def test_gradients_through_one_result_alone(backend, used):
    def results(backend):
        arguments = rule_case(1, 10)(draw_for())
        return evaluate(lambda **leaves: SUITE.function(**leaves, backend=backend)[used], arguments, frozen=["q"])

    assert_close(results(backend), results("eager"), 1e-5)


@pytest.mark.parametrize("bounds", [None, [0, 200, 200, 333]])
def test_torch_windows_of_several_chunks_and_rows(bounds):
    arguments = rule_case(3 if bounds is None else 1, 333, (2, 4), (4, 4), bounds=bounds)(draw_for())
    two_chunks = 2 * 4 * 64 * 8
    with mock.patch.multiple(tiling, _HOST_TILE=two_chunks, _ACCELERATOR_TILE=two_chunks):
        assert_matches_reference(SUITE, "torch", arguments)


@pytest.mark.parametrize(("dtype", "sizes"), [(torch.float32, (80, 72)), slow(torch.bfloat16, (144, 136), id="wide")])
def test_triton_groups_with_several_blocks_of_features(dtype, sizes):
    assert_matches_reference(SUITE, "triton", rule_case(1, 66, (1, 2), sizes)(draw_for(dtype)), dtype)


@own_backends
def test_a_query_that_is_nearly_orthogonal_to_the_only_key(backend):
    """What it reads is far smaller than the rounding error of a state in bf16."""
    arguments = repeating_case(70, queries="repeat", states=False)(draw_for(torch.bfloat16))
    q, unit = arguments["q"].float(), torch.nn.functional.normalize(arguments["k"].float(), dim=-1)
    arguments["q"] = (q - unit * (q * unit).sum(-1, keepdim=True) + 0.02 * unit).bfloat16()
    actual, expected = (SUITE.function(**arguments, backend=name)[0][:, 64:] for name in (backend, "eager"))
    assert_close({"out": actual}, {"out": expected.cpu()}, 1e-2)


@own_backends
@pytest.mark.parametrize("bounds", [[1, 9], [0, 8], [0, 7, 3, 9], [0]])
def test_wrong_boundaries_on_the_host_are_refused(backend, bounds):
    arguments = rule_case(1, 9, states=False, bounds=bounds)(draw_for())
    if DEVICE == "cpu" or backend == "torch":
        with pytest.raises(ValueError, match="cu_seqlens"):
            SUITE.function(**arguments, backend=backend)
    else:
        assert SUITE.function(**arguments, backend=backend)[0].isfinite().all()


@pytest.mark.parametrize("bounds", [[0, 64, 65, 200], [5, 100], [0, 150, 20, -7, 200], [0, 2**40, 3], [9] * 300])
def test_chunks_cover_each_token_once_whatever_the_device_holds(bounds):
    with mock.patch.object(chunk_table, "host_boundaries"):
        table, firsts = chunk_table.chunk_table(draw_for()(1, 200), draw_for().exactly(bounds))
    assert [token for start, count in table.tolist() for token in range(start, start + count)] == list(range(200))
    assert firsts.tolist() == sorted(firsts.tolist())
    assert firsts[-1] == table[:, 1].count_nonzero()
    assert 0 <= table[:, 0].min() <= table[:, 0].max() < 200


@pytest.mark.parametrize(("chip", "backend"), [("910b3", "torch"), *([("cuda", "triton")] if INTERPRETING else [])])
def test_a_chips_own_inversion_is_right_when_keys_nearly_repeat(chip, backend):
    dtype = torch.float32 if backend == "torch" else torch.bfloat16
    arguments = rule_case(1, 70, sizes=(16, 48), decay=0.001)(draw_for(dtype))
    arguments["k"] = arguments["k"] + 30 * arguments["k"][:, :1]
    with simulate(Simulation(CHIPS[chip])):
        assert_matches_reference(SUITE, backend, arguments, dtype)


def test_triton_refuses_keys_wider_than_its_state_and_torch_takes_them():
    arguments = rule_case(1, 3, sizes=(257, 4))(draw_for())
    with pytest.raises(ValueError, match=r"257 features.*at most 256"):
        hp_ops.chunk_gated_delta_rule(**arguments, backend="triton")
    assert_matches_reference(SUITE, "torch", arguments)


@pytest.mark.parametrize("backend", ["torch", *(["triton"] if INTERPRETING else [])])
def test_no_positive_number_is_exponentiated(backend):
    largest = []

    def watching(exp):
        def watched(values):
            largest.append(float(values.max()))
            return exp(values)

        return watched

    if backend == "torch":
        patch = mock.patch.object(torch.Tensor, "exp_", watching(torch.Tensor.exp_))
    else:
        patch = mock.patch("numpy.exp", watching(pytest.importorskip("numpy").exp))
    with patch:
        evaluate(on_backend(SUITE, backend), rule_case(1, 70, decay=5.0)(draw_for()))
    assert max(largest) == 0


def test_saves_a_gate_and_one_matrix_row_for_each_token():
    arguments = rule_case(1, 2048, (8, 8), (128, 128), states=False)(draw_for(torch.bfloat16))
    saved = saved_beyond_inputs(on_backend(SUITE, "torch"), arguments)
    assert saved == 2048 * 8 * (4 + 64 * 2)
    assert saved <= 0.5 * sum(value.nbytes for value in arguments.values() if is_floating(value))
