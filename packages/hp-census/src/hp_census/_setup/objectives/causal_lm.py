"""The default objective: the model's own loss on a made-up batch, or the caller's loss on the caller's inputs."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hp_census._errors import CensusError
from hp_census._inputs.job import MOST_BATCH_TOKENS, Job
from hp_census._inputs.unpriced import Adds
from hp_census._setup.chunked_loss import chunked_cross_entropy
from hp_census._setup.hp_packages import splits_itself
from hp_census._setup.images import add_images
from hp_census._setup.models import FromModule, Inputs, ordinary_token, takes_tokens
from hp_census._setup.objectives.frozen import Models, frozen_model_bytes
from hp_census._setup.objectives.heads import Head, head_of
from hp_census._setup.training import autocast
from hp_census._setup.weights import Weight
from hp_census._tensors import tensors_in


@dataclass
class CausalLM:
    """Another objective overrides what it changes."""

    job: Job

    @property
    def frozen_forwards(self) -> int:
        """The passes without gradients in a micro-batch. For each, a sharded model is gathered once more."""
        return 0

    def batch(self, model: nn.Module) -> dict[str, Any]:
        """The keyword arguments with which a Transformers model is called, as plain tensors."""
        job = self.job
        if not hasattr(model, "config"):
            raise CensusError(f"{type(model).__name__} is not a Transformers model, so the census needs example inputs")
        length = job.seq_len if splits_itself(model, job) else job.seq_len // job.cp
        if (rows := job.batch_size * job.documents) * length > MOST_BATCH_TOKENS:
            raise CensusError(f"{rows:,} x {length:,} tokens on one rank is more than {MOST_BATCH_TOKENS:,}")
        tokens = torch.full((job.batch_size * job.sequences_per_sample, length), ordinary_token(model), device="cpu")
        batch = {"input_ids": tokens, "labels": tokens, **(add_images(model, tokens, job) if job.images else {})}
        if job.head is not None:
            batch["labels"] = tokens.masked_fill(
                torch.arange(length, device="cpu") < length - job.completion_tokens, -100
            )
        if job.dense_mask:
            batch["attention_mask"] = torch.empty(len(tokens), 1, length, length, dtype=torch.bool, device="meta")
        elif job.padded_from is not None and len(tokens) >= job.padded_from:
            batch["attention_mask"] = torch.ones_like(tokens)
            batch["attention_mask"][-1, -1] = 0
        parameters = inspect.signature(type(model).forward).parameters
        caches = "use_cache" in parameters or any(item.kind is item.VAR_KEYWORD for item in parameters.values())
        return {**batch, "use_cache": False} if caches else batch

    def forward(self, models: Models, inputs: Inputs) -> Tensor:
        """Returns the scalar to run the backward from: the caller's loss, the model's own, or its output's sum."""
        if self.job.head is not None or (self.job.megatron and not self.job.mtp_layers):
            return -head_of(self.job, models).score(inputs[1], logged=("entropy", "is_top1")).log_probs.mean()
        if (self.job.splits_half_loss or self.job.split_loss_chunk) and self.job.cp > 1 and not models.has_fused_loss:
            return self._split_loss(Head(self.job, models).logits(models.policy, inputs[1]), inputs[1]["labels"])
        if self.job.token_weights:
            return self._weighted_loss(models, inputs[1])
        source = models.source
        with autocast(self.job):
            output = models.policy(*inputs[0], **inputs[1])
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

    def _split_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """ms-swift's loss on a rank's part of the sequences. In chunks, it saves the logits and no softmax."""
        logits, labels = (logits if self.job.splits_half_loss else logits.float()).flatten(0, 1), labels.flatten()
        if self.job.split_loss_chunk is None:
            return nn.functional.cross_entropy(logits, labels, reduction="none").sum()
        return chunked_cross_entropy(logits, self.job.split_loss_chunk)

    def _weighted_loss(self, models: Models, batch: Mapping[str, Any]) -> Tensor:
        """LLaMA-Factory weighs each token: EAFT by ranking a copy of the logits, and DFT by the token's own loss."""
        logits = Head(self.job, models).logits(models.policy, batch)
        if self.job.precision == "mixed":  # accelerate then widens the model's output, and drops the original.
            logits = logits.float()
        wide = logits.float().flatten(0, 1)
        losses = nn.functional.cross_entropy(wide, batch["labels"].flatten(), reduction="none")
        with torch.no_grad():
            weights = wide.clone().amax(-1) if self.job.token_weights == "eaft" else losses.neg().exp()
        return (losses * weights).sum()

    def scoring_calls(self, models: Models) -> Iterator[Callable[[], object]]:
        """The passes without gradients that come before a step, on batches of their own."""
        return iter(())

    def reference_bytes(self, weights: Sequence[Weight]) -> int:
        """`weights` are the policy's. With LoRA the reference shares them."""
        return frozen_model_bytes(self.job, weights) if self.job.reference and not self.job.lora else 0

    def unpriced(self) -> Iterator[str]:
        """What the objective adds in this layout, beyond what is priced."""
        job = self.job
        if job.head == "trl" and job.uses_fsdp and (job.teacher or (job.reference and not job.lora)):
            yield Adds(f"TRL's gathering of the whole {'teacher' if job.teacher else 'reference'} as one FSDP unit")
        if job.rollout in ("colocate", "server") and (job.uses_fsdp or (job.zero == 3 and not job.weight_sync)):
            yield Adds("the gathering of the weights that are sent to the rollout engine")
