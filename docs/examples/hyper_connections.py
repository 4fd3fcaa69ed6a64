"""Give a pretrained model four residual streams (mHC), without changing its loss, and go on training it.

The streams start as copies of the embedding. Each branch reads a weighted mean of them and adds its whole result to
each, and a doubly stochastic matrix mixes them. So each equals the ordinary residual stream until training begins.
"""

from typing import Any

import torch
from continued_training import Rewired, train
from torch import Tensor, nn

import hp_ops

STREAMS = 4


class HyperConnection(nn.Module):
    def __init__(self, width: int, index: int) -> None:
        super().__init__()
        # Each branch favours another stream, or the streams would get equal gradients and never differ.
        shares = torch.full([STREAMS], 0.3 / (STREAMS - 1))
        shares[index % STREAMS] = 0.7
        self.bias = nn.Parameter(torch.cat([shares.logit(), torch.zeros(STREAMS), 4 * torch.eye(STREAMS).flatten()]))
        self.phi = nn.Parameter(torch.zeros(len(self.bias), STREAMS * width))
        self.alpha = nn.Parameter(torch.full([3], 0.01))

    def forward(self, streams: Tensor, branch: nn.Module, rotary: tuple[Tensor, Tensor]) -> Tensor:
        """streams is `[B, S, n, D]`, and so is the result."""
        h_in, h_post, h_res = hp_ops.mhc_pre(streams, self.phi, self.alpha, self.bias, sinkhorn_iters=20)
        return hp_ops.mhc_post(branch(h_in, rotary), streams.flatten(2), h_post, h_res, STREAMS).view(streams.shape)


class StreamsModel(Rewired):
    def __init__(self, pretrained: Any) -> None:
        super().__init__(pretrained)
        self.connections = nn.ModuleList(HyperConnection(self.width, index) for index in range(len(self.branches)))

    def hidden_states(self, embedded: Tensor, rotary: tuple[Tensor, Tensor]) -> Tensor:
        streams = embedded[:, :, None].repeat(1, 1, STREAMS, 1)
        for branch, connection in zip(self.branches, self.connections, strict=True):
            streams = connection(streams, branch, rotary)
        return streams.mean(2)


if __name__ == "__main__":
    train(StreamsModel, __doc__)
