"""Whether the blocks of a decoder with sparse attention are still those whose code was accepted."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hp_modules._core.fusion import settings_of
from hp_modules._core.guards import accepts_mask_description, block_class, unwrapped
from hp_modules._layers.packing.decoder_call import DecoderSettings, decoder_settings
from hp_modules._layers.packing.settings import find_settings


@dataclass(frozen=True)
class SparseDecoderSettings(DecoderSettings):
    block_forwards: tuple[object, ...]


def sparse_decoder_settings(decoder: Any) -> SparseDecoderSettings:
    forwards = tuple(dict.fromkeys(block_class(block).forward for block in decoder.layers))
    return SparseDecoderSettings(**vars(decoder_settings(decoder)), block_forwards=forwards)


def take_descriptions(decoder: Any, kind: type, blocks: Sequence[Any] | None = None) -> bool:
    """Whether every block hands its mask, unseen by other code, to a fused layer whose settings are a `kind`.

    `blocks` are those that hold such a layer, if not all the decoder's do.
    """
    forwards = settings_of(decoder, SparseDecoderSettings).block_forwards
    return all(any(block_class(block).forward is forward for forward in forwards) for block in decoder.layers) and all(
        accepts_mask_description(block) and isinstance(find_settings(unwrapped(block).get_submodule("self_attn")), kind)
        for block in (decoder.layers if blocks is None else blocks)
    )
