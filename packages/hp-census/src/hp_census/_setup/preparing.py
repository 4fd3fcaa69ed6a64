"""Applies a job's settings to the model, in the order of a training script."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from hp_census._errors import LayoutError
from hp_census._inputs.job import Job
from hp_census._setup.chunked_loss import chunk_loss
from hp_census._setup.context_parallel import splitting_context
from hp_census._setup.expert_parallel import split_experts
from hp_census._setup.hp_packages import Outcome
from hp_census._setup.images import freeze_parts
from hp_census._setup.lora import add_adapters
from hp_census._setup.structure import count_experts, decoder_layers, embedding_and_head, extra_units, find_layers
from hp_census._setup.training import enable_recompute
from hp_census._setup.weights import Weight, describe_weights
from hp_census._setup.zero_modules import hook_as_zero_3


def prepare_model(model: Any, job: Job, outcome: Outcome) -> int:
    """The steps that come before the trace, on the meta device. Returns the number of parameters on all ranks."""
    notes = outcome.notes
    if job.lora:
        add_adapters(model, job, outcome)
    if job.freeze:
        freeze_parts(model, job.freeze)
    if job.vision and not job.images:
        notes.append(
            "the encoders' weights are priced, with the state of those that train, but the batch is text alone"
        )
    if job.precision == "mixed" and not job.fp32_frozen:
        for frozen in (parameter for parameter in model.parameters() if not parameter.requires_grad):
            frozen.data = frozen.data.to(getattr(torch, job.dtype))
    if job.zero == 3:
        hook_as_zero_3(model)
    if job.recompute != "none":
        enable_recompute(model, job.recompute, job.recompute_layers)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    if job.pp > 1:
        if not decoder_layers(model):
            raise LayoutError(f"--pp needs a list of layers to cut, and {type(model).__name__} has none")
        job.stage_layers(len(decoder_layers(model)))
        _untie_head(model, notes)
    if job.loss_chunk:
        chunk_loss(model, job.loss_chunk)
    if job.ep > 1:
        split_experts(model, job)
    if job.uses_fsdp:
        _note_sharding(model, job, notes)
    return parameters


def _untie_head(model: Any, notes: list[str]) -> None:
    embedding, head = embedding_and_head(model)
    if embedding is not None and head is not None and head.weight is embedding.weight:
        head.weight = nn.Parameter(torch.empty_like(head.weight), head.weight.requires_grad)
        notes.append("the embedding is tied to the head, so the first and the last stage each hold a copy")


def _note_sharding(model: nn.Module, job: Job, notes: list[str]) -> None:
    experts = count_experts(model)
    if experts is not None and experts % job.expert_shards:
        notes.append(
            f"FSDP cuts the stacked weights by expert, and pads the {experts} to a multiple of {job.expert_shards}"
        )
    layer_classes = {type(layer.module).__name__ for layer in find_layers(model)}
    for pattern in job.fsdp_units:
        if pattern not in layer_classes and not extra_units(model, [pattern]):
            notes.append(f"the FSDP unit {pattern} is priced within its layer or the root: it names no untied module")


@contextlib.contextmanager
def meshes_of(job: Job, *, with_fsdp: bool) -> Iterator[Mapping[str, Any]]:
    """Yields the device meshes that torch's own parallelism needs, under "fsdp" and "tp"."""
    axes = {"fsdp": job.fsdp if with_fsdp else 1, "tp": job.tp}
    # A rank's memory is the same with any number of replicas, and each further rank would cost time.
    axes = {"replicas": min(job.replicas, 2) if axes["fsdp"] > 1 else 1, **axes}
    axes = {name: size for name, size in axes.items() if size > 1}
    if not axes:
        yield {}
        return
    from hp_census._setup.ranks import fake_ranks

    # DTensor's caches outlive a process group. In torch 2.7 they would take another job's TP mesh for this one.
    tp_name = f"tp of {axes}"
    with fake_ranks({tp_name if name == "tp" else name: size for name, size in axes.items()}) as mesh:
        names = {"fsdp": ("replicas", "fsdp") if "replicas" in axes else "fsdp", "tp": tp_name}
        yield {axis: mesh[names[axis]] for axis in names if axis in axes}


@contextlib.contextmanager
def distributed(model: nn.Module, job: Job, meshes: Mapping[str, Any], outcome: Outcome) -> Iterator[list[Weight]]:
    """Split a model of trace tensors, for a step that runs inside the block. Yields its weights as FSDP finds them.

    FSDP and DTensor are slow to import, so only a job that uses them does.
    """
    with contextlib.ExitStack() as stack:
        if "tp" in meshes:
            from hp_census._setup.tensor_parallel import splitting_tensors

            stack.enter_context(splitting_tensors(model, job, meshes["tp"], outcome.notes))
        if job.cp > 1:
            stack.enter_context(splitting_context(model, job, outcome.unpriced))
        weights = describe_weights(model, job)
        if "fsdp" in meshes:
            from hp_census._setup.fsdp import shard_model

            shard_model(model, job, meshes["fsdp"], outcome.notes)
        yield weights
