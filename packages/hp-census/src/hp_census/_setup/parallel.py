"""Applies torch's own FSDP2 and tensor parallelism, as rank 0 of a fake process group that sends nothing."""

import contextlib
import functools
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from hp_census import _internals
from hp_census._errors import CensusError
from hp_census._inputs.job import Job
from hp_census._setup.structure import count_experts, find_layers
from hp_census._tensors import local_part

# torch's style for each name in a Transformers `tp_plan`. None leaves the module whole on every rank.
_STYLES = {
    "colwise": ColwiseParallel(),
    "rowwise": RowwiseParallel(),
    "colwise_gather_output": ColwiseParallel(output_layouts=Replicate()),
    "rowwise_split_input": RowwiseParallel(input_layouts=Replicate()),
    "embedding_rowwise": RowwiseParallel(input_layouts=Replicate()),
    "replicated_with_grad_allreduce": None,
    "mla_kv_a_proj": None,
}


@contextlib.contextmanager
def fake_ranks(job: Job) -> Iterator[dict[str, DeviceMesh]]:
    """Start the fake process group. Yields a device mesh for each of "fsdp" and "tp" whose degree is above 1."""
    if dist.is_initialized():
        raise CensusError("--fsdp and --tp need a process group of their own: take the census before starting yours")
    degrees = {name: degree for name, degree in (("fsdp", job.fsdp), ("tp", job.tp)) if degree > 1}
    hook = sys.excepthook  # init_process_group replaces it, and destroy_process_group does not restore it.
    dist.init_process_group("fake", store=_internals.fake_store(), rank=0, world_size=job.fsdp * job.tp)
    try:
        mesh = init_device_mesh("cpu", tuple(degrees.values()), mesh_dim_names=tuple(degrees))
        yield {name: mesh[name] for name in degrees}
    finally:
        dist.destroy_process_group()
        sys.excepthook = hook


def distribute(model: nn.Module, job: Job, meshes: dict[str, DeviceMesh], notes: list[str]) -> None:
    """Split the model by its `tp_plan`, and then shard it with each layer as one FSDP unit."""
    if "tp" in meshes:
        _split(model, job, meshes["tp"], notes)
    if "fsdp" in meshes:
        gather, reduce = (getattr(torch, name) if name else None for name in (job.gather_dtype, job.reduce_dtype))
        policy = MixedPrecisionPolicy(param_dtype=gather, reduce_dtype=reduce)
        shard = functools.partial(fully_shard, mesh=meshes["fsdp"], mp_policy=policy)
        experts = count_experts(model)
        if experts is not None and experts % job.fsdp:
            notes.append(f"FSDP cuts the stacked weights by expert, and pads the {experts} to a multiple of {job.fsdp}")
        with _internals.fsdp_chunking_with(_first_chunk):
            for unit in (*(layer.module for layer in find_layers(model)), model):
                _shard_by_dtype(unit, shard, notes)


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


def _split(model: Any, job: Job, mesh: DeviceMesh, notes: list[str]) -> None:
    """Apply tensor parallelism. A tied embedding and output head are both split by vocabulary, and stay tied."""
    plan = getattr(model, "tp_plan", None)
    if not plan:
        raise CensusError(f"--tp: {type(model).__name__} has no tensor-parallel plan in Transformers")
    if job.lora:
        raise CensusError("--tp together with --lora is not priced")
    config = model.config.get_text_config()
    for key in ("num_attention_heads", "num_key_value_heads"):
        heads = getattr(config, key, None)
        if isinstance(heads, int) and heads % job.tp and any(re.search("attn|attention", name) for name in plan):
            raise CensusError(f"--tp {job.tp} does not divide the model's {key}, {heads}")
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    tied = head is not None and head.weight is embedding.weight
    for name, module in list(model.named_modules()):
        style = plan.get(re.sub(r"\.\d+(?=\.|$)", ".*", name))
        if tied and module in (embedding, head):
            style = "embedding_rowwise" if module is embedding else "colwise_gather_output"
        if style is not None and style not in _STYLES:
            raise CensusError(f"--tp: the style {style} of {name} has no counterpart in torch, and is not priced")
        if style is not None and _STYLES[style] is not None:
            parallelize_module(module, mesh, _STYLES[style], src_data_rank=None)
            _own_shards(module)
    if tied:
        head.weight = embedding.weight
    if count_experts(model):
        notes.append("the model's tensor-parallel plan leaves its experts whole on every rank")


def _own_shards(module: nn.Module) -> None:
    """Give each shard a storage of its own, as in a real job. Older torch makes it a view of the whole weight."""
    for parameter in module.parameters():
        shard = local_part(parameter)
        if isinstance(parameter, DTensor) and shard.untyped_storage().nbytes() > shard.numel() * shard.element_size():
            setattr(parameter, parameter.__tensor_flatten__()[0][0], shard.detach().clone())  # type: ignore[no-untyped-call]
