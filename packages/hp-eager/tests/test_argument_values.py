"""Wrong values are named where they can be read, and reading them breaks no trace."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

import hp_eager

ones = torch.ones


def convolve(cu_seqlens):
    return hp_eager.causal_conv1d(ones(1, 4, 2), ones(3, 2), cu_seqlens=cu_seqlens)


def attend(cu_seqlens=None, **options):
    return hp_eager.attention(*[ones(1, 1, 4, 2)] * 3, cu_seqlens=cu_seqlens, **options)


def recur(cu_seqlens=None, **options):
    tensors = [*[ones(1, 4, 1, 2)] * 3, ones(1, 4, 1), ones(1, 4, 1)]
    return hp_eager.chunk_gated_delta_rule(*tensors, cu_seqlens=cu_seqlens, **options)


def multiply(group_sizes):
    return hp_eager.grouped_matmul(ones(4, 2), ones(2, 2, 3), group_sizes)


def unpermute(sorted_indices):
    return hp_eager.moe_token_unpermute(ones(2, 3), sorted_indices)


def attend_sparsely(indices):
    return hp_eager.sparse_attention_with_sink(ones(1, 1, 1, 2), ones(1, 1, 3, 2), indices[None, None], ones(1), 1.0)


def teach(indices):
    query, key = ones(1, 1, 1, 2), ones(1, 3, 2)
    return hp_eager.indexer_kl_loss(
        query, key, ones(1, 1, 1), query, key, indices[None, None], ones(1), attention_scale=1.0, loss_coeff=1.0
    )


def mix(**options):
    return hp_eager.block_attention_residuals(ones(1, 2), ones(1, 1, 2), ones(2), ones(2), norm_eps=0.1, **options)


BOUNDARIES = [([2, 4], "start with 0"), ([0, 3, 1, 4], "not decrease"), ([0, 5], "end with"), ([0], "end with")]


@pytest.mark.parametrize(
    ("call", "values", "reason"),
    [
        *[(call, bad, f"cu_seqlens must {why}") for call in (convolve, attend, recur) for bad, why in BOUNDARIES],
        (multiply, [2, 4], "group_sizes add up to 6, but x has 4 rows"),
        (multiply, [5, -1], "group_sizes must not be negative"),
        (unpermute, [0, 2], "sorted_indices must hold each of 0 to 1 once"),
        (unpermute, [1, 1], "sorted_indices must hold each of 0 to 1 once"),
        (attend_sparsely, [0, 3], "sparse_indices holds 3, but there are only 3 keys"),
        (teach, [0, 3], "topk_indices holds 3, but there are only 3 keys"),
    ],
)
def test_a_wrong_value_is_named(call, values, reason):
    with pytest.raises(ValueError, match=reason):
        call(torch.tensor(values))


@pytest.mark.parametrize(
    ("call", "values"),
    [
        (convolve, [0, 1, 4]),
        (attend, [0, 1, 4]),
        (multiply, [1, 2]),
        (unpermute, [1, 0]),
        (attend_sparsely, [2, -1]),
        (teach, [2, -1]),
    ],
)
def test_no_value_is_read_under_a_trace(call, values):
    values = torch.tensor(values)
    expected = call(values)
    torch.testing.assert_close(torch.compile(call, fullgraph=True, backend="eager")(values), expected)
    torch.testing.assert_close(torch.vmap(call)(values[None])[0], expected)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        assert call(values).shape == call(mode.from_tensor(values)).shape == expected.shape
    with torch.device("meta"):
        assert call(values.to("meta")).shape == expected.shape


@pytest.mark.parametrize("value", ["no", 1, None, ones(4, 4)], ids=lambda value: type(value).__name__)
@pytest.mark.parametrize(
    ("call", "flag"),
    [(attend, "causal"), (recur, "output_final_state"), (recur, "use_qk_l2norm_in_kernel"), (mix, "normalize_values")],
)
def test_a_flag_is_true_or_false(call, flag, value):
    with pytest.raises(TypeError, match=f"{flag} must be True or False"):
        call(**{flag: value})
