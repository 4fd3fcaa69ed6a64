"""The self-check's case is that of any head with labels."""

from hp_ops._ops.linear_log_probs.small_case import labelled_head

linear_cross_entropy = labelled_head
