import torch

import hp_eager

INDICES = torch.tensor([[0, 4], [4, 3], [4, 2], [1, 1]])


def test_sorted_indices_is_the_inverse_of_the_stable_sort():
    rows, sorted_indices = hp_eager.moe_token_permute(torch.arange(4.0)[:, None], INDICES)
    assert rows.flatten().tolist() == [0, 3, 3, 2, 1, 0, 1, 2]
    assert (sorted_indices.tolist(), sorted_indices.dtype) == ([0, 5, 6, 4, 7, 3, 1, 2], torch.int32)


def test_unpermute_sums_a_tokens_routes_only_with_probs():
    tokens, probs = torch.randn(4, 3), torch.rand(4, 2)
    rows, sorted_indices = hp_eager.moe_token_permute(tokens, INDICES)
    assert torch.equal(hp_eager.moe_token_unpermute(rows, sorted_indices), tokens.repeat_interleave(2, 0))
    times_expert = rows * INDICES.flatten().sort().values[:, None]
    expected = tokens * (probs * INDICES).sum(1, keepdim=True)
    torch.testing.assert_close(hp_eager.moe_token_unpermute(times_expert, sorted_indices, probs), expected)
