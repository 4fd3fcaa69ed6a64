"""Structure-preserving replacement of a model's modules with fused ones."""

from hp_modules import _legacy_pickles, _stored  # noqa: F401  They make pickles of fused modules load and save.
from hp_modules._check.result import CheckResult
from hp_modules._check.run import check
from hp_modules._core.factory import module_replacement
from hp_modules._fuse import apply_plan, fuse
from hp_modules._layers.attention.factory import GQAAttention
from hp_modules._layers.attention_residuals import AttentionResiduals
from hp_modules._layers.delta_net.gated_delta_net import GatedDeltaNet
from hp_modules._layers.delta_net.triton_gdn import TritonGDN
from hp_modules._layers.gated_residuals.factory import GatedResiduals
from hp_modules._layers.grouped_experts import GroupedExperts
from hp_modules._layers.hyper_connections import HyperConnections
from hp_modules._layers.loss.factory import CausalLMLoss
from hp_modules._layers.mamba import Mamba2
from hp_modules._layers.rms_norm import RMSNorm
from hp_modules._layers.sparse_attention.factory import SparseAttention
from hp_modules._layers.swiglu_mlp import SwiGLUMLP
from hp_modules._on_load.loaders import fuse_on_load
from hp_modules._parallel.api import context_parallel
from hp_modules._plans.load import load_plan
from hp_modules._plans.targets import ImportNotAllowed
from hp_modules._unfuse import unfuse

__all__ = [
    "AttentionResiduals",
    "CausalLMLoss",
    "CheckResult",
    "GQAAttention",
    "GatedDeltaNet",
    "GatedResiduals",
    "GroupedExperts",
    "HyperConnections",
    "ImportNotAllowed",
    "Mamba2",
    "RMSNorm",
    "SparseAttention",
    "SwiGLUMLP",
    "TritonGDN",
    "apply_plan",
    "check",
    "context_parallel",
    "fuse",
    "fuse_on_load",
    "load_plan",
    "module_replacement",
    "unfuse",
]
