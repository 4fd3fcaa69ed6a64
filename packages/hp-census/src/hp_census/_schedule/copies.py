"""The further copies of the weights that a trainer holds through the whole step."""

from collections.abc import Sequence

import torch

from hp_census._inputs.job import Job
from hp_census._setup.weights import Weight


def copied_bytes(weights: Sequence[Weight], updated: Sequence[Weight], job: Job) -> int:
    buckets = sum(weight.numel * weight.stored_itemsize(job) for weight in updated) if job.has_ddp_buckets else 0
    return buckets + _reference_bytes(weights, job)


def _reference_bytes(weights: Sequence[Weight], job: Job) -> int:
    """DPO's reference model, stored as frozen weights are. With LoRA it is the policy, less its adapters."""
    if not job.dpo or job.lora:
        return 0
    shards = 0 if "parameters" in job.offload else sum(weight.shard_numel(job) for weight in weights)
    gathered = 0
    if job.uses_fsdp:  # FSDP leaves the root gathered, and no backward comes to free it.
        gathered = sum(weight.numel for weight in weights if not weight.unit)
    elif job.zero == 3:  # Its head is gathered while its logits are made, which is where a step of DPO peaks.
        gathered = sum(weight.numel for weight in weights if weight.is_head)
    itemsize: int = getattr(torch, job.dtype).itemsize
    return shards * (4 if job.precision == "mixed" and job.fp32_frozen else itemsize) + gathered * itemsize
