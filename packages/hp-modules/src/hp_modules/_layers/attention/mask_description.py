from typing import NamedTuple

import torch
from torch import Tensor

from hp_eager.packing import sequence_numbers


class MaskDescription(NamedTuple):
    """What a decoder hands its fused layers in place of a `[B, 1, S, S]` causal mask.

    It is a tuple because checkpointing, FSDP and Accelerate all know how to carry those.
    """

    tokens: Tensor | None  # [B, 1, 1, S]: False for padding
    cu_seqlens: Tensor | None  # of the samples, on the host, with the batch's rows joined end to end
    window: int | None

    def dense(self, query: Tensor) -> Tensor:
        """The `[B, 1, S, S]` mask that this describes, for a call that has to go to Transformers' attention."""
        rows, _, length, _ = query.shape
        visible = torch.ones(length, length, dtype=torch.bool, device=query.device).tril()
        if self.window is not None:
            visible = visible.triu(1 - self.window)
        if self.tokens is not None:
            visible = visible & self.tokens
        if self.cu_seqlens is not None:
            sample = sequence_numbers(self.cu_seqlens.to(query.device), rows * length).view(rows, 1, length, 1)
            visible = visible & (sample == sample.mT)
        return visible.expand(rows, 1, length, length)
