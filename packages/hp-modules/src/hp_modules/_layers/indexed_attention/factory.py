"""The part of the `SparseAttention` factory that takes these layers and their decoder."""

from torch import nn

from hp_modules._core.factory import Context
from hp_modules._layers.indexed_attention.versions import is_indexed_decoder, is_indexed_layer


def is_indexed(module: nn.Module) -> bool:
    """An untested version is not claimed, so `fuse` offers it to `GQAAttention`, which keeps its indexer and masks."""
    return is_indexed_layer(module) or is_indexed_decoder(module)


def replace_indexed(module: nn.Module, context: Context) -> nn.Module:
    # These import Transformers, which a module that is claimed has loaded by now.
    from hp_modules._layers.indexed_attention import decoder, layer

    return (layer.replace_layer if is_indexed_layer(module) else decoder.replace_decoder)(module, context)
