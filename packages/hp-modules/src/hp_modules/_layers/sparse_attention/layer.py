"""Fusing DeepSeek-V4's attention layer, with its compressor and indexer."""

from contextlib import suppress
from typing import Any

from torch import nn

from hp_modules._core.dependencies import depend_on_code
from hp_modules._core.errors import LeftAlone
from hp_modules._core.factory import Context
from hp_modules._core.function_copy import names_in, unwrap, used_globals
from hp_modules._core.fusion import replacement
from hp_modules._layers.sparse_attention import attention, compression, indexer
from hp_modules._layers.sparse_attention.parts import replace_part
from hp_modules._layers.sparse_attention.split import SplitOverrides
from hp_modules._recognition.attention import interface_name, positional_names
from hp_modules._recognition.norms import unweighted_norm_eps
from hp_modules._recognition.versions import is_tested, require_tested

_ATTENTION_HELPERS = ("apply_rotary_pos_emb", "rotate_half", "eager_attention_forward", "repeat_kv")
_SELECTION_HELPERS = ("build_selection_mask", "select_compression_indices", "select_topk_indices")


def replace_layer(layer: Any, context: Context) -> nn.Module:
    require_tested("SparseAttention.compressed.attention", type(layer).forward, helpers=_ATTENTION_HELPERS)
    registry = interface_name(layer)
    if registry is None:
        raise LeftAlone("something else has replaced its registry of attention functions")
    norm_type, norm_eps = None, 0.0
    with suppress(LeftAlone):  # Any other norm is called.
        norm_eps, norm_type = unweighted_norm_eps(layer, "q_b_norm"), type(layer.q_b_norm)
    rotation = unwrap(used_globals(type(layer).forward)["apply_rotary_pos_emb"])
    overrides = attention.WindowOverrides(registry, "repeat_interleave" in names_in(rotation.__code__))
    takes_counts = "compression" in unwrap(type(layer).forward).__code__.co_consts
    settings = attention.WindowSettings(positional_names(layer)[1:], norm_type, norm_eps, takes_counts)
    fused = replacement(layer, context, attention.forward, overrides=overrides, settings=settings)
    if layer.compressor is not None:
        try:
            fused.compressor = replace_part(_replace_compressor, layer.compressor, context)
        except LeftAlone as refusal:
            raise LeftAlone(f"its compressor cannot be fused: {refusal}") from refusal
    return fused


def _replace_compressor(compressor: Any, context: Context) -> nn.Module:
    stock = type(compressor).forward
    require_tested("SparseAttention.compressed.compressor", stock, helpers=_SELECTION_HELPERS)
    settings = compression.CompressorSettings("build_selection_mask" not in used_globals(stock))
    overrides = (compression.overrides, _split_overrides(compressor))
    fused = replacement(compressor, context, compression.forward, overrides=overrides, settings=settings)
    if getattr(compressor, "indexer", None) is not None:
        fused.indexer = replace_part(_replace_indexer, compressor.indexer, context)
    return fused


def _replace_indexer(module: Any, context: Context) -> nn.Module:
    require_tested("SparseAttention.compressed.indexer", type(module).forward, helpers=_SELECTION_HELPERS)
    depend_on_code(module.scorer)
    kind = type(module.scorer)
    settings = indexer.IndexerSettings(kind if is_tested("SparseAttention.compressed.scorer", kind.forward) else None)
    overrides = (indexer.overrides, _split_overrides(module))
    return replacement(module, context, indexer.forward, overrides=overrides, settings=settings)


def _split_overrides(part: nn.Module) -> SplitOverrides:
    return SplitOverrides(used_globals(type(part).forward).get("compress_kv"))
