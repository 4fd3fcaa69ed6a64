"""Each hp operator's formula in plain torch: the reference that every kernel is tested against."""

from hp_eager._attention import attention
from hp_eager._attention_residuals import block_attention_residuals
from hp_eager._causal_filter import aggregate_hidden, causal_conv1d
from hp_eager._experts import moe_experts
from hp_eager._gated_delta_rule import chunk_gated_delta_rule, chunk_kimi_delta_attention
from hp_eager._gated_mean import gated_mean
from hp_eager._grouped_matmul import grouped_matmul
from hp_eager._indexer_kl_loss import indexer_kl_loss
from hp_eager._lightning_indexer import (
    compressed_candidate_topk,
    compressed_causal_candidates,
    compressed_causal_topk,
    compressed_causal_topk_and_candidates,
)
from hp_eager._linear_cross_entropy import linear_cross_entropy
from hp_eager._linear_divergence import linear_divergence
from hp_eager._linear_log_probs import linear_log_probs
from hp_eager._mamba import mamba_chunk_scan
from hp_eager._mhc_post import mhc_post
from hp_eager._mhc_pre import mhc_pre
from hp_eager._moe_routing import moe_token_permute, moe_token_unpermute
from hp_eager._rms_norm import gated_rms_norm, rms_norm
from hp_eager._rotary_mul import rotary_mul, rotary_mul_qk
from hp_eager._sinkhorn import sinkhorn
from hp_eager._sparse_attention import sparse_attention_with_sink
from hp_eager._swiglu import silu_mul, swiglu, weighted_swiglu

__all__ = [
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
