"""Fused training operators. Each takes its hp_eager namesake's arguments, and `backend`."""

from hp_ops._core.operator import BackendChoice, explain_backend
from hp_ops._ops.linear_cross_entropy.op import linear_cross_entropy
from hp_ops._ops.rms_norm.op import gated_rms_norm, rms_norm
from hp_ops._ops.rotary_mul.op import rotary_mul
from hp_ops._ops.swiglu.op import silu_mul, swiglu

__all__ = [
    "BackendChoice",
    "explain_backend",
    "gated_rms_norm",
    "linear_cross_entropy",
    "rms_norm",
    "rotary_mul",
    "silu_mul",
    "swiglu",
]
