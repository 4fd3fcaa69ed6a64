"""Recognising the activation of a gated module."""

from torch import nn

from hp_modules._core.errors import LeftAlone
from hp_modules._recognition.classes import qualified_name

_SILU = ("torch.nn.modules.activation.SiLU", "transformers.activations.SiLUActivation")


def require_silu(module: nn.Module) -> type:
    """The class of the module's `act_fn`, provided that it is SiLU."""
    activation = type(module.act_fn)
    if qualified_name(activation) not in _SILU:
        raise LeftAlone(f"its activation is {activation.__name__}, not SiLU")
    return activation
