"""Fused training operators. Each takes its hp_eager namesake's arguments, and `backend`."""

from hp_ops._core.operator import BackendChoice, explain_backend
from hp_ops._ops.attention.op import attention
from hp_ops._ops.attention_residuals.op import block_attention_residuals
from hp_ops._ops.causal_filter.op import aggregate_hidden, causal_conv1d
from hp_ops._ops.experts.op import moe_experts
from hp_ops._ops.gated_delta_rule.op import chunk_gated_delta_rule
from hp_ops._ops.gated_mean.op import gated_mean
from hp_ops._ops.grouped_matmul.op import grouped_matmul
from hp_ops._ops.indexer_kl_loss.op import indexer_kl_loss
from hp_ops._ops.kimi_delta_attention.op import chunk_kimi_delta_attention
from hp_ops._ops.lightning_indexer.op import (
    compressed_candidate_topk,
    compressed_causal_candidates,
    compressed_causal_topk,
    compressed_causal_topk_and_candidates,
)
from hp_ops._ops.linear_cross_entropy.op import linear_cross_entropy
from hp_ops._ops.linear_divergence.op import linear_divergence
from hp_ops._ops.linear_log_probs.op import linear_log_probs
from hp_ops._ops.mamba_scan.op import mamba_chunk_scan
from hp_ops._ops.mhc_post.op import mhc_post
from hp_ops._ops.mhc_pre.op import mhc_pre
from hp_ops._ops.moe_routing.op import moe_token_permute, moe_token_unpermute
from hp_ops._ops.rms_norm.op import gated_rms_norm, rms_norm
from hp_ops._ops.rotary_mul.op import rotary_mul, rotary_mul_qk
from hp_ops._ops.sinkhorn.op import sinkhorn
from hp_ops._ops.sparse_attention.op import sparse_attention_with_sink
from hp_ops._ops.swiglu.op import silu_mul, swiglu, weighted_swiglu

__all__ = [
    "BackendChoice",
    "aggregate_hidden",
    "attention",
    "block_attention_residuals",
    "causal_conv1d",
    "chunk_gated_delta_rule",
    "chunk_kimi_delta_attention",
    "compressed_candidate_topk",
    "compressed_causal_candidates",
    "compressed_causal_topk",
    "compressed_causal_topk_and_candidates",
    "explain_backend",
    "gated_mean",
    "gated_rms_norm",
    "grouped_matmul",
    "indexer_kl_loss",
    "linear_cross_entropy",
    "linear_divergence",
    "linear_log_probs",
    "mamba_chunk_scan",
    "mhc_post",
    "mhc_pre",
    "moe_experts",
    "moe_token_permute",
    "moe_token_unpermute",
    "rms_norm",
    "rotary_mul",
    "rotary_mul_qk",
    "silu_mul",
    "sinkhorn",
    "sparse_attention_with_sink",
    "swiglu",
    "weighted_swiglu",
]
