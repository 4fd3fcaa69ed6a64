import sys
from typing import Any

from torch import nn

from hp_modules._core.errors import LeftAlone
from hp_modules._core.factory import Context, builtin
from hp_modules._core.fusion import replace_children, replacement
from hp_modules._layers.rms_norm import RMSNorm
from hp_modules._recognition.classes import require_known, require_stock_globals, transformers_classes

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "mixtral", "qwen3_next", "deepseek_v3")
_LAYERS = transformers_classes("Attention", *_FAMILIES, "qwen3_5", "qwen3_5_moe")
# The stacks of decoder layers, which make the masks.
_DECODERS = [
    *transformers_classes("Model", *_FAMILIES),
    *transformers_classes("TextModel", "qwen3_5", "qwen3_5_moe", "inkling2"),
]
_CLASSES = [*_LAYERS, *_DECODERS]


@builtin(
    classes=_CLASSES,
    operators=["rotary_mul", "attention"],
    targets=["GroupedQueryAttention", "replace_qwen3_flash_attention", "replace_qwen3_moe_flash_attention"],
)
def GQAAttention(
    *, module: nn.Module, module_fqn: str = "", context: Context = None, ulysses_degree: int = 1
) -> nn.Module:
    """An attention layer with fused RoPE and q/k norms, whose "sdpa" implementation is `hp_ops.attention`.

    Given the decoder that holds such layers, it makes that describe padding, packing and windows without a mask of
    one sequence by another. `ulysses_degree` is HyperParallel's context parallelism, which must be off.
    """
    if ulysses_degree != 1:
        raise ValueError(f"GQAAttention does not split sequences: ulysses_degree must be 1, not {ulysses_degree!r}")
    is_decoder = require_known(module, _CLASSES) in _DECODERS
    _require_recent_transformers()
    # These import Transformers, which a model of its making has loaded by now.
    from hp_modules._layers.attention import decoder, layer
    from hp_modules._layers.packing.decoder_call import argument_names

    if is_decoder:
        require_stock_globals(module, decoder.MASK_FUNCTIONS)
        return replacement(module, context, decoder.forward, overrides=decoder.masks, arguments=argument_names(module))
    require_stock_globals(module, ["ALL_ATTENTION_FUNCTIONS"])
    require_stock_globals(module, ["apply_rotary_pos_emb", "apply_rotary_pos_emb_interleave"])
    config: Any = module.config
    notes = []
    if not layer.is_stock_sdpa(config._attn_implementation):
        notes.append(f"attention keeps the {config._attn_implementation} implementation; only its RoPE is fused")
    fused = replacement(module, context, layer.forward, overrides=layer.overrides, notes=notes)
    replace_children(fused, ("q_norm", "k_norm", "q_a_layernorm", "kv_a_layernorm"), RMSNorm, context)
    return fused


def _require_recent_transformers() -> None:
    """Its attention interface and mask functions took other arguments before."""
    version = sys.modules["transformers"].__version__
    if tuple(map(int, version.split(".")[:2])) < (5, 5):
        raise LeftAlone(f"it needs Transformers 5.5 or later, not {version}")
