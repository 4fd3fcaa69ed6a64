"""Structure-preserving replacement of a model's modules with fused ones."""

from hp_modules._apply import apply_plan, fuse
from hp_modules._factories.attention_residuals import AttentionResiduals
from hp_modules._factories.causal_lm_loss import CausalLMLoss
from hp_modules._factories.gated_delta_net import GatedDeltaNet
from hp_modules._factories.gqa_attention import GQAAttention
from hp_modules._factories.grouped_experts import GroupedExperts
from hp_modules._factories.hyper_connections import HyperConnections
from hp_modules._factories.rms_norm import RMSNorm
from hp_modules._factories.sparse_attention import SparseAttention
from hp_modules._factories.swiglu_mlp import SwiGLUMLP
from hp_modules._factories.triton_gdn import TritonGDN
from hp_modules._factory import module_replacement
from hp_modules._plan import load_plan
from hp_modules._targets import ImportNotAllowed

__all__ = [
    "AttentionResiduals",
    "CausalLMLoss",
    "GQAAttention",
    "GatedDeltaNet",
    "GroupedExperts",
    "HyperConnections",
    "ImportNotAllowed",
    "RMSNorm",
    "SparseAttention",
    "SwiGLUMLP",
    "TritonGDN",
    "apply_plan",
    "fuse",
    "load_plan",
    "module_replacement",
]
