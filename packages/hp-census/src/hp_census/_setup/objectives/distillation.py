"""Distillation, which lowers the divergence between a teacher's distribution and the student's at each token."""

from torch import Tensor

from hp_census._setup.models import Inputs
from hp_census._setup.objectives.causal_lm import CausalLM
from hp_census._setup.objectives.frozen import Models
from hp_census._setup.objectives.heads import head_of


class Distillation(CausalLM):
    @property
    def frozen_forwards(self) -> int:
        return 1

    def forward(self, models: Models, inputs: Inputs) -> Tensor:
        assert models.teacher is not None
        return head_of(self.job, models).divergence(models.teacher, inputs[1]).mean()
