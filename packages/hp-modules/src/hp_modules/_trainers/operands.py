"""For trainers that hand a head's weight to a function of their own."""

from typing import cast

from torch import Tensor

from hp_modules._core.autocast import is_autocasting
from hp_modules._layers.loss.casts import autocast_weight


def held(parameter: Tensor | None) -> Tensor | None:
    """ZeRO-3 empties a parameter when its gathering ends. A view keeps the memory, which backward will read."""
    return parameter.view_as(parameter) if parameter is not None and hasattr(parameter, "ds_id") else parameter


def weight_for(hidden: Tensor, weight: Tensor) -> Tensor:
    """The weight as trainers multiply it: in autocast's dtype, or else in none wider than that of the hidden states."""
    if is_autocasting(hidden):
        weight = autocast_weight(weight)
    elif weight.element_size() > hidden.element_size():
        weight = weight.to(hidden.dtype)
    return cast(Tensor, held(weight))
