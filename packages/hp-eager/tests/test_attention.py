import pytest
import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

import hp_eager


def projections(queries, keys):
    return [torch.randn(1, *shape).double() for shape in ((4, queries, 8), (2, keys, 8), (2, keys, 6))]


def keys_seen(queries, keys, **options):
    """With equal scores and one-hot values, a row of the result shows which keys it averaged."""
    query, key, value = torch.zeros(1, 1, queries, 1), torch.zeros(1, 1, keys, 1), torch.eye(keys)[None, None]
    return [row.nonzero().flatten().tolist() for row in hp_eager.attention(query, key, value, **options)[0, 0]]


@pytest.mark.parametrize("scale", [None, 0.7])
@pytest.mark.parametrize("queries", [7, 3])
def test_matches_torch_with_grouped_heads_and_a_cache(queries, scale):
    tensors = projections(queries, 7)
    expected = scaled_dot_product_attention(*tensors, causal_lower_right(queries, 7), scale=scale, enable_gqa=True)
    torch.testing.assert_close(hp_eager.attention(*tensors, causal=True, scale=scale), expected)


def test_which_keys_each_rule_shows():
    assert keys_seen(4, 2, causal=True) == [[], [], [0], [0, 1]]
    assert keys_seen(2, 5, causal=True, window=2) == [[2, 3], [3, 4]]
    assert keys_seen(3, 3, window=2) == [[0, 1], [0, 1, 2], [1, 2]]
    assert keys_seen(3, 3, causal=True, mask=torch.tensor([False, True, True])) == [[], [1], [1, 2]]
    assert keys_seen(3, 3, cu_seqlens=torch.tensor([0, 1, 1, 3])) == [[0], [1, 2], [1, 2]]


def test_a_sink_is_one_more_key_with_an_unscaled_logit_and_no_value():
    (query, key, value), sinks = projections(5, 5), torch.randn(4).double()
    padded = [torch.nn.functional.pad(tensor, (0, 0, 0, 1)) for tensor in (key, value)]
    bias = torch.zeros(4, 5, 6).double()
    bias[..., -1] = sinks[:, None]
    expected = scaled_dot_product_attention(query, *padded, bias, enable_gqa=True)
    torch.testing.assert_close(hp_eager.attention(query, key, value, sinks=sinks), expected)


def test_gradients_stay_finite_where_a_query_sees_nothing():
    tensors = [tensor[..., :2].clone().requires_grad_() for tensor in projections(4, 2)]
    assert torch.autograd.gradcheck(lambda *leaves: hp_eager.attention(*leaves, causal=True), tensors)
