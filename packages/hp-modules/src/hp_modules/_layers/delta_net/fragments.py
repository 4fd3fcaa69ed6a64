"""Other libraries' context parallelism, which cuts the rows and joins them again only inside attention.

A delta net would start each rank's fragment from an empty state, and train on wrong gradients with a plausible loss.
A library that does carry the state across replaces the layer's forward or its helpers, so ours is not called at all.
"""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hp_modules._core.forwards import has_known_forward

# A decoder sets this keyword when `looks_cut` holds for its call.
FRAGMENT = "hp_fragment"
_TORCH, _DEEPSPEED = "torch.distributed.tensor.experimental", "deepspeed.runtime.sequence_parallel"
_ULYSSES = {
    "verl.utils.ulysses": "verl's Ulysses",
    "llamafactory.v1.plugins.model_plugins.parallelization.ulysses": "LLaMA-Factory's Ulysses",
}
_USE_OURS = "Use hp_modules.context_parallel instead, or Trainer with accelerate's cp_size under hp-fuse."


def refuse_fragments(layer: nn.Module, keywords: Mapping[str, Any], advice: str = _USE_OURS) -> None:
    """Raise if someone else has cut the rows that this layer is called with."""
    cutter = "FLA's cp_context" if keywords.get("cp_context") is not None else _library_at_work()
    if cutter is None and keywords.get(FRAGMENT):
        cutter = "another library, since attention is patched and the positions do not start at 0,"
    if cutter is not None:
        raise ValueError(
            f"{type(layer).__name__} carries a state from token to token, but {cutter} gives it only this rank's part "
            f"of each row, so its results and gradients would be wrong. {advice}"
        )


def _library_at_work() -> str | None:
    """Every rank gives the same answer, so none is left waiting for another."""
    if not _has_peers():
        return None
    if _is_from(_TORCH, nn.functional.scaled_dot_product_attention) or _dispatches_attention_to_ranks():
        return "torch's context_parallel"
    registry = getattr(sys.modules.get("transformers.modeling_utils"), "ALL_ATTENTION_FUNCTIONS", {})
    if _DEEPSPEED in sys.modules and any(_is_from(_DEEPSPEED, each) for each in registry.values()):
        return "DeepSpeed's Ulysses"
    swift = getattr(sys.modules.get("swift.sequence_parallel"), "sequence_parallel", None)
    if (getattr(swift, "world_size", None) or 1) > 1:
        return "ms-swift's sequence_parallel_size"
    for module, name in _ULYSSES.items():
        ranks = getattr(sys.modules.get(module), "get_ulysses_sequence_parallel_world_size", None)
        if ranks is not None and ranks() > 1:
            return name
    return None


# This is what `torch.compiler.assume_constant_result` does, but that imports Dynamo, which imports Triton.
vars(_library_at_work)["_dynamo_marked_constant"] = True


def _has_peers() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def _is_from(package: str, function: object) -> bool:
    return str(getattr(function, "__globals__", {}).get("__name__")).startswith(package)


def _dispatches_attention_to_ranks() -> bool:
    """torch's newer interface leaves the function alone, and gives DTensor its own handlers for attention."""
    dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    handlers = getattr(getattr(dtensor, "_op_dispatcher", None), "_custom_op_handlers", {})
    return _is_from(_TORCH, handlers.get(torch.ops.aten._scaled_dot_product_flash_attention.default))


def looks_cut(positions: Tensor, implementation: str | None, attention: Iterable[nn.Module]) -> bool:
    """For libraries that we do not know: whether attention is patched, and some row begins well after position 0.

    `positions`, `[B, S]`, are those of a call with nothing cached. The first rank's look whole, but the others raise.
    """
    if not _has_peers():
        return False
    from hp_modules._layers.packing.implementations import reads_boundaries, reads_masks  # This imports Transformers.

    if (reads_masks(implementation) or reads_boundaries(implementation)) and all(map(has_known_forward, attention)):
        return False
    # Padding has position 0 or 1, and a few models count from 1 or 2.
    return bool((positions[:, 0].cpu() > 2).any())
