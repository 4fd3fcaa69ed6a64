"""Sequence classification and reward modelling, in which a small layer takes the place of the vocabulary's."""

from typing import Any

from torch import Tensor, nn

from hp_census._errors import CensusError
from hp_census._setup.objectives.causal_lm import CausalLM
from hp_census._setup.objectives.frozen import Models
from hp_census._setup.objectives.heads import Head
from hp_census._setup.structure import embedding_and_head


def replace_head(model: Any, classes: int) -> None:
    head = embedding_and_head(model)[1]
    if not isinstance(head, nn.Linear):
        raise CensusError(f"{type(model).__name__} has no output layer that a classifier's could replace")
    model.set_output_embeddings(nn.Linear(head.in_features, classes, False, device="meta", dtype=head.weight.dtype))


class Classification(CausalLM):
    """The layer scores every token, and the loss is that of a sequence's last one."""

    def forward(self, models: Models, inputs: Any) -> Tensor:
        return Head(self.job, models).logits(models.policy, inputs[1])[:, -1].float().sum()
