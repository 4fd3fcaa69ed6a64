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
    guarded_memory,
    on_backend,
    only_last_tasks,
    saved_beyond_inputs,
)

import hp_eager
import hp_ops
from hp_ops._conformance.compare import evaluate, expected_results
from hp_ops._core.backends import Backend, Kernel, register
from hp_ops._ops.sparse_attention import blocks, pattern, triton_backend
from hp_ops._ops.sparse_attention.cases import _windowed

SUITE = SUITES["sparse_attention_with_sink"]
own_backends = pytest.mark.parametrize("backend", ["torch", "triton"])


def listing(rows):
    draw = draw_for()
    return {
        "query": draw(1, 2, len(rows), 20),
        "key_value": draw(1, 1, 4, 20),
        "sparse_indices": draw.exactly([rows]),
        "sinks": draw(2),
        "scale": 0.3,
    }


def test_it_saves_only_its_arguments():
    assert saved_beyond_inputs(on_backend(SUITE, "torch"), SUITE.cases["typical"](draw_for(torch.bfloat16))) == 0


@own_backends
def test_padding_reaches_no_key_and_an_empty_row_is_exactly_zero(backend):
    arguments = listing([[-1, 2, -(2**40), 1], [-1, -1, -1, -1]])
    arguments["key_value"][:, :, [0, 3]] = torch.nan
    with guarded_memory():
        results = assert_matches_reference(SUITE, backend, arguments)
    assert all(result.isfinite().all() for result in results.values())
    assert not results["output 0"][:, 1].any()
    assert not results["d query"][:, :, 1].any()
    assert not results["d key_value"][:, :, [0, 3]].any()


@pytest.mark.parametrize("backend", ["eager", "torch", "triton"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter multiplies the infinity by padding's zeros
def test_a_query_that_lists_nothing_has_no_effect_whatever_it_holds(backend, value):
    arguments = listing([[2, -1, 1], [-1, -1, -1]])
    expected = expected_results(SUITE, arguments)
    arguments["query"][:, :, 1] = value
    assert_close(evaluate(on_backend(SUITE, backend), arguments), expected, 1e-5)


@pytest.mark.skipif(DEVICE != "cpu", reason="values are checked only on the host")
@own_backends
def test_an_index_past_the_keys_is_named_on_the_host(backend):
    with pytest.raises(ValueError, match="sparse_indices holds 4, but there are only 4 keys"):
        SUITE.function(**listing([[0, 4]]), backend=backend)


@own_backends
def test_unchecked_as_on_a_device_such_an_index_is_padding(backend):
    with mock.patch.object(pattern, "check_in_range"), guarded_memory():
        results = evaluate(on_backend(SUITE, backend), listing([[4, 1, 2**32 + 2, 3]]))
    assert_close(results, expected_results(SUITE, listing([[-1, 1, -1, 3]])), 1e-5)


@own_backends
def test_unchecked_such_an_index_does_not_reach_the_windows_rows(backend):
    arguments = _windowed(1, 2, 4, 8, 2, 1, 2)(draw_for())
    past, padded = (draw_for().exactly([[[0, index]] * 4]) for index in (5, -1))
    with mock.patch.object(pattern, "check_in_range"):
        results = evaluate(on_backend(SUITE, backend), arguments | {"sparse_indices": past, "compress_ratio": 0})
    assert_close(results, expected_results(SUITE, arguments | {"sparse_indices": padded, "compress_ratio": 0}), 1e-5)


def scratch_of(size):
    return mock.patch.multiple(blocks, _LEAST_SCRATCH=size, _MOST_SCRATCH=size)


@pytest.mark.parametrize("scratch", [1, 7000])
def test_a_span_of_queries_may_be_part_of_a_sample(scratch):
    with scratch_of(scratch), guarded_memory():
        assert_matches_reference(SUITE, "triton", SUITE.cases["typical"](draw_for()))


@pytest.mark.parametrize("scratch", [pytest.param(1, marks=pytest.mark.exhaustive), 25_000, 1 << 20])
def test_early_queries_share_blocks_and_later_ones_take_their_lists(scratch):
    arguments, shared = _windowed(2, 2, 22, 8, 3, 1, 3, cached=2, mask_rows=2)(draw_for()), []

    def spans_of(*arguments):
        for span in blocks.spans_of(*arguments):
            shared.extend(range(span.tokens.start, span.tokens.stop) if span.shares_blocks else ())
            yield span

    with (
        scratch_of(scratch),
        mock.patch.multiple(blocks, _TILE=4, _HEADS_FOR_A_GATHER=1),
        mock.patch.object(triton_backend, "spans_of", spans_of),
        guarded_memory(),
    ):
        assert_matches_reference(SUITE, "triton", arguments)
    assert set(shared) == set(range(8))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_programs_share_of_the_products_may_begin_inside_a_tile_of_keys(dtype):
    """Three tiles of keys with two tasks each, for the two programs of a host."""
    arguments = _windowed(1, 32, 8, 8, 2, 1, cached=520)(draw_for(dtype))
    with guarded_memory():
        assert_matches_reference(SUITE, "triton", arguments, dtype, frozen=["key_value", "window_key_value"])


@pytest.mark.skipif(not INTERPRETING, reason="addresses are watched in the interpreter")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # arithmetic on unfilled memory
def test_a_table_may_pass_2_to_the_31_elements():
    """Every other tensor that a kernel sees is one span's."""
    torch._C._set_deterministic_algorithms(False)  # unfilled pages are never mapped
    d_table, d_keys = torch.empty(2**22 + 16, 512), torch.ones(1, 16, 512)
    d_table[-16:] = 1
    rows = torch.arange(2**22, 2**22 + 16, dtype=torch.int32)[None]
    with only_last_tasks(), guarded_memory():
        triton_backend._add_to_keys(d_keys[None], blocks.Span(None, None, rows, None), d_keys, d_table)
    assert (d_table[-16:] == 2).all()


@pytest.mark.parametrize("case", ["a masked window and lists, after cached tokens", "values narrower than keys"])
def test_a_plug_in_that_knows_only_lists_takes_any_call(case, registry):
    asked = []

    def run(query, key_value, sparse_indices, sinks, scale):
        asked.append((key_value.shape, sparse_indices.shape))
        return hp_eager.sparse_attention_with_sink(query, key_value, sparse_indices, sinks, scale)

    def refuse(chip, query, key_value, sparse_indices, sinks, scale):
        asked.append((key_value.shape, sparse_indices.shape))

    register(Backend("lists", {SUITE.operator: Kernel(run, refuse)}))
    assert_matches_reference(SUITE, "lists", SUITE.cases[case](draw_for()))
    assert asked == [asked[0]] * 2


def test_atomics_are_refused_when_results_must_repeat():
    arguments = listing([[0, 1]])
    torch._C._set_deterministic_algorithms(True)
    assert hp_ops.explain_backend(SUITE.function, **arguments, backend="triton").backend == "triton"
    arguments["key_value"].requires_grad_()
    with pytest.raises(ValueError, match="use_deterministic_algorithms"):
        SUITE.function(**arguments, backend="triton")
