"""The further copies of the weights that a trainer holds through the whole step."""

from collections.abc import Sequence

from hp_census._inputs.job import Job
from hp_census._setup.objectives import objective_of
from hp_census._setup.weights import Weight


def copied_bytes(weights: Sequence[Weight], updated: Sequence[Weight], job: Job) -> int:
    buckets = sum(weight.numel * weight.stored_itemsize(job) for weight in updated) if job.has_ddp_buckets else 0
    return buckets + objective_of(job).extra_weight_bytes(weights)
