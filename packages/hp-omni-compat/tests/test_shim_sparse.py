"""The shim's sparse attention, indexer and KL loss, against formulas that take one query at a time."""

import functools
from unittest import mock

import pytest
import strict_omni
import torch
from omni_support import assert_near, assert_tensors_are_checked, differentiate, incoming, leaves_of, normal

import hp_eager
from hp_omni_compat import npu_sparse_attention_with_scalar_sink

pytestmark = pytest.mark.usefixtures("omni")
OPS, SCALE = torch.ops.custom, 0.4
# Four sequences: more keys than queries, no queries, fewer keys than queries, and no keys.
QUERY_ENDS, KEY_ENDS = torch.tensor([[4, 4, 9, 10], [8, 9, 12, 12]], dtype=torch.int32)


@pytest.fixture(autouse=True)
def _several_tiles():
    with mock.patch("hp_omni_compat._tiles._HOST_TILE", 100):
        yield


def attention_inputs():
    sizes = {"query": (10, 3, 6), "key": (12, 1, 6), "value": (12, 1, 5), "query_rope": (10, 3, 2)}
    return {name: normal(*shape) for name, shape in (sizes | {"key_rope": (12, 1, 2)}).items()}


def some_indices(block=1):
    """With repeats, keys that the mask hides, and entries after a -1."""
    indices = torch.cat([torch.randint(8 // block, (4, 1, 5)), torch.randint(-(-3 // block), (6, 1, 5))]).int()
    indices[0, 0, 0] = indices[2, 0, 2] = indices[8, 0, 1] = -1
    return indices


def forward_call(inputs, indices, mode=3, block=1):
    return inputs | {
        "sparse_indices": indices, "scale_value": SCALE, "sparse_mode": mode, "sparse_block_size": block,
        "actual_seq_lengths_query": QUERY_ENDS, "actual_seq_lengths_kv": KEY_ENDS, "layout_query": "TND",
        "layout_kv": "TND", "attention_mode": 2, "return_softmax_lse": True,
    }  # fmt: skip


def backward_call(inputs, indices, mode=3, block=1):
    out, maximum, total = OPS.npu_sparse_flash_attention_enhance(**forward_call(inputs, indices, mode, block))
    return inputs | {
        "sparse_indices": indices, "d_out": incoming(out), "out": out, "softmax_max": maximum, "softmax_sum": total,
        "scale_value": SCALE, "sparse_block_size": block, "actual_seq_qlen": QUERY_ENDS, "actual_seq_kvlen": KEY_ENDS,
        "layout": "TND", "sparse_mode": mode, "attention_mode": 2,
    }  # fmt: skip


def indexer_call(mode=3, count=4):
    return {
        "query": normal(10, 8, 4), "key": normal(12, 1, 4), "weights": normal(10, 8), "layout_query": "TND",
        "layout_key": "TND", "actual_seq_lengths_query": QUERY_ENDS, "actual_seq_lengths_key": KEY_ENDS,
        "sparse_count": count, "sparse_mode": mode, "return_value": True,
    }  # fmt: skip


def loss_call():
    call = backward_call(attention_inputs(), some_indices())
    for name in ("value", "d_out", "out", "actual_seq_kvlen", "attention_mode"):
        del call[name]
    student = {"query_index": normal(10, 2, 4), "key_index": normal(12, 1, 4), "weights": normal(10, 2, scale=0.5)}
    return call | student | {"actual_seq_klen": KEY_ENDS}


CALLS = {
    "npu_sparse_flash_attention_enhance": lambda: forward_call(attention_inputs(), some_indices()),
    "npu_sparse_flash_attention_grad_enhance": lambda: backward_call(attention_inputs(), some_indices()),
    "npu_lightning_indexer_enhance": indexer_call,
    "npu_sparse_lightning_indexer_grad_kl_loss_enhance": loss_call,
}
FORWARD, BACKWARD, INDEXER, LOSS = CALLS


@pytest.mark.parametrize("mode", [0, 3])
@pytest.mark.parametrize("block", [1, 2])
def test_attention_its_statistics_and_its_gradients(mode, block):
    inputs, indices = attention_inputs(), some_indices(block)
    reads = list(strict_omni.rows_read(indices, QUERY_ENDS, KEY_ENDS, mode, block))
    formula = functools.partial(strict_omni.attend, reads=reads, scale=SCALE)
    out, maximum, total = getattr(OPS, FORWARD)(**forward_call(inputs, indices, mode, block))
    assert maximum.isfinite().all()
    assert_near((out, maximum.where(total > 0, 0), total), formula(**inputs), 1e-5)
    expected = differentiate(lambda **leaves: formula(**leaves)[0], inputs)
    gradients = getattr(OPS, BACKWARD)(**backward_call(inputs, indices, mode, block))
    assert_near(gradients, [expected[name] for name in inputs], 1e-5)


@pytest.mark.parametrize(
    ("listed", "expected"),
    [([0, 1, 1], 7), ([0, -1, 2], 1), ([-1, 0, 1], 0), ([0, 0, 0, 2], 1)],
    ids=["repeats count", "the scan stops at -1", "nothing gives zero", "no more entries than keys"],
)
def test_which_entries_are_read(listed, expected):
    query, value = torch.zeros(1, 1, 1, 1), torch.tensor([1.0, 10, 100]).view(1, 3, 1, 1)
    out, maximum, total = getattr(OPS, FORWARD)(query, value, value, torch.tensor([[[listed]]]).int(), 1.0)
    assert (out.item(), maximum.numel(), total.numel()) == (expected, 0, 0)


def test_bsnd_lengths_count_each_row_and_its_padding_gives_zeros():
    query, key, indices = normal(2, 3, 2, 4), normal(2, 5, 1, 4), torch.tensor([1, 0, 2]).int().expand(2, 3, 1, 3)
    lengths = {"actual_seq_lengths_query": torch.tensor([2, 3]), "actual_seq_lengths_kv": torch.tensor([3, 5])}
    out, maximum, _ = getattr(OPS, FORWARD)(query, key, key, indices, SCALE, **lengths, return_softmax_lse=True)
    assert (maximum.shape, out[0, 2].any()) == ((2, 1, 3, 2), False)
    query, key, reads = query.flatten(0, 1), key.flatten(0, 1), [[1, 0], [1, 0, 2], [], *[[6, 5, 7]] * 3]
    expected = strict_omni.attend(query, key, key, query[..., :0], key[..., :0], reads, SCALE)[0]
    assert_near(out.flatten(0, 1), expected, 1e-5)


def scores_of(query, key, weights, token, rows):
    return weights[token] @ (query[token] @ key[list(rows), 0].T).relu()


@pytest.mark.parametrize("mode", [0, 3])
@pytest.mark.parametrize("count", [2, 4, 16])
def test_the_indexer_lists_the_best_visible_keys_first(mode, count):
    call = indexer_call(mode, count)
    indices, values = getattr(OPS, INDEXER)(**leaves_of(call))
    assert (indices.dtype, indices.shape, values.requires_grad) == (torch.int32, (10, 1, count), False)
    for token, rows in enumerate(strict_omni.visible_rows(QUERY_ENDS, KEY_ENDS, mode)):
        scores = scores_of(call["query"], call["key"], call["weights"], token, rows)
        best, positions = (result[:count].tolist() for result in scores.sort(descending=True, stable=True))
        assert indices[token, 0].tolist() == positions + [-1] * (count - len(best))
        assert values[token, 0].tolist() == pytest.approx(best + [-torch.inf] * (count - len(best)), abs=1e-5)
    alone, no_values = getattr(OPS, INDEXER)(**call | {"return_value": False})
    assert (alone.tolist(), no_values.numel()) == (indices.tolist(), 0)


@pytest.mark.parametrize("as_lists", [False, True])
def test_the_loss_is_a_sum_of_divergences_and_comes_with_its_gradients(as_lists):
    call = loss_call()
    student = leaves_of({name: call[name] for name in ("query_index", "key_index", "weights")})
    teacher, loss = [call[name] for name in ("query", "key", "query_rope", "key_rope")], torch.zeros(1)
    for token, rows in enumerate(strict_omni.rows_read(call["sparse_indices"], QUERY_ENDS, KEY_ENDS, 3)):
        target = strict_omni.logits_of(token, rows, *teacher, SCALE).softmax(-1).mean(0)
        predicted = scores_of(*student.values(), token, rows).log_softmax(-1)
        loss = loss + torch.nn.functional.kl_div(predicted, target, reduction="sum")
    if as_lists:
        call |= {"actual_seq_qlen": QUERY_ENDS.tolist(), "actual_seq_klen": KEY_ENDS.tolist()}
    assert_near(getattr(OPS, LOSS)(**call), (*torch.autograd.grad(loss, list(student.values())), loss), 1e-5)


def test_the_loss_floors_probabilities():
    """The teacher is sure of the first key, and the student gives it exp(-100)."""
    one, keys = torch.ones(1, 1, 1, 1), torch.tensor([100.0, 0]).view(1, 2, 1, 1)
    indices, statistics = torch.tensor([[[[0, 1]]]]).int(), (100 * one, one)
    *_, loss = getattr(OPS, LOSS)(one, keys, one, keys.flip(1), one[0], indices, *statistics, 1.0, 0 * one, 0 * keys)
    assert loss.item() == pytest.approx(18.42068)  # -log(1e-8)


@pytest.mark.parametrize("name", CALLS)
def test_the_schema_and_the_fake_rule_hold_in_half_precision(name):
    call = {
        key: value.bfloat16()
        if torch.is_tensor(value) and value.is_floating_point() and "softmax" not in key
        else value
        for key, value in CALLS[name]().items()
    }
    torch.library.opcheck(getattr(OPS, name).default, (), call, test_utils=("test_schema", "test_faketensor"))


@pytest.mark.parametrize("name", CALLS)
def test_a_wrong_dtype_or_device_goes_by_omnis_name(name):
    assert_tensors_are_checked(getattr(OPS, name), CALLS[name]())


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        (FORWARD, {"actual_seq_lengths_kv": None}, "actual_seq_lengths_kv is required"),
        (FORWARD, {"actual_seq_lengths_query": torch.tensor([4, 0, 5, 1])}, "must be cumulative"),
        (FORWARD, {"actual_seq_lengths_query": torch.tensor([4, 4, 9, 11])}, "within 10"),
        (FORWARD, {"actual_seq_lengths_query": torch.tensor([0, 4, 4, 9, 10])}, "equally long"),
        (FORWARD, {"sparse_indices": torch.full((10, 1, 1), 3)}, "only 3 keys"),
        (FORWARD, {"layout_kv": "BSND"}, "must be the same"),
        (FORWARD, {"sparse_mode": 4}, "sparse_mode must be one of 0, 3"),
        (FORWARD, {"key": torch.zeros(12, 2, 6)}, "key must have shape"),
        (FORWARD, {"block_table": torch.zeros(1, 1)}, "no paged keys"),
        (FORWARD, {"scale_value": torch.nan}, "scale_value must be finite"),
        (BACKWARD, {"key_rope": None}, "key_rope is required"),
        (BACKWARD, {"softmax_max": torch.zeros(0)}, "return_softmax_lse=True"),
        (BACKWARD, {"softmax_sum": torch.zeros(10, 3, 8)}, "softmax_sum must have shape"),
        (INDEXER, {"layout_key": "PA_BSND"}, "layout_key must be one of 'TND', 'BSND'"),
        (INDEXER, {"block_table": torch.zeros(1, 1).int()}, "no paged keys"),
        (INDEXER, {"sparse_block_size": 2}, "sparse_block_size must be"),
        (LOSS, {"sparse_mode": 0}, "sparse_mode must be"),
        (LOSS, {"query_rope": None, "key_rope": None}, "query_rope is required"),
    ],
)
def test_a_bad_argument_is_named(name, changes, reason):
    with pytest.raises(ValueError, match=reason):
        getattr(OPS, name)(**CALLS[name]() | changes)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float64, 1e-12)])
@pytest.mark.parametrize("logit", [0.0, -16.0])
def test_over_the_shim_the_sink_bridge_takes_any_size_and_dtype(logit, dtype, tolerance):
    query, key_value = normal(2, 5, 3, 7, scale=0.5), normal(2, 1, 4, 7, scale=0.5)
    query[..., 0], key_value[..., 0] = logit / SCALE, 1
    indices = torch.full((2, 3, 129), -1)
    indices[..., [17, 128]] = torch.randint(4, (2, 3, 2))
    sinks = logit + normal(5)
    arguments = {"query": query, "key_value": key_value, "sparse_indices": indices, "sinks": sinks, "scale": SCALE}
    actual = differentiate(functools.partial(npu_sparse_attention_with_scalar_sink, rope_head_dim=3), arguments, dtype)
    assert_near(actual, differentiate(hp_eager.sparse_attention_with_sink, arguments, torch.float64), tolerance)
