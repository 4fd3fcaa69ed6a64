"""Factors that keep a forward's gradients within fp16's range before the caller's loss scale is known.

They are as large as they can be with no product overflowing, and the backward divides them out in fp32. So whether
a gradient overflows or underflows depends on the loss scale alone, as `GradScaler` expects.
"""

import torch
from torch import Tensor

from hp_ops._ops.linear_log_probs.chunks import Head

_LARGEST = 2.0**15
_MAX_GAIN = 2.0**9


def is_used(head: Head) -> bool:
    return torch.float16 in (head.hidden.dtype, head.weight.dtype)


def logit_gain(weight: Tensor, size: float = 1.0) -> Tensor:
    """A scalar for the logits' gradient. A row of that sums to at most `2 * size`, which bounds d_hidden."""
    lowest, highest = torch.aminmax(weight.detach())
    return (_LARGEST / (2 * size) / torch.maximum(-lowest, highest).float()).clamp(max=_MAX_GAIN)


def feature_gains(hidden: Tensor, d_losses: Tensor) -> Tensor:
    """`[H]` factors for hidden, `[T, H]`, in the weight's gradient. d_losses is `[T]`, and 0 for an ignored token."""
    d_losses = d_losses[:, None].float()
    bounds = torch.where(d_losses != 0, hidden.detach() * d_losses, 0).abs_().sum(0).float()
    return torch.where(bounds > 1e-30, _LARGEST / _MAX_GAIN / bounds, 1)
