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


@pytest.mark.parametrize("masked", [False, True])
def test_a_window_and_a_ratio_are_masks_of_dense_attention(masked):
    """Seven queries follow four cached tokens, of which the window's rows keep two."""
    query, tokens, entries = (torch.randn(2, heads, rows, 8).double() for heads, rows in ((3, 7), (1, 9), (1, 4)))
    position, shown = torch.arange(4, 11)[:, None], torch.rand(2, 7, 4) < (0.6 if masked else 1)
    shown[..., -1] = True
    distance = position - torch.arange(2, 11)
    near = (distance >= 0) & (distance < 4) & shown.gather(2, (3 - distance).clamp(0, 3).expand(2, -1, -1))
    complete = (3 * torch.arange(4) + 2 <= position).expand(2, -1, -1)
    keys, mask = torch.cat((tokens, entries), 2).expand(-1, 3, -1, -1), torch.cat((near, complete), 2)[:, None]
    expected = scaled_dot_product_attention(query, keys, keys[..., :5], mask, scale=0.4).transpose(1, 2)
    actual = sparse_attention_with_sink(
        query, entries, None, None, 0.4, window_key_value=tokens, window_size=4, window_mask=shown if masked else None,
        compress_ratio=3, query_offset=4, value_width=5,
    )  # fmt: skip
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(("listed", "share"), [([0, -1], 1 / 4), ([0, 0], 2 / 5), ([-1, -5], 0.0)])
def test_worked_example(listed, share):
    """The key's logit is 2 after scaling, and the sink, which is not scaled, weighs three times as much."""
    query, key_value, sinks = torch.ones(1, 1, 1, 1), torch.full((1, 1, 1, 1), 4.0), torch.tensor([2 + math.log(3)])
    out = sparse_attention_with_sink(query, key_value, torch.tensor([[listed]]), sinks, 0.5)
    assert out.item() == pytest.approx(4 * share)
