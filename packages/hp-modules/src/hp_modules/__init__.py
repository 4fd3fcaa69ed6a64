"""Structure-preserving replacement of a model's modules with fused ones."""

from hp_modules._apply import apply_plan, fuse
from hp_modules._factories.causal_lm_loss import CausalLMLoss
from hp_modules._factories.gqa_attention import GQAAttention
from hp_modules._factories.rms_norm import RMSNorm
from hp_modules._factories.swiglu_mlp import SwiGLUMLP
from hp_modules._factory import module_replacement
from hp_modules._plan import load_plan

__all__ = [
    "CausalLMLoss",
    "GQAAttention",
    "RMSNorm",
    "SwiGLUMLP",
    "apply_plan",
    "fuse",
    "load_plan",
    "module_replacement",
]
