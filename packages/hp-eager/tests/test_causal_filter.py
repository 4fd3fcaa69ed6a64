from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F

import hp_eager


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


@pytest.mark.parametrize(("length", "taps"), [(7, 4), (2, 4), (5, 1), (9, 6)])
@pytest.mark.parametrize("activation", [None, "silu"])
def test_is_torchs_depthwise_convolution_padded_on_the_left(length, taps, activation):
    x, weight, bias = randn(2, length, 5), randn(taps, 5), randn(5)
    expected = F.conv1d(F.pad(x.mT, (taps - 1, 0)), weight.T[:, None], bias, groups=5).mT
    actual = hp_eager.causal_conv1d(x, weight, bias, activation=activation)
    torch.testing.assert_close(actual, F.silu(expected) if activation else expected)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_packed_sequences_equal_separate_ones(dtype):
    x, weight, boundaries = randn(1, 9, 5), randn(4, 5), [0, 0, 1, 3, 3, 9, 9]
    separate = [hp_eager.causal_conv1d(x[:, start:end], weight) for start, end in pairwise(boundaries)]
    packed = hp_eager.causal_conv1d(x, weight, cu_seqlens=torch.tensor(boundaries, dtype=dtype))
    torch.testing.assert_close(packed, torch.cat(separate, 1))


def test_the_mask_zeroes_outputs_and_a_masked_token_still_feeds_the_next():
    x, weight = torch.tensor([1.0, 2.0, 3.0, 4.0]).view(4, 1, 1), torch.tensor([[100.0], [10.0], [1.0]])
    out = hp_eager.aggregate_hidden(x, weight, torch.tensor([[True, False, True, True]]))
    assert out.flatten().tolist() == [1, 0, 123, 234]


def test_aggregate_hidden_is_sequence_first():
    x, weight = randn(6, 2, 5), randn(3, 5)
    out = hp_eager.aggregate_hidden(x, weight, None)
    assert out.is_contiguous()
    torch.testing.assert_close(out[:, 1], hp_eager.causal_conv1d(x[None, :, 1], weight)[0])
