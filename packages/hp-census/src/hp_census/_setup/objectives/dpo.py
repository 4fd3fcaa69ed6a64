"""DPO's loss, as trainers compute it from the whole logits of a policy and then of a frozen reference."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from hp_census._setup.models import Inputs, ModelSource
from hp_census._setup.objectives.causal_lm import CausalLM
from hp_census._setup.training import autocast
from hp_census._setup.weights import Weight


class DPO(CausalLM):
    sequences_per_sample = 2  # A batch has the chosen sequences and then the rejected ones.
    reference_forwards = 1

    def forward(self, source: ModelSource, model: nn.Module, inputs: Inputs) -> Tensor:
        """The policy stands in for the reference, which has its shapes."""
        labels, selective = inputs[1]["labels"], self.job.selective_log_softmax
        batch = {name: value for name, value in inputs[1].items() if name != "labels"}

        def score() -> Tensor:
            with autocast(self.job):
                logits: Tensor = model(**batch).logits
            return logits.float()

        logits = score()  # A trainer holds these to the end, for its metrics.
        policy = _log_probabilities(logits, labels, selective)
        with torch.no_grad():
            reference = _log_probabilities(score(), labels, selective)
        chosen, rejected = (policy - reference).chunk(2)
        return -nn.functional.logsigmoid(chosen - rejected).mean()

    def extra_weight_bytes(self, weights: Sequence[Weight]) -> int:
        """The reference is stored as frozen weights are. With LoRA it is the policy, less its adapters."""
        job = self.job
        if job.lora:
            return 0
        shards = 0 if "parameters" in job.offload else sum(weight.shard_numel(job) for weight in weights)
        gathered = 0
        if job.uses_fsdp:  # FSDP leaves the root gathered, and no backward comes to free it.
            gathered = sum(weight.numel for weight in weights if not weight.unit)
        elif job.zero == 3:  # Its head is gathered while its logits are made, which is where a step of DPO peaks.
            gathered = sum(weight.numel for weight in weights if weight.is_head)
        itemsize: int = getattr(torch, job.dtype).itemsize
        return shards * (4 if job.precision == "mixed" and job.fp32_frozen else itemsize) + gathered * itemsize


def _log_probabilities(logits: Tensor, labels: Tensor, selective: bool) -> Tensor:
    """Of each whole sample, `[B]`. With `selective`, as in ms-swift, the whole log-softmax is never built."""
    if selective:
        labels = labels.roll(-1, 1)
        picked = logits.gather(2, labels[..., None].clamp_min(0))[..., 0]
        return ((picked - torch.stack([row.logsumexp(-1) for row in logits])) * (labels >= 0)).sum(-1)
    counted = labels[:, 1:] >= 0
    picked = logits[:, :-1].log_softmax(-1).gather(2, labels[:, 1:, None].clamp_min(0))
    return (picked[..., 0] * counted).sum(-1)
