"""`npu_fusion_attention` and its backward as two calls, for sinks that the kernel itself cannot take."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from hp_ops._core.vendor import npu
from hp_ops._ops.attention.platform_kernel import Operands


def from_layout(tensor: Tensor, layout: str) -> Tensor:
    """From `layout` to `[B, N, S, D]`."""
    return tensor if layout == "BNSD" else (tensor[None] if layout == "TND" else tensor).transpose(1, 2)


def in_layout(tensor: Tensor, layout: str) -> Tensor:
    """From `[B, N, S, D]` to a contiguous tensor in `layout`."""
    ordered = tensor if layout == "BNSD" else tensor.transpose(1, 2)
    return (ordered.squeeze(0) if layout == "TND" else ordered).contiguous()


@dataclass(frozen=True)
class FusionAttention:
    """Its rule is `atten_mask`. `options` are the keywords that the forward and the backward spell alike."""

    layout: str
    scale: float
    options: dict[str, Any]

    def forward(self, operands: Operands, rule: Tensor | None) -> tuple[Tensor, tuple[Tensor, ...]]:
        out, peaks, sums, *_ = npu().npu_fusion_attention(
            *[in_layout(tensor, self.layout) for tensor in operands], operands[0].shape[1], self.layout,
            atten_mask=rule, scale=self.scale, **self.options,
        )  # fmt: skip
        return from_layout(out, self.layout), (peaks, sums)

    def log_sums(self, statistics: tuple[Tensor, ...]) -> Tensor:
        peaks, sums = statistics
        log_sums = peaks[..., 0] + sums[..., 0].log()
        if self.layout != "TND":
            return log_sums
        # The shape is `[T, N]`, but each sequence lies in memory as `[N, length]`. `softmax_layout` should change
        # that, and a 950 on CANN 9.0 ignores it.
        heads = log_sums.shape[1]
        sizes = [heads * (end - start) for start, end in pairwise([0, *self.options["actual_seq_qlen"]])]
        return torch.cat([block.view(1, heads, -1) for block in log_sums.flatten().split_with_sizes(sizes)], 2)

    def backward(
        self, d_out: Tensor, operands: Operands, rule: Tensor | None, out: Tensor, statistics: tuple[Tensor, ...]
    ) -> Operands:
        d_query, d_key, d_value, *_ = npu().npu_fusion_attention_grad(
            *[in_layout(tensor, self.layout) for tensor in (*operands, d_out)], out.shape[1], self.layout,
            atten_mask=rule, softmax_max=statistics[0], softmax_sum=statistics[1],
            attention_in=in_layout(out, self.layout), scale_value=self.scale, **self.options,
        )  # fmt: skip
        return from_layout(d_query, self.layout), from_layout(d_key, self.layout), from_layout(d_value, self.layout)
