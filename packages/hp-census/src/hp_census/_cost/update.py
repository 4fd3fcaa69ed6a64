"""The time of the optimizer's update, from the shapes of the weights."""

import math
from collections.abc import Mapping

from hp_census._cost.links import host_seconds
from hp_census._cost.work import Work
from hp_census._inputs.job import Job
from hp_census._schedule.events import Update
from hp_census._setup.axes import Ranks
from hp_census._setup.weights import Weight

_NEWTON_SCHULZ_STEPS = 5


def update_traffic(job: Job) -> tuple[int, int]:
    """How many tensors of a weight's size AdamW or SGD reads and writes, and in how many kernels."""
    if job.optimizer == "sgd":
        fused, apart, kernels = (5, 8, 3) if job.momentum else (3, 3, 1)
    else:
        fused, apart, kernels = (9, 23, 9) if job.amsgrad else (7, 20, 8)
    return (fused, 1) if job.update_kernel == "fused" else (apart, kernels)


def time_update(update: Update, job: Job, groups: Mapping[str, Ranks]) -> Work:
    work, speed, weights = Work(), job.speeds, update.weights
    if job.optimizer == "none" or not weights:
        return work
    matrices = [weight for weight in weights if weight.for_muon] if job.optimizer == "muon" else []
    tensors, kernels = update_traffic(job)
    nbytes = 0.0
    for weight in weights:
        values, itemsize = weight.shard_numel(job) / update.partitions, weight.updated_itemsize(job)
        # Muon's momentum, its cast and its update are about as many passes as those of a fused AdamW, twice.
        nbytes += values * itemsize * (14 if matrices and weight.for_muon else tensors)
        if itemsize > weight.stored_itemsize(job):  # The main copy is cast back.
            nbytes += values * (itemsize + weight.stored_itemsize(job))
    if "parameters" in job.offload:  # The host updates, at a speed that is taken to be that of its link.
        work.seconds["offload"] += host_seconds(speed, nbytes)
    else:
        work.launch(speed, "optimizer", nbytes, kernels * (len(weights) if job.update_kernel == "loop" else 1))
        if job.offload:
            work.seconds["offload"] += host_seconds(speed, 2 * update.host_bytes)
    for weight in matrices:
        _orthogonalize(work, weight, job, groups)
    return work


def _orthogonalize(work: Work, weight: Weight, job: Job, groups: Mapping[str, Ranks]) -> None:
    """As in HyperParallel's Muon, one of the ranks that share a matrix iterates on it, and sends the result round."""
    speed, prefix = job.speeds, "expert " if weight.is_expert else ""
    shards, replicas = groups[f"{prefix}shards"], groups[f"{prefix}replicas"]
    short, long = sorted(weight.shape[-2:])
    count = math.prod(weight.shape[:-2]) / (shards.size * replicas.size)
    # An iteration computes A = X X^T, B = A A and B X, and moves X and A seven times each, in bf16.
    flops = _NEWTON_SCHULZ_STEPS * count * (4 * short * short * long + 2 * short**3)
    work.seconds["optimizer"] += flops / speed.flops_per_second("bfloat16")
    work.counts["matmul_flops"] += flops
    launches = math.ceil(3 * _NEWTON_SCHULZ_STEPS * min(count, 1))
    work.launch(speed, "optimizer", _NEWTON_SCHULZ_STEPS * count * 2 * 7 * short * (short + long), launches)
    # It packs many matrices into one collective, so the host's part is left out.
    if len(weight.shape) == 2 and shards.size > 1:  # Of a stack, each rank has whole matrices.
        work.transfer(speed, "optimizer", "all_gather", 2 * weight.numel // replicas.size, shards, calls=2)
    if replicas.size > 1:
        work.transfer(
            speed, "optimizer", "all_gather", weight.shard_numel(job) * weight.updated_itemsize(job), replicas
        )
