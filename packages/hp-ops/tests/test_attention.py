import functools
from unittest import mock

import pytest
import torch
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
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

import hp_ops
from hp_ops._conformance.compare import evaluate, expected_results
from hp_ops._core import host_matmul, tiling
from hp_ops._core.chips import CHIPS
from hp_ops._core.kernel_op import ExpandKernelOps
from hp_ops._core.simulation import Simulation, simulate
from hp_ops._ops.attention import tiles

SUITE = SUITES["attention"]
attention = functools.partial(hp_ops.attention, backend="torch")
# An older torch has no fused CPU kernel for grouped heads, so those go to the tiles.
FUSED_HEADS = (4, 2) if torch.__version__ >= "2.9" else (4, 4)


def projections(queries, keys=None, *, batch=1, heads=(4, 2), features=16, dtype=torch.float32):
    """As a model makes them: views of `[B, S, N, D]`."""
    draw, keys = draw_for(dtype), queries if keys is None else keys
    shapes = {"query": (queries, heads[0]), "key": (keys, heads[1]), "value": (keys, heads[1])}
    return {name: draw(batch, *shape, features).transpose(1, 2) for name, shape in shapes.items()}


def restricted(rule, length):
    """Options under which a query sees at most 64 keys."""
    sequence = torch.arange(length, device=DEVICE) // 64
    return {
        "window": {"causal": True, "window": 64},
        "packed": {"causal": True, "cu_seqlens": torch.arange(0, length + 1, 64, device=DEVICE)},
        "mask": {"mask": sequence[:, None] == sequence},
    }[rule]


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.work, self.largest = [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view and func is not torch.ops.aten.promote_types.default:
            self.work.append(func)
            self.largest = max([self.largest, *[leaf.numel() for leaf in tree_leaves(result) if torch.is_tensor(leaf)]])
        return result


@settings(max_examples=75, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_any_mix_of_rules_in_tiles_of_any_size(data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    draw, packed, queries = draw_for(torch.float64), pick(False, False, True), pick(7, 1, 2, 12)
    batch, keys = (1, queries) if packed else (pick(3, 1), pick(queries, 1, 5, 15))
    arguments = projections(queries, keys, batch=batch, heads=pick((6, 3), (2, 2), (3, 1)), dtype=torch.float64)
    heads = arguments["query"].shape[1]
    arguments |= {"causal": pick(True, False), "window": pick(None, 1, 3, 12), "sinks": pick(None, draw(heads))}
    if pick(True, False):
        shape = (pick(1, batch), pick(1, heads), pick(1, queries), pick(keys, 1))[pick(0, 2, 3, 4) :]
        arguments["mask"] = draw.integers(0, pick(2, 9), *shape) == 0
    if packed:
        cuts = sorted(data.draw(st.lists(st.integers(0, keys), max_size=4)))
        arguments["cu_seqlens"] = draw.exactly([0, *cuts, keys])
    elements = pick(1, 60, 10**6)
    with (
        mock.patch.object(tiles, "_TILE_ROWS", pick(3, 128)),
        mock.patch.multiple(tiling, _HOST_TILE=elements, _ACCELERATOR_TILE=elements),
    ):
        assert_close(evaluate(attention, arguments), expected_results(SUITE, arguments), 1e-10)


@pytest.mark.parametrize("window", [None, 96], ids=["no window", "a window that hides nothing"])
def test_plain_causal_attention_does_and_saves_just_what_torch_does(window, monkeypatch):
    monkeypatch.setattr(host_matmul, "_SLOW_DTYPES", ())
    arguments = projections(96, heads=FUSED_HEADS, dtype=torch.bfloat16)
    ours = functools.partial(attention, causal=True, window=window)
    stock = functools.partial(scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    work = []
    for function in (ours, stock):
        with Watch() as watch:
            evaluate(function, arguments)
        work.append(watch.work)
    assert work[0] == work[1]
    assert saved_beyond_inputs(ours, arguments) == saved_beyond_inputs(stock, arguments)


@pytest.mark.parametrize("window", [None, 3], ids=["fused", "tiled"])
def test_the_result_keeps_the_memory_order_of_the_query(window):
    arguments = projections(8, batch=2)
    results = evaluate(attention, {**arguments, "causal": True, "window": window})
    assert results["output 0"].transpose(1, 2).is_contiguous()
    assert results["d query"].transpose(1, 2).is_contiguous()
    assert attention(**{name: value.contiguous() for name, value in arguments.items()}, window=window).is_contiguous()


@pytest.mark.parametrize("queries", [1, 40])
def test_features_that_are_not_adjacent_do_not_make_torch_keep_scores(queries):
    arguments = projections(queries, 40, heads=FUSED_HEADS, features=2)
    strided = {name: value.mT.contiguous().mT for name, value in arguments.items()}
    assert_matches_reference(SUITE, "torch", strided)
    with Watch() as watch:
        attention(**strided)
    assert any("scaled_dot_product" in op.name() for op in watch.work)


@pytest.mark.parametrize("rule", ["window", "packed", "mask"])
def test_tiles_save_only_the_inputs_and_skip_hidden_keys(rule):
    def flops(length):
        with FlopCounterMode(display=False) as counter, ExpandKernelOps():
            evaluate(attention, projections(length, heads=(2, 1)) | restricted(rule, length))
        return counter.get_total_flops()

    assert saved_beyond_inputs(attention, projections(256) | restricted(rule, 256)) == 0
    assert 0 < flops(1024) < 2.1 * flops(512)


def test_no_buffer_is_a_sequence_by_a_sequence():
    arguments = projections(1024, heads=(2, 1), features=8) | {"causal": True, "sinks": draw_for()(2)}
    with simulate(Simulation(CHIPS["cpu"])), Watch() as watch, ExpandKernelOps():
        evaluate(attention, arguments)
    assert watch.largest == 1024 * 1024 // 4


@pytest.mark.parametrize("sinks", [None, [0.5, -1.0, -torch.inf, 80.0]], ids=["no sinks", "sinks"])
def test_causal_is_bottom_right_and_a_query_without_keys_gives_zeros(sinks):
    arguments = projections(4, 2) | {"causal": True, "sinks": sinks and torch.tensor(sinks, device=DEVICE)}
    results = assert_matches_reference(SUITE, "torch", arguments)
    assert not results["output 0"][:, :, :2].any()
    assert not results["d query"][:, :, :2].any()
    torch.testing.assert_close(results["output 0"][:, 2, 2], arguments["value"][:, 1, 0])


def test_a_decoding_step_goes_to_torch_and_a_fully_padded_row_gives_zeros():
    mask = torch.tensor([[False] * 5, [False, True, True, True, True]], device=DEVICE)[:, None, None]
    with RecordKernelOps() as record:
        results = assert_matches_reference(SUITE, "torch", projections(1, 5, batch=2) | {"causal": True, "mask": mask})
    assert not record.calls
    assert not results["output 0"][0].any()


@pytest.mark.parametrize("causal", [True, False])
def test_padding_goes_to_torch_and_a_query_that_sees_only_padding_gives_zeros(causal):
    mask = torch.arange(600, device=DEVICE) >= torch.tensor([600, 550], device=DEVICE).view(2, 1, 1, 1)
    arguments = projections(600, batch=2, heads=FUSED_HEADS, features=8) | {"causal": causal, "mask": mask}
    with RecordKernelOps() as record:
        results = assert_matches_reference(SUITE, "torch", arguments)
    assert DEVICE == "npu" or not record.calls
    assert not results["output 0"][0].any()
    assert not results["d query"][0].any()


@pytest.mark.parametrize(
    ("chip", "sizes", "tiled"),
    [
        ("cuda", {"dtype": torch.bfloat16}, False),
        ("cuda", {"heads": (2, 2)}, False),
        ("cuda", {}, True),
        ("cuda", {"dtype": torch.bfloat16, "features": 512}, True),
        ("910b3", {"features": 512}, False),
        ("910b3", {"features": 576}, True),
        ("910b3", {"dtype": torch.float64}, True),
    ],
)
def test_tiles_serve_what_a_devices_fused_kernels_do_not(chip, sizes, tiled):
    with simulate(Simulation(CHIPS[chip])), RecordKernelOps() as record:
        attention(**projections(4, **sizes), causal=True)
    assert bool(record.calls) == tiled


@pytest.mark.parametrize("boundaries", [[1, 8], [0, 5, 3, 8], [0, 7]])
def test_wrong_boundaries_are_refused(boundaries):
    with pytest.raises(ValueError, match="cu_seqlens"):
        attention(**projections(8), cu_seqlens=draw_for().exactly(boundaries))


@pytest.mark.parametrize("options", [{"causal": True}, {"causal": True, "window": 4}], ids=["fused", "tiled"])
def test_compiles_for_any_length(options):
    torch._dynamo.reset()
    compiled = torch.compile(
        lambda **leaves: attention(**leaves, **options), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    for length in (9, 13):
        arguments = projections(length)
        assert_close(evaluate(compiled, arguments), expected_results(SUITE, arguments | options), 1e-4)


def test_compiles_when_the_lengths_decide_whether_it_is_causal():
    def attend(query, key):
        return attention(query, key, key, causal=query.shape[2] < key.shape[2])

    torch._dynamo.reset()
    compiled, key = torch.compile(attend, fullgraph=True, dynamic=True, backend="eager"), torch.randn(2, 3, 7, 16)
    for length in (5, 9):
        query = torch.randn(2, 3, length, 16)
        torch.testing.assert_close(compiled(query, key), attend(query, key))
