"""The factory for DeepSeek-V4's and DeepSeek-V3.2's attention layers and their decoders."""

from contextlib import suppress
from typing import Any

from torch import nn

from hp_modules._core.errors import LeftAlone
from hp_modules._core.factory import Context, builtin
from hp_modules._core.fusion import replacement
from hp_modules._core.guards import unwrapped
from hp_modules._layers.hyper_connections import LAYER
from hp_modules._layers.indexed_attention.factory import is_indexed, replace_indexed
from hp_modules._layers.sparse_attention import attention, compression
from hp_modules._recognition.attention import may_be_decoder
from hp_modules._recognition.norms import unweighted_norm_eps
from hp_modules._recognition.structure import weight_shapes
from hp_modules._recognition.versions import require_tested

# The fingerprints of the code in Transformers 5.27 that we restate, or whose use of a helper we rely on.
_ATTENTION, _DECODER = "83080e5e6d904aa1", "3d1fc6a37368776d"
_COMPRESSOR, _INDEXER, _SCORER = "53b0eeded43b119e", "dee700d1eda9a3c8", "6e652e8d1b8338f4"
_ATTENTION_HELPERS = {
    "apply_rotary_pos_emb": "9831e459a4ee695f",
    "rotate_half": "70edd0351040f776",
    "eager_attention_forward": "04b5f7dd075bab85",
    "repeat_kv": "6c9f7687bd478bf0",
}
_SELECTION_HELPERS = {
    "build_selection_mask": "9c2e3758f1f44dcc",
    "select_compression_indices": "0a1ec5e93a70c45b",
    "select_topk_indices": "d63befd2aaddbff7",
}
_MASK_HELPERS = {"create_sliding_window_causal_mask": "469a5c7fcf16bf6b", "create_compression_mask": "1a012918571b51e2"}


def _may_be_attention(module: nn.Module) -> bool:
    return {"q_b_norm", "kv_proj", "o_a_proj"} <= module._modules.keys() and "sinks" in weight_shapes(module)


def _is_tested_decoder(module: Any) -> bool:
    """Any other version is left to `GQAAttention`, which keeps its masks dense and still looks after packed samples."""
    if "hc_head" not in module._modules or not may_be_decoder(module):
        return False
    try:
        require_tested(type(module).forward, [_DECODER], _MASK_HELPERS)
        for kind in {type(unwrapped(block)) for block in module.layers}:
            require_tested(kind.forward, [LAYER])
    except LeftAlone:
        return False
    return True


@builtin(
    claims=lambda module: _may_be_attention(module) or _is_tested_decoder(module) or is_indexed(module),
    named="(DeepseekV4|DeepseekV32|GlmMoeDsa)(Attention|Model)$",
    operators=[
        "sparse_attention_with_sink",
        "compressed_causal_topk",
        "rms_norm",
        "rotary_mul",
        "rotary_mul_qk",
        "attention",
    ],
    targets=["SharedCompressedDSAAttention", "CompressedSparseAttention2", "replace_deepseek_v32_dsa_attention"],
)
def SparseAttention(*, module: nn.Module, module_fqn: str = "", context: Context = None) -> nn.Module:
    """DeepSeek-V4's window, compressed entries and sinks, with no score matrix.

    It takes an attention layer, whose compressor and indexer are replaced with it, or the `DeepseekV4Model`, which
    then gives such layers their windows as indices and builds no dense mask. It also takes the layers and the decoder
    of DeepSeek-V3.2, whose indexer picks single tokens.
    """
    if is_indexed(module):
        return replace_indexed(module, context)
    if not _may_be_attention(module):
        # This imports Transformers, which a model of its making has loaded by now.
        from hp_modules._layers.sparse_attention import decoder

        return decoder.replace_decoder(module, context)
    require_tested(type(module).forward, [_ATTENTION], _ATTENTION_HELPERS)
    norm_type, norm_eps = None, None
    with suppress(LeftAlone):  # Any other norm is called.
        norm_eps, norm_type = unweighted_norm_eps(module, "q_b_norm"), type(module.q_b_norm)
    fused = replacement(module, context, attention.forward, norm_type=norm_type, norm_eps=norm_eps, reads_samples=True)
    if module.compressor is not None:
        try:
            fused.compressor = _replace_compressor(module.compressor, context)
        except LeftAlone as refusal:
            raise LeftAlone(f"its compressor cannot be fused: {refusal}") from refusal
    return fused


def _replace_compressor(compressor: Any, context: Context) -> nn.Module:
    require_tested(type(compressor).forward, [_COMPRESSOR], _SELECTION_HELPERS)
    fused = replacement(compressor, context, compression.compressor_forward, overrides=compression.compressor_globals)
    indexer = compressor.indexer
    if indexer is not None:
        require_tested(type(indexer).forward, [_INDEXER], _SELECTION_HELPERS)
        scorer_type = None
        with suppress(LeftAlone):  # Any other scorer is called.
            require_tested(type(indexer.scorer).forward, [_SCORER])
            scorer_type = type(indexer.scorer)
        fused.indexer = replacement(
            indexer,
            context,
            compression.indexer_forward,
            overrides=compression.indexer_globals,
            scorer_type=scorer_type,
        )
    return fused
