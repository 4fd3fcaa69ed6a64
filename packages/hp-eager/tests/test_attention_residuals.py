import pytest
import torch
import torch.nn.functional as F

import hp_eager


@pytest.mark.parametrize("normalize_values", [False, True])
def test_is_torchs_attention_with_one_query_over_the_blocks(normalize_values):
    blocks = 3 * torch.randn(5, 4, 8, dtype=torch.float64)
    projection, norm_weight = torch.randn(2, 8, dtype=torch.float64)
    keys = F.rms_norm(blocks, [8], norm_weight, 0.1)
    values = F.rms_norm(blocks, [8], None, 0.1) if normalize_values else blocks
    expected = F.scaled_dot_product_attention(projection.expand(5, 1, 8), keys, values, scale=1.0)[:, 0]
    actual = hp_eager.block_attention_residuals(
        blocks[:, -1], blocks[:, :-1], projection, norm_weight, norm_eps=0.1, normalize_values=normalize_values
    )
    torch.testing.assert_close(actual, expected)


def test_without_history_it_is_the_prefix():
    prefix, weight = torch.randn(3, 8), torch.randn(8)
    out = hp_eager.block_attention_residuals(prefix, torch.empty(3, 0, 8), weight[None], weight, norm_eps=1e-6)
    assert torch.equal(out, prefix)


@pytest.mark.parametrize(
    ("history_dtype", "expected"),
    [(torch.bfloat16, torch.bfloat16), (torch.float16, torch.float32), (torch.float32, torch.float32)],
)
def test_the_weights_do_not_promote_the_result(history_dtype, expected):
    prefix, history, weight = torch.randn(3, 8).bfloat16(), torch.randn(3, 2, 8).to(history_dtype), torch.randn(8)
    assert hp_eager.block_attention_residuals(prefix, history, weight, weight, norm_eps=1e-6).dtype == expected
