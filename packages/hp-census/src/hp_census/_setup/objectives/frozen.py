"""The passes without gradients that objectives add, and what a rank holds of the models that run them."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import nn

from hp_census._inputs.job import Job
from hp_census._setup.models import ModelSource
from hp_census._setup.training import autocast
from hp_census._setup.weights import Weight


class Models(NamedTuple):
    """What an objective calls. The policy stands in for a reference, which has its shapes."""

    source: ModelSource
    policy: nn.Module
    teacher: nn.Module | None
    has_fused_loss: bool


@contextlib.contextmanager
def without_gradients(job: Job, model: nn.Module, *, has_trained_weights: bool = True) -> Iterator[None]:
    """The trace tells such a pass from the policy's own by the evaluation mode.

    Autocast keeps its copy of each weight that needs a gradient until the pass ends.
    """
    was_training = model.training
    model.eval()
    try:
        with torch.no_grad(), autocast(job, caches=has_trained_weights):
            yield
    finally:
        model.train(was_training)


@contextlib.contextmanager
def as_reference(job: Job, policy: nn.Module) -> Iterator[None]:
    """Under LoRA the reference is the policy with its adapters off. TRL does not freeze the weights of any other."""
    adapted = [module for module in policy.modules() if hasattr(module, "base_layer")] if job.lora else []
    for module in adapted:
        vars(module)["forward"] = module.base_layer
    try:
        with without_gradients(job, policy, has_trained_weights=job.head == "trl" and job.fp32_frozen):
            yield
    finally:
        for module in adapted:
            del vars(module)["forward"]


def teacher_dtype(job: Job) -> str:
    """That in which a teacher is traced. Under FSDP its layers see only the gathered weights."""
    return "float32" if job.autocasts and job.fp32_frozen else job.dtype


def frozen_model_bytes(job: Job, weights: Sequence[Weight]) -> int:
    """What a rank holds of a reference or a teacher through the whole step. It is stored as frozen weights are."""
    shards = 0 if "parameters" in job.offload else sum(weight.shard_numel(job) for weight in weights)
    gathered = 0
    if job.uses_fsdp:  # FSDP leaves the root gathered, and no backward comes to free it.
        gathered = sum(weight.numel for weight in weights if not weight.unit)
    elif job.zero == 3:  # Its head is gathered while its scores are made, which is where such a step peaks.
        gathered = sum(weight.numel for weight in weights if weight.is_head)
    itemsize: int = getattr(torch, job.dtype).itemsize
    return shards * (4 if job.precision == "mixed" and job.fp32_frozen else itemsize) + gathered * itemsize
