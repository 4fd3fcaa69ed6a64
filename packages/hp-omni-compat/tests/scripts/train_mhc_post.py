"""Learns how four streams mix, as code written for Omni would: it knows nothing of hp."""

import omni_training_custom_ops  # noqa: F401
import torch


class Post(torch.autograd.Function):
    @staticmethod
    def forward(ctx, *inputs):
        ctx.save_for_backward(*inputs)
        return torch.ops.custom.npu_ai_infra_manifold_constrained_hyper_connection_post(*inputs)

    @staticmethod
    def backward(ctx, gradient):
        return torch.ops.custom.npu_ai_infra_mhc_post_grad(gradient.contiguous(), *ctx.saved_tensors)


if __name__ == "__main__":
    torch.manual_seed(0)
    streams, block = torch.randn(1, 2, 4, 384).bfloat16(), torch.randn(1, 2, 384).bfloat16()
    target = streams.roll(1, 2) + 0.5 * block[:, :, None]
    h_res, h_post = torch.zeros(4, 4, requires_grad=True), torch.zeros(4, requires_grad=True)
    for _ in range(20):
        out = Post.apply(streams, h_res.repeat(1, 2, 1, 1), block, h_post.repeat(1, 2, 1))
        gradients = torch.autograd.grad((out - target).float().square().mean(), [h_res, h_post])
        h_res.data -= gradients[0]
        h_post.data -= gradients[1]
    print(*h_res.flatten().tolist(), *h_post.tolist())
