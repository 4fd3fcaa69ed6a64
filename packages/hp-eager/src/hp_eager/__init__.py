"""Each hp operator's formula in plain torch: the reference that every kernel is tested against."""

from hp_eager._linear_cross_entropy import linear_cross_entropy
from hp_eager._rms_norm import gated_rms_norm, rms_norm
from hp_eager._rotary_mul import rotary_mul
from hp_eager._swiglu import silu_mul, swiglu

__all__ = ["gated_rms_norm", "linear_cross_entropy", "rms_norm", "rotary_mul", "silu_mul", "swiglu"]
