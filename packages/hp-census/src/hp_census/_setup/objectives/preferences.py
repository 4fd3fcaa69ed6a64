"""DPO and KTO, which compare the policy's log-probabilities of given answers with a frozen reference's."""

from torch import Tensor, nn

from hp_census._setup.models import Inputs
from hp_census._setup.objectives.causal_lm import CausalLM
from hp_census._setup.objectives.frozen import Models, as_reference, without_gradients
from hp_census._setup.objectives.heads import head_of


class DPO(CausalLM):
    @property
    def frozen_forwards(self) -> int:
        return 1 if self.job.reference else 0

    def forward(self, models: Models, inputs: Inputs) -> Tensor:
        head, batch = head_of(self.job, models), inputs[1]
        policy = head.score(batch, logged=("entropy", "mean_logits", "is_top1"))
        ratios = policy.log_probs.sum(-1)
        if self.job.reference:
            with as_reference(self.job, models.policy):
                reference = head.score(batch).log_probs.sum(-1)
            ratios = ratios - reference
        chosen, rejected = ratios.chunk(2)
        return -nn.functional.logsigmoid(chosen - rejected).mean()


class KTO(CausalLM):
    """Each model also scores a batch of mismatched answers, of the same shape, to estimate their KL divergence."""

    @property
    def frozen_forwards(self) -> int:
        return 3 if self.job.reference else 1

    def forward(self, models: Models, inputs: Inputs) -> Tensor:
        head, batch = head_of(self.job, models), inputs[1]
        logged = ("entropy", "mean_logits")
        policy = head.score(batch, logged)
        ratios = policy.log_probs.sum(-1)
        with without_gradients(self.job, models.policy):
            divergence = head.score(batch, logged).log_probs.sum(-1)
        if self.job.reference:
            with as_reference(self.job, models.policy):
                reference = head.score(batch)
                divergence = divergence - head.score(batch).log_probs.sum(-1)
            ratios = ratios - reference.log_probs.sum(-1)
        return (divergence.mean() - ratios).sigmoid().mean()
