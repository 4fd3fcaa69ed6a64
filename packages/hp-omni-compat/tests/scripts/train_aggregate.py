"""Learns a filter, as code written for Omni would: it knows nothing of hp."""

import omni_training_custom_ops  # noqa: F401
import torch


class Aggregate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, weight, mask):
        ctx.save_for_backward(hidden, weight, mask)
        return torch.ops.custom.npu_aggregate_hidden(hidden, weight, mask=mask)

    @staticmethod
    def backward(ctx, gradient):
        hidden, weight, mask = ctx.saved_tensors
        return *torch.ops.custom.npu_aggregate_hidden_grad(gradient.contiguous(), hidden, weight, mask=mask), None


if __name__ == "__main__":
    torch.manual_seed(0)
    hidden, mask = torch.randn(32, 2, 384).bfloat16(), torch.rand(2, 32) > 0.2
    target = (0.5 * hidden + 2 * torch.cat([0 * hidden[:2], hidden[:-2]])) * mask.T[:, :, None]
    weight = torch.zeros(3, 384, requires_grad=True)
    for _ in range(40):
        loss = (Aggregate.apply(hidden, weight.bfloat16(), mask) - target).float().square().sum() / 64
        weight.data -= 0.3 * torch.autograd.grad(loss, weight)[0]
    print(*weight.mean(1).tolist())
