"""Activation checkpointing for a decoder layer whose fused forward restates the stock one."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from hp_modules._core.fusion import settings_of


@dataclass(frozen=True)
class LayerSettings:
    checkpoints: bool  # the forward that ours replaces does the layer's activation checkpointing


def layer_settings(layer: nn.Module) -> LayerSettings:
    # Transformers checkpoints a layer inside the forward that ours replaces; older releases did so in `__call__`.
    checkpoints = type(layer).__call__ is nn.Module.__call__ and hasattr(type(layer).forward, "__wrapped__")
    return LayerSettings(checkpoints and hasattr(layer, "gradient_checkpointing"))


def recomputes(layer: Any) -> bool:
    """Whether our forward must checkpoint this call."""
    is_ours = settings_of(layer, LayerSettings).checkpoints
    return bool(is_ours and layer.gradient_checkpointing and layer.training and torch.is_grad_enabled())
