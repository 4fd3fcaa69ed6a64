import functools

import pytest
import torch
from ops_support import SUITES, assert_close, assert_matches_reference, draw_for, saved_beyond_inputs

import hp_ops
from hp_ops._conformance.compare import evaluate, incoming_gradient, is_floating
from hp_ops.simulation import simulate

on_each_backend = pytest.mark.parametrize("backend", ["eager", "torch"])


def grouped(sizes, rows):
    draw = draw_for()
    return {"x": draw(rows, 8), "weight": draw(len(sizes), 8, 4), "group_sizes": draw.exactly(sizes)}


@on_each_backend
@pytest.mark.parametrize(("sizes", "rows"), [([162, 0, 2577, 446, 0, 83], 3268), ([0, 0], 0), ([0, 0], 3)])
def test_an_empty_groups_weight_gets_exact_zeros(backend, sizes, rows):
    results = evaluate(functools.partial(hp_ops.grouped_matmul, backend=backend), grouped(sizes, rows))
    assert results["d weight"].flatten(1).any(1).tolist() == [size > 0 for size in sizes]


@on_each_backend
def test_rows_past_the_last_group_are_zeroed_whatever_they_hold(backend):
    def poisoned(rows):
        rows[5:] = torch.nan
        return rows

    function, arguments = functools.partial(hp_ops.grouped_matmul, backend=backend), grouped([2, 3], 9)
    clean = evaluate(function, arguments)
    assert not clean["output 0"][5:].any()
    assert not clean["d x"][5:].any()
    poisoned(arguments["x"])
    torch.testing.assert_close(
        evaluate(function, arguments, gradient=lambda out: poisoned(incoming_gradient(out))), clean
    )


@pytest.mark.parametrize(("sizes", "reason"), [([2, 5], "add up to 7, but x has 5 rows"), ([6, -1], "negative")])
def test_impossible_sizes_are_refused(sizes, reason):
    with pytest.raises(ValueError, match=f"group_sizes.*{reason}"):
        hp_ops.grouped_matmul(**grouped(sizes, 5), backend="torch")


def test_x_is_saved_only_for_the_gradient_of_the_weight():
    def multiply_a_copy(x, **others):
        return hp_ops.grouped_matmul(x.clone(), **others, backend="torch")

    arguments = grouped([2, 3], 5)
    assert saved_beyond_inputs(multiply_a_copy, arguments) == arguments["x"].nbytes
    assert saved_beyond_inputs(multiply_a_copy, arguments, frozen=["weight"]) == 0


def test_the_gradient_has_the_memory_order_of_the_weight():
    arguments = grouped([2, 3], 5)
    for weight in (arguments["weight"], arguments["weight"].mT.contiguous().mT):
        results = evaluate(functools.partial(hp_ops.grouped_matmul, backend="torch"), {**arguments, "weight": weight})
        assert results["d weight"].stride() == weight.stride()


@pytest.mark.parametrize(("size", "prob", "loss_scale"), [(2**-6, 2**-14, 2**12), (2**7, 8, 2**-10)])
def test_a_loss_scale_keeps_the_experts_fp16_gradients_in_range(size, prob, loss_scale):
    """The SwiGLU product times its routing weight is outside fp16's range, although every gradient is inside it."""
    draw = draw_for(torch.float16)
    arguments = {
        "tokens": draw(6, 8, scale=0.1, shift=1.0),
        "indices": draw.integers(0, 2, 6, 1),
        "probs": draw(6, 1, scale=0.0, shift=prob),
        "gate_up_weight": draw(2, 8, 8, scale=0.0, shift=size / 8),
        "down_weight": draw(2, 8, 4, scale=0.01),
    }

    def run(arguments, backend):
        experts = functools.partial(hp_ops.moe_experts, backend=backend)
        results = evaluate(experts, arguments, gradient=lambda out: torch.full_like(out, loss_scale))
        return {"d down_weight": results["d down_weight"].cpu()}

    exact = {name: value.float() if is_floating(value) else value for name, value in arguments.items()}
    assert_close(run(arguments, "torch"), run(exact, "eager"), 1e-2)


@pytest.mark.parametrize("rows", [1, 3, 8])
def test_experts_that_span_several_tiles_and_a_token_routed_twice_to_one(rows, monkeypatch):
    monkeypatch.setattr("hp_ops._ops.experts.torch_backend._MIN_TILE_ROWS", rows)
    monkeypatch.setattr("hp_ops._core.tiling._HOST_TILE", 1)
    suite, draw = SUITES["moe_experts"], draw_for()
    arguments = suite.cases["other ranks, limit"](draw) | {"indices": draw.exactly([[0, 3]] * 6 + [[2, 2]] * 3)}
    assert_matches_reference(suite, "torch", arguments, torch.float32)


def test_the_experts_ask_a_named_back_end_of_the_steps_that_have_it():
    suite = SUITES["moe_experts"]
    arguments = suite.cases["typical"](draw_for())
    assert_matches_reference(suite, "triton", arguments, torch.float32)
    with simulate("cpu") as record:
        hp_ops.moe_experts(**arguments, backend="triton")
    assert (record.choices["swiglu"], record.choices["grouped_matmul"]) == ({"triton"}, {"torch"})
    with pytest.raises(ValueError, match="none of its steps"):
        hp_ops.moe_experts(**arguments, backend="ascendc_bundled")
