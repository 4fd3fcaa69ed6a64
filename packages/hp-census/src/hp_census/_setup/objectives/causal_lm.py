"""The default objective: the model's own loss on a made-up batch, or the caller's loss on the caller's inputs."""

import inspect
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hp_census._errors import CensusError
from hp_census._inputs.job import MOST_BATCH_TOKENS, Job
from hp_census._setup.hp_packages import splits_itself
from hp_census._setup.images import add_images
from hp_census._setup.models import FromModule, Inputs, ModelSource, takes_tokens
from hp_census._setup.training import autocast
from hp_census._setup.weights import Weight
from hp_census._tensors import tensors_in


@dataclass
class CausalLM:
    """Another objective overrides what it changes."""

    job: Job
    sequences_per_sample = 1
    reference_forwards = 0  # Of a model with the trained one's shapes, which FSDP gathers too.

    def batch(self, model: nn.Module) -> dict[str, Any]:
        """The keyword arguments with which a Transformers model is called, as plain tensors."""
        job = self.job
        if not hasattr(model, "config"):
            raise CensusError(f"{type(model).__name__} is not a Transformers model, so the census needs example inputs")
        # A padding or image token would send the model down another branch, so the batch repeats an ordinary one.
        special = [value for key, value in vars(model.config).items() if re.search("(token_id|_index)$", key)]
        token = next(token for token in range(5, 100) if token not in special)
        length = job.seq_len if splits_itself(model, job) else job.seq_len // job.cp
        if job.batch_size * length > MOST_BATCH_TOKENS:
            raise CensusError(f"{job.batch_size:,} x {length:,} tokens on one rank is more than {MOST_BATCH_TOKENS:,}")
        tokens = torch.full((job.batch_size * self.sequences_per_sample, length), token, device="cpu")
        batch = {"input_ids": tokens, "labels": tokens, **(add_images(model, tokens, job) if job.images else {})}
        if job.dense_mask:
            batch["attention_mask"] = torch.empty(len(tokens), 1, length, length, dtype=torch.bool, device="meta")
        elif job.padded_from is not None and len(tokens) >= job.padded_from:
            batch["attention_mask"] = torch.ones_like(tokens)
            batch["attention_mask"][-1, -1] = 0
        parameters = inspect.signature(type(model).forward).parameters
        caches = "use_cache" in parameters or any(item.kind is item.VAR_KEYWORD for item in parameters.values())
        return {**batch, "use_cache": False} if caches else batch

    def forward(self, source: ModelSource, model: nn.Module, inputs: Inputs) -> Tensor:
        """Returns the scalar to run the backward from: the caller's loss, the model's own, or its output's sum."""
        with autocast(self.job):
            output = model(*inputs[0], **inputs[1])
            loss: Tensor | None
            if isinstance(source, FromModule) and source.loss is not None:
                loss = source.loss(output)
            elif isinstance(output, Mapping) and output.get("loss") is not None:
                loss = output["loss"]
            else:
                loss = next((tensor for tensor in tensors_in(output) if tensor.requires_grad), None)
                if takes_tokens(source) and (loss is None or loss.dim()):
                    raise CensusError(f"{source.name} returns no loss when it is given labels")
            if isinstance(loss, Tensor) and loss.requires_grad:
                return loss.sum() if loss.dim() else loss
        raise CensusError(f"{source.name} returns nothing that needs a gradient, so there is no backward to price")

    def extra_weight_bytes(self, weights: Sequence[Weight]) -> int:
        """What a rank holds of other models, through the whole step. `weights` are those of the trained one."""
        return 0
