from functools import partial

from hp_ops._ops.linear_cross_entropy import passes
from hp_ops._ops.linear_log_probs.triton_backend import refuse_linear_log_probs, scale, softmax

refuse_linear_cross_entropy = refuse_linear_log_probs
linear_cross_entropy_forward = partial(passes.forward, softmax, scale)
linear_cross_entropy_backward = partial(passes.backward, scale)
