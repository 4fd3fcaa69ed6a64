"""The masks of `npu_fusion_attention`, in which True hides a key. Every layer saves its mask, so layers share one."""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from hp_ops._core.simulation import current_simulation, is_dry_run

_COMPRESSED_SIDE = 2048

_compressed: dict[torch.device, Tensor] = {}
# A dry run shares its mask too, or the census would count one a layer. It goes with the run.
_compressed_of_dry_runs: dict[int, dict[object, Tensor]] = {}
_full: Any = WeakIdKeyDictionary()  # a caller's mask -> its version, and what was made of it


class Band(NamedTuple):
    """How many keys before and after its own place a query sees. None is all of them."""

    before: int | None
    after: int | None


def _can_keep(mask: Tensor) -> bool:
    return is_dry_run() or (type(mask) is Tensor and not mask.is_meta and not torch._is_functional_tensor(mask))


def _shelf() -> dict[Any, Tensor]:
    if not is_dry_run():
        return _compressed
    simulation = current_simulation()
    if id(simulation) not in _compressed_of_dry_runs:
        weakref.finalize(simulation, _compressed_of_dry_runs.pop, id(simulation), None)
    return _compressed_of_dry_runs.setdefault(id(simulation), {})


def _upper_triangle(like: Tensor) -> Tensor:
    return like.new_ones(_COMPRESSED_SIDE, _COMPRESSED_SIDE, dtype=torch.bool).triu_(1)


def compressed_mask(like: Tensor) -> Tensor:
    """`[2048, 2048]`, which stands for a causal mask or a band of any length."""
    if torch.compiler.is_compiling() or not _can_keep(like):
        return _upper_triangle(like)
    shelf, key = _shelf(), getattr(like, "fake_mode", like.device)
    if key in shelf:
        return shelf[key]
    with torch.inference_mode(False):  # a mask first made while generating must serve training too
        mask = _upper_triangle(like)
    if _can_keep(mask):
        shelf[key] = mask
    return mask


def full_shape(mask: Tensor, query: Tensor, key: Tensor) -> tuple[int, int, int, int]:
    """The kernel broadcasts over heads, or over heads and batch, and never over queries or keys."""
    batch, heads = (1, 1, 1, 1, *mask.shape)[-4:-2]
    return batch if heads == 1 else query.shape[0], heads, query.shape[2], key.shape[2]


def _hidden(mask: Tensor, shape: tuple[int, int, int, int], band: Band) -> Tensor:
    visible, own_place = mask.new_empty(shape).copy_(mask), shape[3] - shape[2]
    if band.after is not None:
        visible.tril_(own_place + band.after)
    if band.before is not None:
        visible.triu_(own_place - band.before)
    return visible.logical_not_()


def full_mask(mask: Tensor, shape: tuple[int, int, int, int], band: Band) -> Tensor:
    """Hides what `mask` does not show and what is outside the band. Kept while `mask` lives unchanged."""
    # An inference tensor has no version to tell a change by.
    if torch.compiler.is_compiling() or torch.is_inference_mode_enabled() or mask.is_inference():
        return _hidden(mask, shape, band)
    version, made = _full.get(mask, (None, {}))
    if version != mask._version:
        made = {}
        _full[mask] = mask._version, made
    hidden: Tensor = made[shape, band] if (shape, band) in made else _hidden(mask, shape, band)
    if type(hidden) is type(mask):  # a real mask may be used under a fake mode
        made[shape, band] = hidden
    return hidden
