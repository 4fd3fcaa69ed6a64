import torch
from torch.distributions import Categorical, kl_divergence

from hp_eager import indexer_kl_loss


def test_it_is_torchs_kl_divergence_row_by_row_with_the_teacher_detached():
    shapes = [(2, 3, 2, 4), (2, 6, 4), (2, 3, 2), (2, 5, 3, 7), (2, 6, 7), (5,)]
    tensors = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    index_query, index_key, merge_weight, query, key, sinks = tensors
    indices = torch.tensor([[[-1, -1, -1], [4, -1, 0], [1, 2, 5]], [[3, -1, -1], [-1, 0, 2], [5, 1, 1]]])
    expected = 0
    for sample, token in (indices >= 0).any(-1).nonzero().tolist():
        listed = [index for index in indices[sample, token].tolist() if index >= 0]
        terms = (0.3 * query[sample, :, token] @ key[sample, listed].T).exp()
        mass = (terms / (terms.sum(1) + sinks.exp())[:, None]).sum(0).detach()
        scores = merge_weight[sample, token] @ (index_query[sample, token] @ index_key[sample, listed].T).relu()
        expected += 0.7 / 6 * kl_divergence(Categorical(probs=mass), Categorical(logits=scores))

    loss = indexer_kl_loss(*tensors[:5], indices, sinks, attention_scale=0.3, loss_coeff=0.7, query_chunk_size=2)
    torch.testing.assert_close(loss, expected)
    gradients = torch.autograd.grad(loss, tensors, allow_unused=True)
    torch.testing.assert_close(gradients[:3], torch.autograd.grad(expected, tensors[:3]))
    assert gradients[3:] == (None, None, None)
