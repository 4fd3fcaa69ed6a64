"""The optimizer's memory, from the shapes of the weights. The tests hold it to a trace of torch's optimizers."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from hp_census._inputs.job import Job
from hp_census._setup.weights import Weight

_SWAP_SHARE = 2 / 16  # HyperParallel swaps the state in 16 parts, and fetches one while it updates another.


class Update(NamedTuple):
    state: list[int]  # The size of each tensor that the optimizer keeps on the device, main copies included.
    host_bytes: int
    scratch: int


def price_update(weights: Sequence[Weight], job: Job) -> Update:
    """`weights` are those that the rank updates."""
    if job.optimizer == "none":
        return Update([], 0, 0)

    def size(weight: Weight) -> int:
        return weight.shard_numel(job) * weight.updated_itemsize(job)

    main = [size(weight) for weight in weights if weight.updated_itemsize(job) > weight.stored_itemsize(job)]
    matrices = [weight for weight in weights if weight.for_muon and job.optimizer == "muon"]
    others = [size(weight) for weight in weights if not (weight.for_muon and job.optimizer == "muon")]
    moments = others * (int(job.momentum) if job.optimizer == "sgd" else 2 + job.amsgrad)
    momenta = [size(weight) for weight in matrices]
    if "parameters" in job.offload:  # The update then runs on the host.
        return Update([], sum(main) + sum(moments) + sum(momenta), 0)
    scratch = max(_adamw_scratch(list(map(job.device.rounded, others)), job), _muon_scratch(matrices, job))
    if "optimizer" in job.offload:
        return Update(main + momenta, sum(moments), scratch + max(int(sum(moments) * _SWAP_SHARE), *others, 0))
    return Update(main + moments + momenta, 0, scratch)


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
        itemsize = weight.updated_itemsize(job)
        updates += is_local * weight.shard_numel(job) * (itemsize if itemsize == 2 else itemsize + 2)
    return iteration + updates
