"""The product that `weighted_swiglu`'s backward writes for the experts, as a function that a check can call."""

from typing import Any

import torch
from torch import Tensor

from hp_ops._ops.swiglu.gating import Gating
from hp_ops._ops.swiglu.op import weighted_swiglu, weighted_swiglu_backward


def product_of_backward(x: Tensor, weights: Tensor, *, backend: str = "auto", **options: Any) -> Tensor | None:
    """x is `[..., 2I]` and weights `[...]`. The result equals `weighted_swiglu`'s, and has no gradient."""
    x, weights = x.detach(), weights.detach()
    out = weighted_swiglu(x, weights, **options, backend=backend)
    if backend == "eager":
        return out
    gating = Gating(**{"limit": None, "activation": "silu", **options})
    return weighted_swiglu_backward(torch.ones_like(out), x, weights, *gating, True, backend)[2]
