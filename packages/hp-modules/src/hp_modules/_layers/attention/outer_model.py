"""A model, such as Gemma 3's, that turns its caller's padding into square masks before it calls its decoder.

The decoder could not tell those masks from a caller's own, which positions never cut, so this model tells it.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from hp_modules._core.factory import Context
from hp_modules._core.forwards import by_name, call_stock
from hp_modules._core.fusion import replacement, settings_of
from hp_modules._core.guards import unwrapped
from hp_modules._layers.packing.decoder_call import PADDING, DecoderSettings, StepMask
from hp_modules._layers.packing.settings import find_settings
from hp_modules._recognition.attention import MASK, positional_names


@dataclass(frozen=True)
class OuterModelSettings:
    decoder: str  # the child
    arguments: tuple[str, ...]  # the names of the forward's positional arguments


def replace_outer_model(model: nn.Module, decoder: str, context: Context) -> nn.Module:
    settings = OuterModelSettings(decoder, positional_names(model))
    partly = "the model makes its decoder's masks as stock does, and only tells it of the padding"
    return replacement(model, context, _forward, partly=partly, settings=settings)


def _forward(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    settings = settings_of(model, OuterModelSettings)
    call, decoder = {**by_name(settings.arguments, args), **kwargs}, model._modules.get(settings.decoder)
    mask = call.get(MASK)
    is_padding = mask is None or (isinstance(mask, Tensor) and mask.dim() == 2)
    is_heard = decoder is not None and isinstance(find_settings(unwrapped(decoder)), DecoderSettings)
    if is_padding and is_heard and call.get("position_ids") is not None:
        kwargs[PADDING] = StepMask(mask)
    return call_stock(model, *args, **kwargs)
