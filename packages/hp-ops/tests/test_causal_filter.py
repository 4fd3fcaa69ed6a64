from itertools import pairwise
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from ops_support import (
    INTERPRETING,
    SUITES,
    assert_close,
    assert_matches_reference,
    draw_for,
    guarded_memory,
    on_backend,
    saved_beyond_inputs,
)

import hp_ops
from hp_ops._conformance.compare import evaluate, expected_results
from hp_ops._core import packing, tiling
from hp_ops._ops.causal_filter import triton_backend
from tools.traffic import count_traffic

CONV, AGGREGATE = SUITES["causal_conv1d"], SUITES["aggregate_hidden"]
own_backends = pytest.mark.parametrize("backend", ["torch", "triton"])


@pytest.fixture(autouse=True)
def _no_address_before_a_tensor():
    """The tokens before the first are where a filter would point masked lanes, and Ascend would touch them."""
    with guarded_memory():
        yield


def short_tasks():
    """Tiles and runs of a few tokens, so that their edges fall inside sequences."""
    return mock.patch.object(tiling, "_HOST_TILE", 1), mock.patch.object(triton_backend, "_MIN_RUN", 2)


def conv_arguments(batch, length, taps=4):
    draw = draw_for()
    return {"x": draw(batch, length, 8), "weight": draw(taps, 8), "bias": draw(8), "activation": "silu"}


def aggregate_arguments(length, batch, width, taps=3, dtype=torch.float32):
    draw = draw_for(dtype)
    mask = draw.integers(0, 8, batch, length, dtype=torch.bool)
    return {"input_tensor": draw(length, batch, width), "weight": draw(taps, width), "mask": mask}


@own_backends
@settings(max_examples=8, derandomize=True, deadline=None)
@given(lengths=st.lists(st.integers(0, 7), min_size=2, max_size=4).filter(any), taps=st.integers(1, 6))
def test_packed_sequences_equal_separate_ones(backend, lengths, taps):
    boundaries = [sum(lengths[:index]) for index in range(len(lengths) + 1)]
    arguments = conv_arguments(1, boundaries[-1], taps)

    def separately(x, **rest):
        pieces = [x[:, start:end] for start, end in pairwise(boundaries)]
        return torch.cat([hp_ops.causal_conv1d(piece, **rest, backend="eager") for piece in pieces], 1)

    tiles, runs = short_tasks()
    with tiles, runs:
        packed = evaluate(on_backend(CONV, backend), {**arguments, "cu_seqlens": draw_for().exactly(boundaries)})
    assert_close(packed, evaluate(separately, arguments), 1e-5)


@pytest.mark.parametrize("boundary", range(1, 24))
def test_one_boundary_at_any_distance_from_a_tiles_edge(boundary):
    """The torch back end masks only the tiles that a boundary reaches."""
    arguments = {**conv_arguments(1, 24, taps=3), "cu_seqlens": draw_for().exactly([0, boundary, boundary, 24])}
    with short_tasks()[0]:
        assert_matches_reference(CONV, "torch", arguments)


@own_backends
@pytest.mark.parametrize(("length", "batch"), [(19, 2), (2, 5)])
def test_tasks_that_start_and_end_anywhere_in_a_batch(backend, length, batch):
    tiles, runs = short_tasks()
    with tiles, runs:
        assert_matches_reference(AGGREGATE, backend, aggregate_arguments(length, batch, 8))


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("backend", ["eager", "torch", "triton"])
@pytest.mark.parametrize("taps", [4, 6])
def test_not_even_nan_crosses_a_boundary(backend, taps):
    arguments = {**conv_arguments(1, 9, taps), "cu_seqlens": draw_for().exactly([0, 3, 6, 9])}
    arguments["x"][:, 3:6] = torch.nan
    results = evaluate(on_backend(CONV, backend), arguments)
    for name in ("output 0", "d x"):
        assert results[name][0].isfinite().all(-1).tolist() == [True] * 3 + [False] * 3 + [True] * 3


@own_backends
@pytest.mark.parametrize("step", [1, 2])
def test_a_sequence_fed_in_pieces_shorter_than_the_window(backend, step):
    """Each piece follows the three tokens before it, and gradients flow back through that carried state."""

    def in_pieces(x, **rest):
        state, outputs = x[:, :0], []
        for piece in x.split(step, 1):
            tokens = torch.cat([state, piece], 1)
            outputs.append(hp_ops.causal_conv1d(tokens, **rest, backend=backend)[:, state.shape[1] :])
            state = tokens[:, -3:]
        return torch.cat(outputs, 1)

    arguments = conv_arguments(1, 5)
    assert_close(evaluate(in_pieces, arguments), expected_results(CONV, arguments), 1e-5)


@own_backends
def test_an_output_that_goes_into_cat(backend):
    def joined(backend):
        return lambda x, **rest: torch.cat([x, hp_ops.causal_conv1d(x, **rest, backend=backend)], -1)

    arguments = conv_arguments(2, 5)
    assert_close(evaluate(joined(backend), arguments), evaluate(joined("eager"), arguments), 1e-5)


@own_backends
@pytest.mark.skipif(not INTERPRETING, reason="boundaries are validated only on the host")
@pytest.mark.parametrize(
    ("boundaries", "message"),
    [([2, 6], "start with 0"), ([0, 4, 2, 6], "not decrease"), ([0, 5], "token count, 6"), ([0], "token count, 6")],
)
def test_wrong_boundaries_are_refused(backend, boundaries, message):
    with pytest.raises(ValueError, match=f"cu_seqlens must .*{message}"):
        hp_ops.causal_conv1d(**conv_arguments(1, 6), cu_seqlens=torch.tensor(boundaries), backend=backend)


@pytest.mark.parametrize("boundaries", [[-5, 3, 6], [4, 6], [0, 5, 2], [0, 2**40], [0]])
def test_unvalidated_boundaries_point_at_no_token_before_the_first(boundaries):
    with mock.patch.object(packing, "host_boundaries"):
        positions = packing.token_positions(torch.tensor(boundaries), 6)
    assert all(0 <= position <= token for token, position in enumerate(positions.tolist()))


@own_backends
def test_aggregate_hidden_is_contiguous_and_may_be_added_to_in_place(backend):
    arguments = aggregate_arguments(3, 2, 8)
    results = evaluate(lambda **leaves: hp_ops.aggregate_hidden(**leaves, backend=backend).add_(0), arguments)
    assert_close(results, expected_results(AGGREGATE, arguments), 1e-5)
    assert results["output 0"].is_contiguous()
    assert results["d input_tensor"].is_contiguous()


def test_nothing_is_saved_but_the_inputs():
    assert saved_beyond_inputs(on_backend(AGGREGATE, "torch"), aggregate_arguments(4, 2, 2048)) == 0
    assert saved_beyond_inputs(on_backend(CONV, "torch"), CONV.cases["typical"](draw_for(torch.bfloat16))) == 0


@pytest.mark.skipif(not INTERPRETING, reason="bytes are counted in the interpreter")
def test_traffic_of_aggregate_hidden():
    """Two runs of the shortest length, where their edges and partial sums weigh most."""
    traffic = count_traffic(on_backend(AGGREGATE, "triton"), aggregate_arguments(128, 1, 2048, dtype=torch.float16))
    assert 1 <= traffic.ratio <= 1.15
