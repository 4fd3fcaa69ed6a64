import math

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from hp_eager import sparse_attention_with_sink


def test_it_is_dense_attention_with_a_zero_key_for_the_sink():
    query, key_value, sinks = (
        torch.randn(2, 3, 5, 8).double(),
        torch.randn(2, 1, 7, 8).double(),
        torch.randn(3).double(),
    )
    indices = torch.randint(-3, 7, (2, 5, 6))
    indices[0, 0] = -1
    times_listed = (indices[..., None] == torch.arange(7)).sum(2).double()
    bias = torch.cat((times_listed.log()[:, None].expand(-1, 3, -1, -1), sinks[:, None, None].expand(2, 3, 5, 1)), -1)
    keys = torch.cat((key_value, torch.zeros(2, 1, 1, 8)), 2).expand(-1, 3, -1, -1)
    expected = scaled_dot_product_attention(query, keys, keys, bias, scale=0.4).transpose(1, 2)
    torch.testing.assert_close(sparse_attention_with_sink(query, key_value, indices, sinks, 0.4), expected)


@pytest.mark.parametrize(("listed", "share"), [([0, -1], 1 / 4), ([0, 0], 2 / 5), ([-1, -5], 0.0)])
def test_worked_example(listed, share):
    """The key's logit is 2 after scaling, and the sink, which is not scaled, weighs three times as much."""
    query, key_value, sinks = torch.ones(1, 1, 1, 1), torch.full((1, 1, 1, 1), 4.0), torch.tensor([2 + math.log(3)])
    out = sparse_attention_with_sink(query, key_value, torch.tensor([[listed]]), sinks, 0.5)
    assert out.item() == pytest.approx(4 * share)
