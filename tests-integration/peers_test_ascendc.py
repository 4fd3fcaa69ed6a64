"""The `ascendc` indexer and sparse attention, over the stand-ins, against FLA's naive references.

The sequences are long enough for the indexer to leave keys out.
"""

import pytest
import torch
from fla.ops.deepseek_v4.naive import naive_v4_attention, naive_v4_indexer
from fla.ops.dsa.naive import naive_dsa, naive_dsa_indexer
from ops_transformer_stand_in import ops_transformer_installed
from torch_npu_stand_in import torch_npu_installed
from vendor_cases import deepseek_topk

import hp_ops
from hp_ops._conformance.cases import Draw
from hp_ops._conformance.compare import errors, evaluate
from hp_ops._core.chips import CHIPS
from hp_ops._core.simulation import Simulation, simulate


@pytest.fixture(autouse=True)
def _on_an_a2():
    with torch_npu_installed(), ops_transformer_installed(), simulate(Simulation(CHIPS["910b3"], cann="9.1.0")):
        yield


def assert_agree(ours, theirs, operands):
    found = errors(evaluate(ours, operands), evaluate(theirs, operands))
    assert {name: error for name, error in found.items() if not error < 1e-2} == {}


def chosen_by_both(length, ratio, count, naive):
    """Our lists and FLA's, which hold the same keys in another order."""
    call = deepseek_topk(length, ratio, count)(Draw(torch.bfloat16))
    ours = hp_ops.compressed_causal_topk(**call, backend="ascendc")
    theirs = naive(call["query"], call["key"], call["merge_weight"], count, scale=1.0)
    assert torch.equal(ours.long().sort().values, theirs.sort().values)
    return ours[:1], theirs[:1]


@pytest.mark.parametrize(("length", "ratio"), [(150, 0), (300, 128), (2102, 4)])
def test_deepseek_v4(length, ratio):
    draw, lists, their_lists = Draw(torch.bfloat16), None, None
    if ratio == 4:
        lists, their_lists = chosen_by_both(length, 4, 512, lambda *args, scale: naive_v4_indexer(*args, 4, scale))

    def ours(query, window, sinks, entries=None):
        entries = window[:, :0] if entries is None else entries
        return hp_ops.sparse_attention_with_sink(
            query.transpose(1, 2), entries[:, None], lists, sinks, 512**-0.5, window_key_value=window[:, None],
            window_size=128, compress_ratio=ratio, full_lists=lists is not None, backend="ascendc",
        )  # fmt: skip

    def theirs(query, window, sinks, entries=None):
        return naive_v4_attention(query, window, entries, sinks, 128, ratio, their_lists)

    operands = {"query": draw(1, length, 2, 512), "window": draw(1, length, 512), "sinks": draw(2, shift=3.0)}
    assert_agree(ours, theirs, operands | ({"entries": draw(1, length // ratio, 512)} if ratio else {}))


def test_deepseek_v32():
    draw, length = Draw(torch.bfloat16), 1100
    lists, their_lists = chosen_by_both(
        length, 1, 1024, lambda *args, scale: naive_dsa_indexer(*args, scale, activation="relu")
    )

    def ours(query, key):
        return hp_ops.sparse_attention_with_sink(
            query.transpose(1, 2), key.transpose(1, 2), lists, None, 576**-0.5, compress_ratio=1, full_lists=True,
            value_width=512, backend="ascendc",
        )  # fmt: skip

    def theirs(query, key):
        return naive_dsa(query, key, key[..., :512], None, None, indices=their_lists)

    assert_agree(ours, theirs, {"query": draw(1, length, 2, 576), "key": draw(1, length, 1, 576)})
