"""Applies torch's own FSDP2 to the model of a full trace."""

import functools
from collections.abc import Callable

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from hp_census import _internals
from hp_census._inputs.layout import Layout
from hp_census._setup.structure import extra_units, find_layers


def shard_model(model: nn.Module, layout: Layout, mesh: DeviceMesh, notes: list[str]) -> None:
    """Each layer is a unit, and so is each module of `fsdp_units`. The root holds the rest, and stays gathered."""
    gather = getattr(torch, layout.dtype) if layout.precision == "mixed" else None
    reduce = getattr(torch, layout.reduced_in) if gather or layout.reduced_in != layout.dtype else None
    shard = functools.partial(fully_shard, mesh=mesh, mp_policy=MixedPrecisionPolicy(gather, reduce))
    shard_unit = functools.partial(shard, reshard_after_forward=layout.reshard_after_forward)
    # A unit must be sharded before the one that contains it.
    units = [*(layer.module for layer in find_layers(model)), *reversed(extra_units(model, layout.fsdp_units).values())]
    with _internals.fsdp_chunking_with(_first_chunk):
        for unit in units:
            _shard_by_dtype(unit, shard_unit, notes)
        _shard_by_dtype(model, shard, notes)


def _first_chunk(tensor: torch.Tensor, num_chunks: int, dim: int) -> list[torch.Tensor]:
    """Cut only rank 0's shard. FSDP would cut every rank's, which with hundreds of ranks takes most of the time."""
    return [tensor.narrow(dim, 0, -(-tensor.shape[dim] // num_chunks))]


def _shard_by_dtype(unit: nn.Module, shard: Callable[[nn.Module], object], notes: list[str]) -> None:
    """FSDP needs one dtype among a unit's trained parameters, so parts that are kept in fp32 become units too."""
    remaining = _to_shard(unit)
    if len({parameter.dtype for parameter in remaining}) > 1:
        notes.append("the model mixes dtypes, so FSDP shards its fp32 parts as units of their own")
        usual = max(_to_shard(unit, recurse=False) or remaining, key=lambda parameter: parameter.numel()).dtype
        parts = list(unit.children())
        while parts:
            part = parts.pop()
            if isinstance(part, nn.ModuleList | nn.ModuleDict):
                parts += part.children()
            elif any(parameter.dtype != usual for parameter in _to_shard(part)):
                _shard_by_dtype(part, shard, notes)
    shard(unit)


def _to_shard(module: nn.Module, *, recurse: bool = True) -> list[nn.Parameter]:
    """The module's trained parameters that belong to no FSDP unit yet."""
    return [tensor for tensor in module.parameters(recurse) if tensor.requires_grad and not _is_sharded(tensor)]


def _is_sharded(parameter: nn.Parameter) -> bool:
    return "fsdp" in getattr(getattr(parameter, "device_mesh", None), "mesh_dim_names", ())
