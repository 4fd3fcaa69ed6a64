"""`context_parallel`."""

from typing import Any

import torch.distributed as dist
from torch import nn

from hp_modules._core.forwards import holds_fused_forward
from hp_modules._core.fusion import find_fusion
from hp_modules._parallel.splittable import cannot_split
from hp_modules._parallel.state import ContextParallel, set_parallel
from hp_modules._recognition.attention import decoder_given_masks

_SCHEMES = ("auto", "ulysses", "gather")


def context_parallel(model: nn.Module, group: Any, *, scheme: str = "auto") -> None:
    """Split a fused model's tokens over a process group or a 1-D device mesh, in place.

    Every rank of the group passes the same whole batch, and gets the whole batch's loss and outputs. The mean of the
    ranks' gradients, which FSDP2 and DDP take, is one rank's gradient.

    `scheme` is attention's: "ulysses", "gather", or "auto" for Ulysses where the ranks divide the heads. If a module
    cannot be split, this raises ValueError with its name and changes nothing. `unfuse` undoes it.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    if scheme not in _SCHEMES:
        raise ValueError(f"unknown scheme {scheme!r}: expected {', '.join(_SCHEMES)}")
    group = _process_group(group)
    name, decoder = _fused_decoder(model)
    # This imports Transformers, which a model with a fused decoder has loaded by now.
    from hp_modules._parallel.refusals import naming, splittable_layers

    parallel = ContextParallel(group, scheme, name)
    parts = name.split(".") if name else []
    holders = [model.get_submodule(".".join(parts[:depth])) for depth in range(len(parts) + 1)]
    with naming(model, ""):
        for holder in holders:
            if decoder_given_masks(holder) is not None:
                raise cannot_split(holder, "it makes its decoder's masks itself")
        splittable_layers(decoder, parallel)
    for holder in holders:
        set_parallel(holder, parallel if group.size() > 1 else None)


def _process_group(group: Any) -> Any:
    from torch.distributed.device_mesh import DeviceMesh

    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise ValueError(f'the mesh must have one dimension, as mesh["cp"] has, not {group.ndim}')
        return group.get_group()
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a 1-D DeviceMesh or a ProcessGroup that this rank is in, not {group!r}")
    return group


def _fused_decoder(model: nn.Module) -> tuple[str, nn.Module]:
    fusions = {name: fusion for name, each in model.named_modules() if (fusion := find_fusion(each)) is not None}
    if not fusions:
        raise ValueError("context parallelism splits a fused model: call hp_modules.fuse(model) first")
    from hp_modules._layers.packing.decoder_call import DecoderSettings

    names = [name for name, fusion in fusions.items() if isinstance(fusion.settings, DecoderSettings)]
    names = [name for name in names if holds_fused_forward(model.get_submodule(name))]
    if len(names) != 1:
        found = f"has {', '.join(names)}: pass the part that holds one" if names else "has none: see the report of fuse"
        raise ValueError(f"context parallelism splits one fused decoder, and this {type(model).__name__} {found}")
    return names[0], model.get_submodule(names[0])
