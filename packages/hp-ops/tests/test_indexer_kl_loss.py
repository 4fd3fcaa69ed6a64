from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from ops_support import (
    SUITES,
    assert_close,
    assert_matches_reference,
    draw_for,
    guarded_memory,
    on_backend,
    saved_beyond_inputs,
)

from hp_ops._conformance.compare import evaluate, expected_results
from hp_ops._ops.indexer_kl_loss import triton_backend

SUITE = SUITES["indexer_kl_loss"]
STUDENT = ("index_query", "index_key", "merge_weight")


def typical(dtype=torch.float32):
    return SUITE.cases["typical"](draw_for(dtype))


@pytest.mark.parametrize("frozen", [(), STUDENT[:1], STUDENT])
def test_it_saves_the_wanted_gradients_in_fp32_and_nothing_else(frozen):
    arguments = typical(torch.bfloat16)
    expected = sum(4 * arguments[name].numel() for name in STUDENT if name not in frozen)
    assert saved_beyond_inputs(on_backend(SUITE, "torch"), arguments, frozen) == expected


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_a_loss_scale_is_applied_before_fp16_rounds_the_gradients(backend):
    arguments = {**typical(torch.float16), "loss_coeff": 1e-7}
    assert_matches_reference(
        SUITE, backend, arguments, torch.float16, gradient=lambda loss: torch.full_like(loss, 2**20)
    )


def test_triton_keeps_weights_that_fp16_cannot_hold():
    arguments = {**typical(torch.float16), "loss_coeff": 1e4}
    arguments["merge_weight"] = arguments["merge_weight"].float() * 1e-7
    assert_matches_reference(
        SUITE, "triton", arguments, torch.float16, gradient=lambda loss: torch.full_like(loss, 2**10)
    )


def test_triton_spans_may_cross_samples():
    """Spans of eight queries, and of three within those for the teacher and for the keys' gradients."""
    sizes = {"_SLOTS": 1, "_TERMS": 3 * 128 * 16, "_KEY_GRADIENT_BYTES": 3 * 128 * 16 * 4}
    with guarded_memory(), mock.patch.multiple(triton_backend, **sizes):
        assert_matches_reference(SUITE, "triton", typical())


@pytest.mark.parametrize("listed", [[-1] * 129 + [3, 5], [3, 5] + [-1] * 129], ids=["padding first", "padding last"])
@pytest.mark.parametrize("sink", [0.0, -torch.inf])
def test_triton_takes_whole_tiles_of_padding_and_reads_no_other_key(listed, sink):
    arguments = SUITE.cases["one query"](draw_for())
    arguments["topk_indices"] = draw_for().exactly([[listed]])
    arguments["sinks"].fill_(sink)
    expected = expected_results(SUITE, arguments)
    arguments["index_key"][:, :3] = arguments["compressed_key"][:, :3] = torch.nan
    assert_close(evaluate(on_backend(SUITE, "triton"), arguments), expected, 1e-5)


def test_deterministic_mode_refuses_only_the_gradient_that_needs_atomics():
    torch.use_deterministic_algorithms(True)
    with pytest.raises(ValueError, match="atomics"):
        evaluate(on_backend(SUITE, "triton"), typical())
    assert_matches_reference(SUITE, "triton", typical(), frozen=["index_key"])


def test_triton_refuses_attention_heads_beyond_its_tiles():
    wide = {"attention_query": draw_for()(2, 4, 7, 513), "compressed_key": draw_for()(2, 9, 513)}
    with pytest.raises(ValueError, match="at most 512 values"):
        SUITE.function(**{**typical(), **wide}, backend="triton")


@pytest.mark.parametrize("backend", ["eager", "torch", "triton"])
def test_ranks_that_share_the_heads_give_the_loss_and_gradients_of_one(backend):
    arguments, function = typical(), on_backend(SUITE, backend)

    def rank(heads, reduce_sum):
        own = {name: arguments[name][:, :, heads] for name in ("index_query", "merge_weight")}
        own |= {"attention_query": arguments["attention_query"][:, heads], "sinks": arguments["sinks"][heads]}
        return evaluate(function, {**arguments, **own, "tp_context": SimpleNamespace(reduce_sum=reduce_sum)})

    def beside(heads, other_heads):
        sent = []
        rank(other_heads, lambda part: sent.append(part.clone()) or part)
        return rank(heads, lambda part: part.add_(sent.pop(0)))

    first, second = beside(slice(1), slice(1, None)), beside(slice(1, None), slice(1))
    joined = {name: torch.cat((first[name], second[name]), 2) for name in ("d index_query", "d merge_weight")}
    joined |= {"output 0": first["output 0"], "d index_key": first["d index_key"] + second["d index_key"]}
    assert_close(joined, evaluate(function, arguments), 1e-5)


def test_an_index_past_the_keys_is_named_on_the_host():
    arguments = {name: value.cpu() if torch.is_tensor(value) else value for name, value in typical().items()}
    arguments["topk_indices"][0, 0, 0] = 9
    with pytest.raises(ValueError, match="topk_indices holds 9"):
        SUITE.function(**arguments)


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's arithmetic on NaN
def test_a_nan_attention_query_that_lists_nothing_adds_nothing(backend):
    arguments = typical()
    arguments["topk_indices"][:, 0], arguments["attention_query"][:, :, 0] = -1, torch.nan
    assert all(result.isfinite().all() for result in assert_matches_reference(SUITE, backend, arguments).values())
