"""The optimizer's memory, from the shapes of the weights. The tests hold it to a trace of torch's optimizers."""

import math
from collections.abc import Sequence

from hp_census._inputs.job import Job
from hp_census._schedule.events import Update
from hp_census._setup.weights import Weight

_SWAP_SHARE = 2 / 16  # HyperParallel swaps the state in 16 parts, and fetches one while it updates another.


def count_moments(job: Job) -> int:
    """How many tensors of a weight's size AdamW or SGD keeps."""
    if job.optimizer == "sgd":
        return 1 if job.momentum else 0
    return 3 if job.amsgrad else 2


def price_update(weights: Sequence[Weight], job: Job) -> Update:
    """`weights` are those that the rank updates."""
    if job.optimizer == "none":
        return Update(weights, [])

    def size(weight: Weight) -> int:
        return weight.shard_numel(job) * weight.updated_itemsize(job)

    main = [size(weight) for weight in weights if weight.updated_itemsize(job) > weight.stored_itemsize(job)]
    matrices = [weight for weight in weights if weight.for_muon and job.optimizer == "muon"]
    others = [size(weight) for weight in weights if not (weight.for_muon and job.optimizer == "muon")]
    moments = others * count_moments(job)
    momenta = [size(weight) for weight in matrices]
    if "parameters" in job.offload:  # The update then runs on the host.
        return Update(weights, [], sum(main) + sum(moments) + sum(momenta))
    scratch = max(_adamw_scratch(list(map(job.device.rounded, others)), job), _muon_scratch(matrices, job))
    if "optimizer" in job.offload:
        swapped = max(int(sum(moments) * _SWAP_SHARE), *others, 0)
        return Update(weights, main + momenta, sum(moments), scratch + swapped)
    return Update(weights, main + moments + momenta, 0, scratch)


def _adamw_scratch(sizes: list[int], job: Job) -> int:
    if job.optimizer == "sgd" or job.update_kernel == "fused":
        return 0
    if job.update_kernel == "foreach":
        return sum(sizes)
    # The loop makes two temporaries for a weight while it still holds one for the weight before.
    return max((before + 2 * size for before, size in zip([0, *sizes], sizes, strict=False)), default=0)


def _muon_scratch(matrices: Sequence[Weight], job: Job) -> int:
    """As in HyperParallel's Muon: Newton-Schulz runs in bf16 on one whole matrix, or on a rank's stack of them.

    It holds the matrix three times and its square three times. The updates of the matrices that need no gathering
    are all computed beforehand.
    """
    iteration = updates = 0
    for weight in matrices:
        is_local = len(weight.shape) > 2 or weight.shards(job) == 1
        *_, rows, columns = weight.shape
        count = (weight.shard_numel(job) if is_local else math.prod(weight.shape)) // (rows * columns)
        iteration = max(iteration, 2 * count * 3 * (rows * columns + min(rows, columns) ** 2))
        if is_local:
            itemsize = weight.updated_itemsize(job)
            updates += weight.shard_numel(job) * (itemsize if itemsize == 2 else itemsize + 2)
    return iteration + updates
