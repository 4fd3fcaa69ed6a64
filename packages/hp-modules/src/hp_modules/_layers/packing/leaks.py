"""The layers besides attention that mix tokens, and whether each can keep packed samples apart."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from hp_modules._core.fusion import find_fusion, has_lost_forward
from hp_modules._core.guards import unwrapped
from hp_modules._layers.packing.samples import Samples
from hp_modules._recognition.attention import DecoderForm, interface_name

Mixers = tuple[tuple[str, type], ...]  # each one's name in its block, and its class


def token_mixers(decoder: Any, form: DecoderForm) -> Mixers:
    """The children of the decoder's blocks that no attention mask controls: convolutions, recurrences, indexers."""
    kinds, mixers = getattr(decoder.config, "layer_types", None) or (), {}
    for index, block in enumerate(map(unwrapped, getattr(decoder, form.stack))):
        is_recurrent = index < len(kinds) and kinds[index] == "linear_attention"
        for name, wrapped in block.named_children():
            child = unwrapped(wrapped)
            if (is_recurrent and "attn" in name and interface_name(child) is None and child._modules) or any(
                isinstance(part, nn.Conv1d) or part._modules.keys() & {"compressor", "indexer"}
                for part in child.modules()
            ):
                mixers[name, type(child)] = None
    return tuple(mixers)


def mixers_in(blocks: Sequence[nn.Module], mixers: Mixers) -> list[nn.Module]:
    found = []
    for name, kind in mixers:
        children = [unwrapped(child) for block in blocks if (child := block._modules.get(name)) is not None]
        found += [child for child in children if isinstance(child, kind)]
    return found


def reads_samples(mixer: nn.Module) -> bool:
    """Whether the layer is fused, and takes the decoder's `Samples` by keyword."""
    fusion = find_fusion(mixer)
    return fusion is not None and fusion.settings.get("reads_samples", False) and not has_lost_forward(mixer)


def compresses(mixer: nn.Module) -> bool:
    return mixer._modules.get("compressor") is not None


def leak_through(mixer: nn.Module, call: Mapping[str, Any], samples: Samples, cache: object) -> str | None:
    """How a sample would read another through this layer, or None if it cannot."""
    if compresses(mixer):
        if samples.boundaries is None:
            return "compressed attention needs their lengths, which torch.compile does not know"
        if cache is not None or call.get("use_cache"):
            return "a cache of compressed entries holds one sample a row, so pass use_cache=False"
        return None if reads_samples(mixer) else "a compressed attention layer is not fused"
    if reads_samples(mixer):
        return None
    # Transformers' convolutions read `seq_idx`, and its delta rule and indexers `cu_seq_lens_q`, or else they refuse.
    needs = ("seq_idx", "cu_seq_lens_q") if hasattr(mixer, "head_k_dim") else ("seq_idx",)
    needs = ("cu_seq_lens_q",) if "indexer" in mixer._modules else needs
    if all(call.get(name) is not None for name in needs) and "chunk_gated_delta_rule" not in vars(mixer):
        return None
    return f"{type(mixer).__name__} mixes tokens, and is not fused or cannot be told where samples begin"
