"""Give a pretrained model block attention residuals, without changing its loss, and go on training it.

With a query of zeros, a mixer returns the mean of the blocks. That is the ordinary residual stream over their number,
and the norm that follows removes the factor. The model is plain torch: `hp_modules.fuse` finds the mixers itself.
"""

import math
from typing import Any

import torch
from continued_training import Rewired, train
from torch import Tensor, nn

BLOCKS = 8


class Mixer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.query = nn.RMSNorm(width, eps=1e-6), nn.Parameter(torch.zeros(width))

    def forward(self, running: Tensor, finished: list[Tensor]) -> Tensor:
        """Each block is `[B, S, D]`, and so is the result."""
        blocks = torch.stack([*finished, running])
        return ((self.norm(blocks) @ self.query).softmax(0)[..., None] * blocks).sum(0)


class BlocksModel(Rewired):
    def __init__(self, pretrained: Any) -> None:
        super().__init__(pretrained)
        self.block_size = math.ceil(len(self.branches) / BLOCKS)
        self.mixers = nn.ModuleList(Mixer(self.width) for _ in self.branches)
        norms: list[Any] = [*(branch.norm for branch in self.branches), self.norm]
        for index, norm in enumerate(norms):  # A norm ignores its input's scale only if its epsilon follows.
            norm.variance_epsilon /= (1 + math.ceil(index / self.block_size)) ** 2

    def hidden_states(self, embedded: Tensor, rotary: tuple[Tensor, Tensor]) -> Tensor:
        finished: list[Tensor] = []
        running = mixed = embedded
        for index, (branch, mixer) in enumerate(zip(self.branches, self.mixers, strict=True)):
            if index % self.block_size == 0:
                finished, running = [*finished, running], branch(mixed, rotary)
            else:
                running = running + branch(mixed, rotary)
            mixed = mixer(running, finished)
        return mixed


if __name__ == "__main__":
    train(BlocksModel, __doc__)
