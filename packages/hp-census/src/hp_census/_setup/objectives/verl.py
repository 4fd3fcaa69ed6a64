"""verl's update of an actor, or its SFT, and the passes that score completions before it.

verl scores a whole batch before the first update, in micro-batches of another size, and keeps its reference on the
host. So those passes are priced apart, beside no gradients, and take no part in the step's time.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from hp_census._setup.models import Inputs
from hp_census._setup.objectives.causal_lm import CausalLM
from hp_census._setup.objectives.frozen import Models, without_gradients
from hp_census._setup.objectives.heads import Batch, Head
from hp_census._setup.training import autocast
from hp_census._setup.weights import Weight

_CHUNK = 512  # The tokens that its fused kernels project at once.


class VerlUpdate(CausalLM):
    def forward(self, models: Models, inputs: Inputs) -> Tensor:
        return _VerlHead(self.job, models).loss(inputs[1], with_entropy=self.job.verl.trains_entropy)

    def scoring_calls(self, models: Models) -> Iterator[Callable[[], object]]:
        def score(tokens: int, with_entropy: bool) -> None:
            rows = -(-tokens * self.job.cp // self.job.seq_len)
            job = dataclasses.replace(self.job, batch_size=rows, seq_len=-(-tokens // rows) * self.job.cp)
            with without_gradients(job, models.policy):
                _VerlHead(job, models).loss(VerlUpdate(job).batch(models.policy), with_entropy=with_entropy)

        options = self.job.verl
        if options.old_policy_tokens:
            yield functools.partial(score, options.old_policy_tokens, True)
        if self.job.reference and options.reference_tokens > options.old_policy_tokens:
            yield functools.partial(score, options.reference_tokens, False)

    def reference_bytes(self, weights: Sequence[Weight]) -> int:
        return 0


class _VerlHead(Head):
    """It scores every token, those of the prompts too."""

    def loss(self, batch: Batch, *, with_entropy: bool) -> Tensor:
        if not self.job.verl.has_fused_kernels:
            return self._from_logits(batch, with_entropy)
        hidden, weight = self.operands(self.model, batch)
        if self.is_fused:
            return self.fused_log_probs(hidden, weight, batch["labels"], ("entropy",)).mean()
        with autocast(self.job):
            scores: Tensor = _Chunked.apply(hidden.flatten(0, 1), weight, with_entropy)  # type: ignore[no-untyped-call]
        return scores.mean()

    def _from_logits(self, batch: Batch, with_entropy: bool) -> Tensor:
        """The model's output lives until the loss is made, beside any copy that a temperature has divided."""
        returned = self.logits(self.model, batch)
        logits = returned.flatten(0, 1)
        if self.job.verl.has_temperature:
            logits = logits / 0.9
        entropy = self._entropy(logits).mean() if with_entropy else 0
        is_in_place = self.job.device.type == "cuda" and not with_entropy
        log_probs: Tensor = _CrossEntropy.apply(logits, self.job.device.type == "cuda", is_in_place)  # type: ignore[no-untyped-call]
        return log_probs.mean() + entropy

    def _entropy(self, logits: Tensor) -> Tensor:
        options, device = self.job.verl, self.job.device.type
        entropy: Tensor
        if options.is_compiled and device == "cuda":
            entropy = _CrossEntropy.apply(logits, True, False)  # type: ignore[no-untyped-call]
        elif options.recomputes_entropy and logits.requires_grad:
            entropy = checkpoint(_entropy, logits, device != "cpu", use_reentrant=False)
        elif options.entropy_chunk:
            chunks = (logits[at : at + options.entropy_chunk] for at in range(0, len(logits), options.entropy_chunk))
            entropy = torch.cat([_entropy(chunk.float(), False) for chunk in chunks])
        else:
            entropy = _entropy(logits, device != "cpu")
        return entropy


def _entropy(logits: Tensor, widens: bool) -> Tensor:
    """An accelerator's autocast gives the softmax in fp32."""
    probabilities = logits.softmax(-1, dtype=torch.float32 if widens else None)
    return logits.logsumexp(-1) - (probabilities * logits).sum(-1)


class _CrossEntropy(torch.autograd.Function):
    """torch_npu's kernel saves the log-softmax. FlashAttention's saves the logits, and may write the gradient there."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, saves_logits: bool, is_in_place: bool) -> Tensor:
        ctx.is_in_place = is_in_place
        ctx.save_for_backward(logits if saves_logits else logits.log_softmax(-1))
        return logits.amax(-1).float()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None, None]:
        (saved,) = ctx.saved_tensors
        return saved.detach().exp_() if ctx.is_in_place else saved.exp(), None, None


class _Chunked(torch.autograd.Function):
    """The buffers of verl's fused kernels in their torch form. `hidden` is `[N, H]` and `weight` is `[V, H]`."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, with_entropy: bool) -> Tensor:
        ctx.with_entropy = with_entropy
        ctx.save_for_backward(hidden, weight)
        return torch.cat([_entropy(_logits(chunk, weight), False) for chunk in hidden.split(_CHUNK)])

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, Tensor | None, None]:
        hidden, weight = ctx.saved_tensors
        of_hidden = torch.zeros_like(hidden)
        of_weight = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        for chunk, part in zip(hidden.split(_CHUNK), of_hidden.split(_CHUNK), strict=True):
            # It makes the weight's gradient even if that is frozen, and holds it through the next chunk.
            for_hidden, for_weight = _chunk_gradients(chunk, weight, ctx.with_entropy)
            part.add_(for_hidden)
            if of_weight is not None:
                of_weight.add_(for_weight)
        return of_hidden, of_weight, None


def _logits(hidden: Tensor, weight: Tensor) -> Tensor:
    return (hidden @ weight.to(hidden.dtype).t() / 0.9).float()


def _chunk_gradients(hidden: Tensor, weight: Tensor, with_entropy: bool) -> tuple[Tensor, Tensor]:
    logits = _logits(hidden, weight)
    probabilities, chosen = logits.softmax(-1), torch.zeros_like(logits)
    gradient = (chosen - probabilities) * 2
    if with_entropy:
        log_probabilities = logits.log_softmax(-1)
        gradient += probabilities * (log_probabilities + 1) * 2
    gradient = gradient.to(hidden.dtype) / 0.9
    return gradient @ weight.to(hidden.dtype), gradient.t() @ hidden
