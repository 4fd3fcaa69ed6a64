"""The scale and the dtype that every back end gives attention."""

import math

import torch
from torch import Tensor


def attention_scale(query: Tensor, scale: float | None) -> float:
    return 1 / math.sqrt(query.shape[3]) if scale is None else scale


def attention_dtype(query: Tensor, key: Tensor, value: Tensor) -> torch.dtype:
    return torch.promote_types(torch.promote_types(query.dtype, key.dtype), value.dtype)
