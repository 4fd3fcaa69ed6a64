"""What a fused decoder and the fused layers inside it know of each other."""

from dataclasses import dataclass, field

from torch import nn

from hp_modules._core.fusion import fusion_of, is_in_effect


@dataclass(frozen=True)
class MixerSettings:
    """The base of the settings of a fused layer that mixes tokens in a way that no attention mask controls."""

    reads_samples: bool = field(default=True, kw_only=True)  # It takes the decoder's `Samples` by keyword.


def find_settings(module: nn.Module) -> object:
    """The record that the module's factory gave it, or None if the module would now run its stock forward."""
    return fusion_of(module).settings if is_in_effect(module) else None
