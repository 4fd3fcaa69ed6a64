"""The factory for attention layers whose keys an indexer picks, and for their decoders."""

from typing import Any

from torch import nn

from hp_modules._core.factory import Context, builtin
from hp_modules._core.guards import block_class
from hp_modules._layers.indexed_attention.factory import is_indexed, replace_indexed
from hp_modules._recognition.attention import may_be_decoder
from hp_modules._recognition.structure import weight_shapes
from hp_modules._recognition.versions import is_tested

# A list of a window's keys is right only if these say that a query sees nothing outside it.
_MASK_HELPERS = (
    *("create_sliding_window_causal_mask", "sliding_window_causal_mask_function", "sliding_window_overlay"),
    *("causal_mask_function", "create_compression_mask"),
)


def _may_be_attention(module: nn.Module) -> bool:
    return {"q_b_norm", "kv_proj", "o_a_proj"} <= module._modules.keys() and "sinks" in weight_shapes(module)


def _is_tested_decoder(module: Any) -> bool:
    """Any other version is left to `GQAAttention`, which keeps its masks dense and still looks after packed samples."""
    return (
        "hc_head" in module._modules
        and may_be_decoder(module)
        and is_tested("SparseAttention.compressed.decoder", type(module).forward, helpers=_MASK_HELPERS)
        and all(
            is_tested("SparseAttention.compressed.block", kind.forward)
            for kind in dict.fromkeys(block_class(block) for block in module.layers)
        )
    )


@builtin(
    claims=lambda module: _may_be_attention(module) or _is_tested_decoder(module) or is_indexed(module),
    named=r"(DeepseekV4|DeepseekV32|GlmMoeDsa|AXK2|HYV4(VL|VLText)?|(Dots3Note|Glm5Next|MistralLarge4|Qwen4\w*)Text)"
    r"(Attention|Model)$",
    operators=[
        "sparse_attention_with_sink",
        "compressed_causal_topk",
        "rms_norm",
        "rotary_mul",
        "rotary_mul_qk",
        "attention",
    ],
    targets=[
        "SharedCompressedDSAAttention",
        "CompressedSparseAttention2",
        "DeepseekSparseAttention",
        "*_dsa_attention",
    ],
)
def SparseAttention(*, module: nn.Module, module_fqn: str = "", context: Context = None) -> nn.Module:
    """DeepSeek-V4's window, compressed entries and sinks, with no score matrix.

    It takes an attention layer, whose compressor and indexer are replaced with it, or the `DeepseekV4Model`, which
    then describes their windows to such layers and builds no dense mask. It also takes the layers and the decoder
    of DeepSeek-V3.2, HY-V4, Qwen4 and others, whose indexers pick single tokens or groups of them.
    """
    if is_indexed(module):
        return replace_indexed(module, context)
    # These import Transformers, which a model of its making has loaded by now.
    from hp_modules._layers.sparse_attention import decoder, layer

    # The claim has asked this too, but only what the factory reads goes into the guard.
    return (decoder.replace_decoder if _is_tested_decoder(module) else layer.replace_layer)(module, context)
