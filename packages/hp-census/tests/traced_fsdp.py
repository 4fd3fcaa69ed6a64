"""The oracle of the composed step: a full trace of torch's own FSDP2, on a fake process group."""

import contextlib
import dataclasses
import functools
import sys
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from hp_census import _internals, _run
from hp_census._run import Runner
from hp_census._setup import preparing
from hp_census._setup.structure import extra_units, find_layers


def torch_can_shard(job):
    """The FSDP2 of older torch takes no replicas on a CPU, and no fp32 adapters beside half-precision weights."""
    return torch.__version__ >= "2.9" or not job.uses_fsdp or (job.replicas == 1 and not job.lora)


def shard_model(model, job, mesh):
    gather = getattr(torch, job.dtype) if job.precision == "mixed" else None
    reduce = getattr(torch, job.reduced_in) if gather or job.reduced_in != job.dtype else None
    shard = functools.partial(fully_shard, mesh=mesh, mp_policy=MixedPrecisionPolicy(gather, reduce))
    # A unit must be sharded before the one that contains it.
    for unit in (
        *(layer.module for layer in find_layers(model)),
        *reversed(extra_units(model, job.fsdp_units).values()),
    ):
        shard(unit, reshard_after_forward=job.reshard_after_forward)
    shard(model)


def price_by_full_trace(source, job):
    set_up = preparing.distributed

    class StoredWeights(Runner):
        """FSDP is given the weights as they are stored, and casts those that it gathers."""

        def _planned_model(self, built):
            return super()._planned_model(dataclasses.replace(built, dtype=job.weight_dtype))

    @contextlib.contextmanager
    def distributed(model, job, meshes, outcome):
        with set_up(model, job, meshes, outcome) as weights:
            shard_model(model, job, mesh)
            yield weights

    with contextlib.ExitStack() as stack:
        if job.uses_fsdp:
            shape = {"replicas": job.replicas, "fsdp": job.fsdp} if job.replicas > 1 else {"fsdp": job.fsdp}
            stack.enter_context(mock.patch.object(sys, "excepthook", sys.excepthook))  # The group replaces it.
            dist.init_process_group("fake", store=_internals.fake_store(), rank=0, world_size=job.ranks)
            stack.callback(dist.destroy_process_group)
            mesh = init_device_mesh("cpu", tuple(shape.values()), mesh_dim_names=tuple(shape))
            stack.enter_context(mock.patch.object(preparing, "distributed", distributed))
        stack.enter_context(mock.patch.object(_run, "needs_composing", lambda job: False))
        return StoredWeights(source, print).price(job, "", timed=False)


def price_by_composing(source, job):
    with mock.patch.object(_run, "needs_composing", lambda job: True):
        return Runner(source, print).price(job, "", timed=False)
