"""Omni's `torch.ops.custom.*` in both directions: as a back end of hp-ops, and computed by hp-ops in Omni's absence."""

from hp_omni_compat._backend.scalar_sink import npu_sparse_attention_with_scalar_sink
from hp_omni_compat._library import install

__all__ = ["install", "npu_sparse_attention_with_scalar_sink"]
