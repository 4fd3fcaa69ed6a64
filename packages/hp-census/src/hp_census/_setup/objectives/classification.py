"""Sequence classification, reranking and reward modelling, in which a few scores take the place of the logits."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from hp_census._errors import CensusError
from hp_census._inputs.unpriced import Adds
from hp_census._setup.objectives.causal_lm import CausalLM
from hp_census._setup.objectives.frozen import Models
from hp_census._setup.objectives.heads import Head
from hp_census._setup.structure import embedding_and_head, unwrapped
from hp_census._setup.training import autocast


def replace_head(model: Any, classes: int) -> None:
    head = embedding_and_head(model)[1]
    if not isinstance(head, nn.Linear):
        raise CensusError(f"{type(model).__name__} has no output layer that a classifier's could replace")
    model.set_output_embeddings(nn.Linear(head.in_features, classes, False, device="meta", dtype=head.weight.dtype))


class Classification(CausalLM):
    """The layer scores every token, and the loss is that of a sequence's last one."""

    def forward(self, models: Models, inputs: Any) -> Tensor:
        if self.job.classifier == "value":
            return self._values(models.policy, inputs[1])[:, -1].sum()
        head = Head(self.job, models)
        if self.job.classifier == "layer":
            return head.logits(models.policy, inputs[1])[:, -1].float().sum()
        hidden, weight = head.operands(models.policy, inputs[1])
        with autocast(self.job):
            return nn.functional.linear(hidden, weight[torch.arange(2)])[:, -1].float().sum()

    def _values(self, model: nn.Module, batch: Any) -> Tensor:
        """Under a value head the model still takes its own loss, and its logits are widened. Both are dropped."""
        seen: list[Tensor] = []
        decoder: nn.Module = unwrapped(model).get_decoder()
        with decoder.register_forward_hook(lambda module, args, output: seen.append(output[0])), autocast(self.job):
            output = model(**batch)
            values = nn.functional.dropout(seen.pop(), 0.1).float().sum(-1)
            if not self.job.is_ours:
                output.logits.float()
        return values

    def unpriced(self) -> Iterator[str]:
        if self.job.classifier == "value" and self.job.is_ours:
            yield Adds("the logits that a value head reads, which the fused loss does not build")
