import torch

from hp_eager import sinkhorn


def test_one_iteration_is_a_row_softmax_and_a_column_step():
    logits = torch.tensor([[1.0, 3.0], [1.0, 1.0]]).log()
    # The softmax gives [[1/4, 3/4], [1/2, 1/2]]; eps joins each entry, and then each column's sum.
    expected = torch.tensor([[0.5 / 1.5, 1.0 / 2.0], [0.75 / 1.5, 0.75 / 2.0]])
    torch.testing.assert_close(sinkhorn(logits, iters=1, eps=0.25), expected)


def test_converges_to_the_doubly_stochastic_scaling():
    """That scaling is unique: its logarithm differs from the logits by a row term and a column term."""
    logits = torch.randn(6, 4, 4, dtype=torch.float64)
    matrix = sinkhorn(logits, iters=300, eps=0.0)
    for axis in (-1, -2):
        torch.testing.assert_close(matrix.sum(axis), torch.ones_like(matrix[:, 0]))
    shift = matrix.log() - logits
    torch.testing.assert_close(shift, shift[:, :, :1] + shift[:, :1, :] - shift[:, :1, :1])


def test_ends_on_columns():
    matrix = sinkhorn(4 * torch.randn(6, 4, 4), iters=2, eps=0.0)
    torch.testing.assert_close(matrix.sum(-2), torch.ones(6, 4))
    assert (matrix.sum(-1) - 1).abs().max() > 0.1


def test_half_precision_is_rounded_once():
    logits = torch.randn(6, 4, 4).bfloat16()
    assert torch.equal(sinkhorn(logits), sinkhorn(logits.float()).bfloat16())
