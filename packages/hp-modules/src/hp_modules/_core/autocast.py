"""Asking whether autocast is on, for any tensor that a model may be given."""

import torch
from torch import Tensor


def is_autocasting(tensor: Tensor) -> bool:
    """torch's own test raises for the meta device."""
    return not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)
