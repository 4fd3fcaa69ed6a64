from unittest import mock

import pytest
import torch
from ops_support import (
    DEVICE,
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
from hp_ops._ops.sparse_attention import torch_backend, triton_backend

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


@pytest.mark.parametrize(("backend", "module"), [("torch", torch_backend), ("triton", triton_backend)])
def test_unchecked_as_on_a_device_such_an_index_is_padding(backend, module):
    with mock.patch.object(module, "check_in_range"), guarded_memory():
        results = evaluate(on_backend(SUITE, backend), listing([[4, 1, 2**32 + 2, 3]]))
    assert_close(results, expected_results(SUITE, listing([[-1, 1, -1, 3]])), 1e-5)


def test_a_span_of_queries_may_end_inside_a_sample():
    with mock.patch.object(triton_backend, "_SCRATCH", 3 * 3 * 7 * 8), guarded_memory():
        assert_matches_reference(SUITE, "triton", SUITE.cases["typical"](draw_for()))


def test_the_keys_gradients_may_be_added_in_parts_of_a_span():
    """Backward spans of three queries, and parts of one."""
    with mock.patch.object(triton_backend, "_SCRATCH", 3 * 3 * 7 * 16), guarded_memory():
        assert_matches_reference(SUITE, "triton", SUITE.cases["typical"](draw_for()))


def test_atomics_are_refused_when_results_must_repeat():
    arguments = listing([[0, 1]])
    torch._C._set_deterministic_algorithms(True)
    assert hp_ops.explain_backend(SUITE.function, **arguments, backend="triton").backend == "triton"
    arguments["key_value"].requires_grad_()
    with pytest.raises(ValueError, match="use_deterministic_algorithms"):
        SUITE.function(**arguments, backend="triton")
