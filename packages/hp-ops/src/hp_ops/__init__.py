"""Fused training operators. Each takes its hp_eager namesake's arguments, and `backend`."""

from hp_ops._core.operator import BackendChoice, explain_backend
from hp_ops._ops.rms_norm.op import rms_norm

__all__ = ["BackendChoice", "explain_backend", "rms_norm"]
