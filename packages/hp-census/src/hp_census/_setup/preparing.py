"""Applies a job's settings to the model, in the order of a training script."""

import contextlib
import math
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from hp_census import _internals
from hp_census._errors import CensusError
from hp_census._inputs.job import Job
from hp_census._setup.axes import axes_of
from hp_census._setup.chunked_loss import chunk_loss
from hp_census._setup.hp_packages import PlanResult, pin_layers
from hp_census._setup.images import freeze_parts, prepare_tower
from hp_census._setup.liger import patch_as_liger
from hp_census._setup.lora import add_adapters, train_copies, train_encoders
from hp_census._setup.multi_token import language_models, run_predictors
from hp_census._setup.objectives.classification import replace_head
from hp_census._setup.quantizing import quantize, widen_norms
from hp_census._setup.structure import count_experts, extra_units, find_layers
from hp_census._setup.training import enable_recompute, spare_frozen_layers, train_chosen_layers
from hp_census._setup.weights import Weight, describe_weights
from hp_census._setup.zero_modules import hook_as_zero_3


def prepare_model(model: Any, job: Job, outcome: PlanResult) -> int:
    """The steps that come before the trace, on the meta device. Returns the number of parameters on all ranks."""
    notes = outcome.notes
    if job.classes and job.classifier == "layer":
        replace_head(model, job.classes)
    if job.lora:
        add_adapters(model, job, outcome)
    elif job.freeze_tuning:
        train_chosen_layers(model, job.freeze_tuning)
    if job.freeze:
        freeze_parts(model, job.freeze)
    if job.vision and not job.images:
        notes.append(
            "the encoders' weights are priced, with the state of those that train, but the batch is text alone"
        )
    if job.precision == "mixed" and not job.fp32_frozen:
        dtype = job.frozen_dtype if job.frozen_dtype and job.autocasts else job.dtype
        for frozen in (parameter for parameter in model.parameters() if not parameter.requires_grad):
            frozen.data = frozen.data.to(getattr(torch, dtype))
    if job.trains_encoders:
        train_encoders(model, job)
    if job.modules_to_save:
        train_copies(model, job, outcome)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    if job.fp32_norms:
        widen_norms(model)
    if job.quantize != "none":
        quantize(model, job, outcome)
    if job.images:
        prepare_tower(model, job)
    if job.liger:
        patch_as_liger(model, job, outcome)
    if job.zero == 3:
        hook_as_zero_3(model)
    if job.recompute != "none":
        # PEFT's adapter on a router scales its product in place, which selective checkpointing refuses by default.
        enable_recompute(model, job.recompute, job.recompute_layers, allow_mutation=bool(job.lora))
        if not job.recomputes_frozen:
            spare_frozen_layers(model, job)
    if job.activation_budget:
        pin_layers(model, job, outcome)
    for axis in axes_of(job):
        axis.check(model, job)
        axis.prepare(model, job, outcome)
    if job.loss_chunk:
        for each in language_models(model):
            chunk_loss(each, job.loss_chunk)
    if job.mtp_layers:
        run_predictors(model)
    if job.uses_fsdp:
        _note_sharding(model, job, notes)
    return parameters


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
def meshes_of(job: Job) -> Iterator[Mapping[str, Any]]:
    """Make this process rank 0 of a fake group. Yields the device mesh of each axis that needs one."""
    degrees = {axis.name: getattr(job, axis.name) for axis in reversed(axes_of(job)) if axis.needs_mesh}
    if not degrees:
        yield {}
        return
    # DTensor's caches outlive a process group. In torch 2.7 they would take another job's mesh for this one.
    names, shape = {name: f"{name} of {degrees}" for name in degrees}, tuple(degrees.values())
    if dist.is_initialized():
        raise CensusError("--tp needs a process group of its own: take the census before starting yours")
    _internals.forget_redistributions()
    hook = sys.excepthook  # init_process_group replaces it, and destroy_process_group does not restore it.
    dist.init_process_group("fake", store=_internals.fake_store(), rank=0, world_size=math.prod(shape))
    try:
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=tuple(names.values()))
        yield {name: mesh[names[name]] for name in degrees}
    finally:
        dist.destroy_process_group()
        sys.excepthook = hook


@contextlib.contextmanager
def distributed(model: nn.Module, job: Job, meshes: Mapping[str, Any], outcome: PlanResult) -> Iterator[list[Weight]]:
    """Split a model of trace tensors, for a step that runs inside the block. Yields its weights as FSDP finds them."""
    with contextlib.ExitStack() as stack:
        for axis in axes_of(job):
            stack.enter_context(axis.split(model, job, meshes.get(axis.name), outcome))
        yield describe_weights(model, job)
