"""GRPO and RLOO, which train the policy on completions that it has generated."""

from torch import Tensor

from hp_census._setup.models import Inputs
from hp_census._setup.objectives.causal_lm import CausalLM
from hp_census._setup.objectives.frozen import Models, as_reference, without_gradients
from hp_census._setup.objectives.heads import head_of


class GRPO(CausalLM):
    """Trainers score the completions without gradients right after generation, and so before the policy's forward."""

    @property
    def scores_old_policy(self) -> bool:
        """TRL skips that pass while each completion serves one step."""
        return self.job.head != "trl"

    @property
    def frozen_forwards(self) -> int:
        return sum((self.scores_old_policy, self.job.reference))

    def forward(self, models: Models, inputs: Inputs) -> Tensor:
        head, batch, baselines = head_of(self.job, models), inputs[1], []
        if self.scores_old_policy:
            with without_gradients(self.job, models.policy):
                baselines.append(head.score(batch, logged=("entropy",)).log_probs)
        if self.job.reference:
            with as_reference(self.job, models.policy):
                baselines.append(head.score(batch).log_probs)
        log_probs = head.score(batch, logged=("entropy",)).log_probs
        loss = log_probs.exp().mean()
        for baseline in baselines:
            loss = loss + (log_probs - baseline).exp().mean()
        return loss


class RLOO(GRPO):
    @property
    def scores_old_policy(self) -> bool:
        return True
