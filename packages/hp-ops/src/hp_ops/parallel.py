"""Context parallelism: differentiable exchanges among the ranks of a process group, and the operators built on them."""

from hp_ops._parallel.attention import attention
from hp_ops._parallel.convolution import causal_conv1d
from hp_ops._parallel.delta_rule import chunk_gated_delta_rule, chunk_kimi_delta_attention
from hp_ops._parallel.exchanges import all_gather, all_reduce, all_to_all, halo

__all__ = [
    "all_gather",
    "all_reduce",
    "all_to_all",
    "attention",
    "causal_conv1d",
    "chunk_gated_delta_rule",
    "chunk_kimi_delta_attention",
    "halo",
]
