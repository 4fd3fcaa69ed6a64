"""The code that we accept. We restate parts of it and rely on how it uses its helpers, so it must be what we tested."""

import functools
from typing import Any

from torch import nn

from hp_modules._core.errors import LeftAlone
from hp_modules._core.function_copy import used_globals
from hp_modules._core.guards import unwrapped
from hp_modules._recognition.source import fingerprint

# Each pair has the fingerprints of Transformers 5.27's `deepseek_v32` and `glm_moe_dsa`.
_LAYERS = ("bd4212a1bb3a8658", "c223d07b34a3d295")
_INDEXERS = ("ef56cfcaaac84129", "35769ddbd55d1e0d")
_DECODERS = ("3ecffd63b72695d2", "d69f336f3cc95fb3")
_BLOCKS = ("d27075ca2998c203", "4e06ef4b8c7cef28")
# These helpers count towards the fingerprint of any function that calls them.
_HELPERS = frozenset(
    {"build_attention_mask_from_topk", "build_selection_mask", "create_compression_mask"}
    | {"prepare_indexer_keys", "select_indexer_tokens", "select_topk_indices"}
)


def is_indexed_layer(module: Any) -> bool:
    """A layer that takes its selection from an earlier one has None for its indexer."""
    if "kv_b_proj" not in module._modules or not hasattr(module, "indexer"):
        return False
    kind, indexer = type(module), module.indexer
    return _version(kind.forward, getattr(kind, "expand_kv", None)) in _LAYERS and (
        indexer is None or _version(getattr(type(indexer), "forward", None)) in _INDEXERS
    )


def is_indexed_decoder(module: nn.Module) -> bool:
    blocks = module._modules.get("layers")
    return (
        isinstance(blocks, nn.ModuleList)
        and "create_compression_mask" in used_globals(type(module).forward)
        and _version(type(module).forward) in _DECODERS
        and all(_version(type(unwrapped(block)).forward) in _BLOCKS for block in blocks)
    )


def _version(*functions: Any) -> str | None:
    found = list(functions)
    for function in found:  # The list grows, so that the helpers' own helpers are found too.
        found += [helper for name, helper in used_globals(function).items() if name in _HELPERS and helper not in found]
    return _fingerprint(*found)


@functools.lru_cache(maxsize=64)
def _fingerprint(*functions: object) -> str | None:
    try:
        return None if None in functions else fingerprint(*functions)
    except LeftAlone:
        return None
