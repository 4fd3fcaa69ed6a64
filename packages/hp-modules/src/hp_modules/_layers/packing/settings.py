"""What a fused decoder and the fused layers inside it know of each other."""

from dataclasses import dataclass, field

from torch import nn

from hp_modules._core.fusion import find_fusion


@dataclass(frozen=True)
class MixerSettings:
    """The base of the settings of a fused layer that mixes tokens in a way that no attention mask controls."""

    reads_samples: bool = field(default=True, kw_only=True)  # It takes the decoder's `Samples` by keyword.


def find_settings(module: nn.Module) -> object:
    """The record that the module's factory gave it, or None if the module is not fused."""
    fusion = find_fusion(module)
    return None if fusion is None else fusion.settings
