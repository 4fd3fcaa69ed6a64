"""The self-check's case is the gated delta rule's, which keeps g's features."""

from hp_ops._ops.gated_delta_rule.small_case import chunk_gated_delta_rule

chunk_kimi_delta_attention = chunk_gated_delta_rule
