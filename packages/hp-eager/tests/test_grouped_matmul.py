import torch

import hp_eager


def test_each_run_of_rows_meets_its_own_weight():
    x, weight = torch.randn(7, 4), torch.randn(3, 4, 5)
    expected = torch.cat([x[:2] @ weight[0], x[2:6] @ weight[2], torch.zeros(1, 5)])
    torch.testing.assert_close(hp_eager.grouped_matmul(x, weight, torch.tensor([2, 0, 4])), expected)
