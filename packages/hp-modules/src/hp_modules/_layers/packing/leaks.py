"""The layers besides attention that mix tokens, and whether each can keep packed samples apart."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn

from hp_modules._core.function_copy import unwrap, used_globals
from hp_modules._core.fusion import has_lost_forward
from hp_modules._core.guards import unwrapped
from hp_modules._layers.packing.samples import Samples
from hp_modules._layers.packing.settings import MixerSettings, find_settings
from hp_modules._recognition.attention import DecoderForm, interface_name
from hp_modules._recognition.delta_nets import may_be_delta_net
from hp_modules._recognition.memo import reachable_functions
from hp_modules._recognition.source import given_keywords


class Mixer(NamedTuple):
    name: str  # in its block
    kind: type
    gets_keywords: bool  # the decoder's keywords, which say where samples begin, reach it
    checks_boundaries: bool  # its stock code either keeps to the boundaries in those keywords or refuses them


Mixers = tuple[Mixer, ...]


def token_mixers(decoder: Any, form: DecoderForm) -> Mixers:
    """The children of the decoder's blocks that no attention mask controls: convolutions, recurrences, indexers."""
    kinds = getattr(decoder.config, "layer_types", None) or ()
    mixers: dict[tuple[Any, str, type], nn.Module] = {}
    for index, block in enumerate(map(unwrapped, getattr(decoder, form.stack))):
        is_recurrent = index < len(kinds) and kinds[index] == "linear_attention"
        for name, wrapped in block.named_children():
            child = unwrapped(wrapped)
            if (is_recurrent and name.endswith("attn") and interface_name(child) is None and child._modules) or any(
                isinstance(part, nn.Conv1d) or {"compressor", "indexer"} & {*part._modules.keys()}
                for part in child.modules()
            ):
                mixers.setdefault((type(block), name, type(child)), child)
    forward = type(decoder).forward
    blocks_are_told = any(callee.isidentifier() for callee in given_keywords(forward) - used_globals(forward).keys())
    return tuple(
        Mixer(
            name, kind, blocks_are_told and f"self.{name}" in given_keywords(owner.forward), _checks_boundaries(child)
        )
        for (owner, name, kind), child in mixers.items()
    )


def _checks_boundaries(mixer: nn.Module) -> bool:
    """Transformers' fallback convolutions refuse `seq_idx` in their decorator. In older releases they ignore it."""
    if may_be_delta_net(mixer):
        code = unwrap(type(mixer).forward).__code__
        if "cu_seq_lens_q" not in (*code.co_consts, *code.co_varnames):
            return False  # Kimi's layers never give their rule the boundaries, so with FLA it would run across them.
    return "indexer" in mixer._modules or any(
        function.__globals__.get("__name__") == "transformers.integrations.hub_kernels"
        and "seq_idx" in function.__code__.co_consts
        for part in mixer.modules()
        for function in reachable_functions(part)
    )


def mixers_in(blocks: Sequence[nn.Module], mixers: Mixers) -> list[nn.Module]:
    found = []
    for name, kind, _, _ in mixers:
        held = [block._modules.get(name) for block in blocks]
        children = [unwrapped(child) for child in held if child is not None]
        found += [child for child in children if isinstance(child, kind)]
    return found


def reads_samples(mixer: nn.Module) -> bool:
    """Whether the layer is fused, and takes the decoder's `Samples` by keyword."""
    settings = find_settings(mixer)
    return isinstance(settings, MixerSettings) and settings.reads_samples and not has_lost_forward(mixer)


def compresses(mixer: nn.Module) -> bool:
    return mixer._modules.get("compressor") is not None


def leak_through(
    mixer: nn.Module, kinds: Mixers, call: Mapping[str, Any], samples: Samples, cache: object
) -> str | None:
    """How a sample would read another through this layer, or None if it cannot."""
    entries = [entry for entry in kinds if isinstance(mixer, entry.kind)]
    if not all(entry.gets_keywords for entry in entries):
        return f"{type(mixer).__name__} mixes tokens, and this model's code does not tell it where samples begin"
    if compresses(mixer):
        if samples.boundaries is None:
            return "compressed attention needs their lengths, which torch.compile does not know"
        if cache is not None or call.get("use_cache"):
            return "a cache of compressed entries holds one sample a row, so pass use_cache=False"
        return None if reads_samples(mixer) else "a compressed attention layer is not fused"
    # A layer whose indexer is None reads a mask, or the selection of an earlier layer.
    if reads_samples(mixer) or getattr(mixer, "indexer", mixer) is None:
        return None
    # Transformers' convolutions read `seq_idx`, and its delta rule and indexers `cu_seq_lens_q`, or else they refuse.
    needs = ("seq_idx", "cu_seq_lens_q") if hasattr(mixer, "head_k_dim") else ("seq_idx",)
    needs = ("cu_seq_lens_q",) if "indexer" in mixer._modules else needs
    if all(call.get(name) is not None for name in needs) and all(entry.checks_boundaries for entry in entries):
        return None
    return f"{type(mixer).__name__} mixes tokens, and is not fused or cannot be told where samples begin"
