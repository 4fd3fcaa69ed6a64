"""Attention on torch's CUDA kernels: on the real ones where there is a GPU, and else on their stand-in."""

import functools
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from conformance import relaid
from cuda_attention_stand_in import as_on_a_gpu
from hypothesis import given, settings
from hypothesis import strategies as st
from ops_support import (
    DEVICE,
    SUITES,
    RecordKernelOps,
    assert_close,
    assert_matches_reference,
    draw_for,
    saved_beyond_inputs,
)
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import hp_ops
from hp_ops._conformance.compare import evaluate, expected_results, incoming_gradient
from hp_ops._ops.attention import cuda
from hp_ops._ops.attention.cases import _case as case

pytestmark = [
    pytest.mark.skipif(DEVICE not in ("cpu", "cuda"), reason="these kernels are for CUDA"),
    pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel"),
]
SUITE, BF16, FP32 = SUITES["attention"], torch.bfloat16, torch.float32
on_gpu = as_on_a_gpu if DEVICE == "cpu" else nullcontext
attention = functools.partial(hp_ops.attention, backend="torch")


def assert_right_without_tiles(arguments, dtype, **options):
    with on_gpu(), RecordKernelOps() as record:
        actual = evaluate(attention, arguments, **options)
    assert not record.calls
    assert_close(actual, expected_results(SUITE, arguments, **options), SUITE.tolerance(dtype))
    return actual


@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_any_mix_of_rules(data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    dtype, packed, queries = pick(torch.float16, FP32), pick(False, False, True), pick(7, 2, 12, 33)
    batch, keys = (1, queries) if packed else (pick(3, 1), pick(queries, 5, 15))
    heads = pick((6, 3), (2, 2), (3, 1))
    options = {"causal": pick(True, False), "features": pick((16, 16), (24, 8))}
    if dtype != FP32 or not packed:
        options |= {"window": pick(None, 2, 3, 12), "sinks": pick(True, False)}
    if packed:
        options["ends"] = [*sorted(data.draw(st.lists(st.integers(0, keys - 2), max_size=4))), keys]
    elif pick(True, False):
        options["mask"] = (pick(1, batch), pick(1, heads[0]), pick(1, queries), pick(keys, 1))[pick(0, 2, 3) :]
    assert_right_without_tiles(case(queries, keys, batch=batch, heads=heads, **options)(draw_for(dtype)), dtype)


@pytest.mark.parametrize("sinks", [None, [0.5, -1.0, -torch.inf, 80.0]], ids=["no sinks", "sinks"])
def test_a_query_that_sees_only_padding_gives_zeros(sinks):
    draw = draw_for(BF16)
    arguments = case(6, 6, causal=True)(draw) | {"sinks": sinks and torch.tensor(sinks, device=DEVICE)}
    arguments["mask"] = draw.exactly([*range(6)]) >= draw.exactly([6, 4]).view(2, 1, 1, 1)
    results = assert_right_without_tiles(arguments, BF16)
    for name in ("output 0", "d query", "d key", "d value"):
        assert not results[name][0].any()
        assert not results[name][1, :, :4].any()


@pytest.mark.parametrize("layout", ["transposed", "padded rows", "every other element"])
@pytest.mark.parametrize("mask", [None, (2, 1, 1, 11)], ids=["flash", "memory-efficient"])
def test_rows_that_are_not_aligned(layout, mask):
    arguments = case(9, 11, sinks=mask is None, mask=mask, causal=True, window=5)(draw_for(BF16))
    arguments = {name: relaid(value, layout) for name, value in arguments.items()}
    assert_right_without_tiles(arguments, BF16, gradient=lambda output: relaid(incoming_gradient(output), layout))


def test_selective_checkpointing_can_keep_the_kernels_result_when_there_are_sinks():
    keep = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten._flash_attention_forward.default])
    arguments = case(9, 9, causal=True, window=3, sinks=True)(draw_for(BF16))

    def call(**leaves):
        return checkpoint(lambda: attention(**leaves), use_reentrant=False, context_fn=keep)

    with on_gpu():
        assert_close(evaluate(call, arguments), expected_results(SUITE, arguments), SUITE.tolerance(BF16))


def test_many_sequences_of_one_token_or_none():
    arguments = case(40, 40, batch=1, ends=sorted([*range(1, 41)] * 2), causal=True)(draw_for(BF16))
    with on_gpu():
        assert_matches_reference(SUITE, "torch", arguments, BF16, frozen=["query", "key"])


@pytest.mark.parametrize("boundaries", [[1, 8], [0, 5, 3, 8], [0, 7], [-4, 2**40, 3]])
def test_wrong_boundaries_are_not_read_and_cannot_lead_the_kernel_astray(boundaries):
    draw = draw_for(BF16)
    with on_gpu():
        assert attention(**case(8, 8, batch=1)(draw) | {"cu_seqlens": draw.exactly(boundaries)}).isfinite().all()


def test_padding_saves_the_result_and_its_statistics_and_no_bias_or_repeated_heads():
    arguments = case(64, 64, mask=(2, 1, 1, 64), causal=True, window=9, sinks=True)(draw_for(BF16))
    with on_gpu():
        saved = saved_beyond_inputs(attention, arguments)
    assert 0 <= saved - 2 * 4 * 64 * (16 * 2 + 4) <= 16


@pytest.mark.skipif(DEVICE != "cpu", reason="it switches the stand-in's kernels off")
def test_the_tiles_serve_when_the_kernels_are_off_or_the_bias_would_be_too_large():
    arguments = case(9, 9, causal=True, window=3)(draw_for(BF16))
    for memory_efficient, limit, tiled in [(True, 81, False), (True, 80, True), (False, 81, True)]:
        with (
            as_on_a_gpu(flash=False, memory_efficient=memory_efficient),
            mock.patch.object(cuda, "_MAX_BIAS_ELEMENTS", limit),
            RecordKernelOps() as record,
        ):
            assert_matches_reference(SUITE, "torch", arguments, BF16)
        assert bool(record.calls) == tiled


def ruled(rule, tokens, **options):
    given = {"padded": {"mask": (1, 1, 1, tokens)}, "packed": {"ends": [3, tokens]}, "window": {"window": 4}}[rule]
    return case(tokens, tokens, batch=1, causal=True, **given, **options)


@pytest.mark.parametrize(
    "rule",
    [
        "padded",
        pytest.param("packed", marks=pytest.mark.exhaustive),
        pytest.param("window", marks=pytest.mark.exhaustive),
    ],
)
def test_compiles_to_one_graph_for_any_length(rule):
    torch._dynamo.reset()
    compiled = torch.compile(lambda **leaves: attention(**leaves), fullgraph=True, dynamic=True, backend="aot_eager")
    with on_gpu():
        for tokens in (9, 13):
            arguments = ruled(rule, tokens, sinks=True)(draw_for(BF16))
            assert_close(evaluate(compiled, arguments), expected_results(SUITE, arguments), SUITE.tolerance(BF16))
