"""The code that we accept. We restate parts of it and rely on how it uses its helpers, so it must be what we tested."""

from typing import Any

from torch import nn

from hp_modules._core.function_copy import signature_of, used_globals
from hp_modules._core.guards import block_class
from hp_modules._recognition.versions import is_tested, require_tested

_HELPERS = (
    *("build_attention_mask_from_topk", "build_selection_mask", "prepare_indexer_keys", "select_indexer_tokens"),
    *("select_topk_indices", "create_compression_mask", "create_causal_mask", "causal_mask_function"),
    *("prepare_compression_groups", "select_compression_indices"),
)
_INDEXER = "SparseAttention.indexed.indexer"


def is_indexed_layer(module: Any) -> bool:
    kind = type(module)
    methods = [getattr(kind, name) for name in ("forward", "expand_kv") if hasattr(kind, name)]
    return (
        _may_be_layer(module)
        and is_tested("SparseAttention.indexed.attention", *methods, helpers=_HELPERS)
        and (
            module.indexer is None
            or is_tested(_INDEXER, getattr(type(module.indexer), "forward", None), helpers=_HELPERS)
        )
    )


def require_tested_indexer(indexer: nn.Module) -> None:
    require_tested(_INDEXER, type(indexer).forward, helpers=_HELPERS)


def is_indexed_decoder(module: nn.Module) -> bool:
    """A decoder that has windowed layers too is `GQAAttention`'s, which keeps packed samples apart in their masks."""
    blocks = module._modules.get("layers")
    return (
        isinstance(blocks, nn.ModuleList)
        and "create_sliding_window_causal_mask" not in (names := used_globals(type(module).forward))
        # A hybrid model that is cut to its first layers has only delta nets, which must still be told of samples.
        and ("create_compression_mask" in names or any(map(_may_be_layer, blocks.modules())))
        and is_tested("SparseAttention.indexed.decoder", type(module).forward, helpers=_HELPERS)
        and all(
            is_tested("SparseAttention.indexed.block", kind.forward)
            for kind in dict.fromkeys(block_class(block) for block in blocks)
        )
    )


def _may_be_layer(module: Any) -> bool:
    """A layer that takes its selection from an earlier one has None for its indexer."""
    if "o_proj" not in module._modules or not hasattr(module, "indexer"):
        return False
    return module.indexer is not None or "prev_topk_indices" in signature_of(type(module).forward).parameters
