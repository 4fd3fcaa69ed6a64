from functools import partial

from hp_ops._ops.linear_cross_entropy import passes
from hp_ops._ops.linear_log_probs.torch_backend import scale, softmax

linear_cross_entropy_forward = partial(passes.forward, softmax, scale)
linear_cross_entropy_backward = partial(passes.backward, scale)
