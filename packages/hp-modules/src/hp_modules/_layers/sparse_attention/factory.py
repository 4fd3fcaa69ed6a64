"""The factory for DeepSeek-V4's attention layers and their decoder."""

from contextlib import suppress
from typing import Any

from torch import nn

from hp_modules._core.errors import LeftAlone, UnknownModule
from hp_modules._core.factory import Context, builtin
from hp_modules._core.fusion import replacement
from hp_modules._layers.sparse_attention import attention, compression
from hp_modules._recognition.classes import (
    is_one_of,
    require_known,
    require_same_arguments,
    require_stock_globals,
    transformers_classes,
)

_ATTENTION, _MODEL, _COMPRESSOR, _INDEXER, _SCORER, _QUERY_NORM = (
    transformers_classes(suffix, "deepseek_v4")[0]
    for suffix in ("Attention", "Model", "Compressor", "Indexer", "IndexerScorer", "UnweightedRMSNorm")
)


@builtin(
    claims=is_one_of([_ATTENTION, _MODEL]),
    named="(?!)",
    operators=["sparse_attention_with_sink", "compressed_causal_topk", "rms_norm", "rotary_mul"],
    targets=["SharedCompressedDSAAttention", "CompressedSparseAttention2"],
)
def SparseAttention(*, module: nn.Module, module_fqn: str = "", context: Context = None) -> nn.Module:
    """DeepSeek-V4's window, compressed entries and sinks, with no score matrix.

    It takes an attention layer, whose compressor and indexer are replaced with it, or the `DeepseekV4Model`, which
    then gives such layers their windows as indices and builds no dense mask.
    """
    if require_known(module, [_ATTENTION, _MODEL]) == _MODEL:
        require_stock_globals(module, ["create_sliding_window_causal_mask"])
        # This imports Transformers, which a model of its making has loaded by now.
        from hp_modules._layers.sparse_attention import decoder

        return decoder.replace_decoder(module, context)
    require_same_arguments(module, attention.forward)
    for name in ("apply_rotary_pos_emb", "eager_attention_forward"):  # Our forward does the work of both.
        require_stock_globals(module, [name])
    norm_type = _stock_type(module.get_submodule("q_b_norm"), _QUERY_NORM)
    fused = replacement(module, context, attention.forward, norm_type=norm_type, reads_samples=True)
    if module.compressor is not None:
        try:
            fused.compressor = _replace_compressor(module.compressor, context)
        except (LeftAlone, UnknownModule) as refusal:
            raise LeftAlone(f"its compressor is not the stock one: {refusal}") from refusal
    return fused


def _replace_compressor(compressor: Any, context: Context) -> nn.Module:
    require_known(compressor, [_COMPRESSOR])
    require_stock_globals(compressor, ["build_selection_mask"])
    fused = replacement(compressor, context, compression.compressor_forward, overrides=compression.compressor_globals)
    indexer = compressor.indexer
    if indexer is not None:
        require_known(indexer, [_INDEXER])
        require_stock_globals(indexer, ["select_compression_indices"])
        fused.indexer = replacement(
            indexer,
            context,
            compression.indexer_forward,
            overrides=compression.indexer_globals,
            scorer_type=_stock_type(indexer.scorer, _SCORER),
        )
    return fused


def _stock_type(child: nn.Module, known: str) -> type | None:
    """The class of a child whose work we may do ourselves, or None if the child must be called."""
    with suppress(LeftAlone, UnknownModule):
        require_known(child, [known])
        return type(child)
    return None
