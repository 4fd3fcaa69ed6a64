"""An operator joined to the matrix product beside it, so that the tensor between them need not be saved."""

from hp_ops._core.first_order import first_order_only
from hp_ops._ops.linear_cross_entropy.op import head_loss
from hp_ops._ops.linear_divergence.op import head_divergence
from hp_ops._ops.linear_log_probs.op import head_log_probs
from hp_ops._ops.sparse_attention.cost import listed_key_cost
from hp_ops._ops.swiglu.projected import glu_linear

__all__ = ["first_order_only", "glu_linear", "head_divergence", "head_log_probs", "head_loss", "listed_key_cost"]
