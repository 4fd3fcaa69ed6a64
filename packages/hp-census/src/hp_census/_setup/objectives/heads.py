"""How each trainer gets its tokens' scores from a model, as it is and under `hp-fuse`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from hp_census._errors import CensusError
from hp_census._inputs.job import OBJECTIVES, Job
from hp_census._setup import hp_packages
from hp_census._setup.models import keeping_logits
from hp_census._setup.objectives import tiles
from hp_census._setup.objectives.frozen import Models, without_gradients
from hp_census._setup.structure import embedding_and_head
from hp_census._setup.training import autocast

Batch = Mapping[str, Any]
_DIVERGENCE_TOKENS = 512  # In a chunk of ms-swift's.


class Scores(NamedTuple):
    log_probs: Tensor  # `[B, T]`
    held: Tensor | None = None  # What the trainer keeps for its metrics, until its loss is complete.


class Head:
    """A batch's labels count in each sequence's last `job.completion_tokens` places."""

    def __init__(self, job: Job, models: Models) -> None:
        self.job, self.model = job, models.policy
        # `hp-fuse` leaves a trainer its own code where the output layer is adapted or split.
        is_plain = type(embedding_and_head(self.model)[1]) is nn.Linear and job.tp == 1
        self.is_fused = models.has_fused_loss and is_plain

    def score(self, batch: Batch, logged: Sequence[str] = ()) -> Scores:
        """`logged` names what TRL's head computes besides: the entropy, and metrics of `linear_log_probs`."""
        raise NotImplementedError

    def divergence(self, teacher: nn.Module, batch: Batch) -> Tensor:
        raise NotImplementedError

    def logits(self, model: nn.Module, batch: Batch, **options: Any) -> Tensor:
        with autocast(self.job):
            logits: Tensor = model(
                **{name: value for name, value in batch.items() if name != "labels"}, **options
            ).logits
        return logits

    def operands(self, model: nn.Module, batch: Batch, **options: Any) -> tuple[Tensor, Tensor]:
        """The hidden states `[B, T, H]` that the output layer would be given, and its weight."""
        layer, seen = embedding_and_head(model)[1], []
        if layer is None:
            raise CensusError(f"--head {self.job.head} needs a model that names its output layer")

        def take(hidden: Tensor) -> Tensor:
            seen.append(hidden)
            return hidden.new_empty(*hidden.shape[:-1], 1)

        vars(layer)["forward"] = take
        try:
            self.logits(model, batch, **options)
        finally:
            del vars(layer)["forward"]
        if len(seen) != 1:
            raise CensusError(f"--head {self.job.head} needs a model that calls its output layer once")
        return seen.pop(), layer.weight

    def fused_log_probs(self, hidden: Tensor, weight: Tensor, labels: Tensor, logged: Sequence[str] = ()) -> Tensor:
        with autocast(self.job):
            return hp_packages.linear_log_probs(hidden, weight, labels, logged, self.job.backend)


class LlamaFactory(Head):
    """It takes the log-softmax of the whole logits in fp32, the prompts' included."""

    def score(self, batch: Batch, logged: Sequence[str] = ()) -> Scores:
        labels = batch["labels"]
        if self.is_fused and not (self.job.reads_logits and torch.is_grad_enabled()):
            hidden, weight = self.operands(self.model, batch)
            # Its lazy logits hold a copy of the hidden states.
            return Scores(self.fused_log_probs(hidden, weight, labels.roll(-1, 1)), hidden.detach().clone())
        logits = self.logits(self.model, batch).float()
        picked = logits[:, :-1].log_softmax(-1).gather(2, labels[:, 1:, None].clamp_min(0))
        return Scores(picked[..., 0] * (labels[:, 1:] >= 0), logits)


class Swift(Head):
    """It builds the logits of the completions alone, and normalises them one sequence at a time."""

    def score(self, batch: Batch, logged: Sequence[str] = ()) -> Scores:
        kept = keeping_logits(self.model, self.job.completion_tokens + 1)
        # `hp-fuse` has no stand-in for its KTO, or for its pairs without a reference.
        is_cpo = self.job.dpo and not self.job.reference
        if self.is_fused and self.job.objective != "kto" and not is_cpo:
            hidden, weight = self.operands(self.model, batch, **kept)
            labels = batch["labels"][:, -hidden.shape[1] :].roll(-1, 1)
            is_lazy = not OBJECTIVES[self.job.objective].generates
            return Scores(self.fused_log_probs(hidden, weight, labels), hidden.detach().clone() if is_lazy else None)
        logits = self._returned_logits(self.model, batch)
        labels = batch["labels"][:, -logits.shape[1] :].roll(-1, 1)
        if OBJECTIVES[self.job.objective].generates:  # It applies the temperature in place, to a view.
            logits, labels = logits[:, :-1].div_(0.9), labels[:, :-1]
        index = labels[..., None].clamp_min(0)
        chosen_loss, chosen = logits.new_zeros(()), slice(len(logits) // 2)
        if is_cpo:  # CPO, SimPO and ORPO add the chosen answers' cross-entropy.
            chosen_loss = nn.functional.cross_entropy(logits[chosen].flatten(0, 1), index[chosen].flatten())
        if logits.dtype == torch.float32:
            log_probs = logits.gather(2, index)[..., 0] - torch.stack([row.logsumexp(-1) for row in logits])
            return Scores(log_probs * (labels >= 0) - chosen_loss)
        rows = [row.log_softmax(-1).gather(1, each)[:, 0] for row, each in zip(logits, index, strict=True)]
        return Scores(torch.stack(rows) * (labels >= 0) - chosen_loss, logits if self.job.dpo else None)

    def divergence(self, teacher: nn.Module, batch: Batch) -> Tensor:
        """Autograd saves each chunk's terms, fused or not."""
        whole = [self._returned_logits(self.model, batch)]
        with without_gradients(self.job, teacher, has_trained_weights=False):
            whole.append(self._returned_logits(teacher, batch))
        counted = (batch["labels"][:, -whole[0].shape[1] :].roll(-1, 1) >= 0).nonzero(as_tuple=True)
        copies = [logits[counted] for logits in whole]
        classes = max(each.shape[1] for each in copies)  # It pads the smaller vocabulary.
        student, target = (
            (each if each.shape[1] == classes else nn.functional.pad(each, (0, classes - each.shape[1]))) / 0.9
            for each in copies
        )
        chunks = (slice(start, start + _DIVERGENCE_TOKENS) for start in range(0, len(student), _DIVERGENCE_TOKENS))
        return torch.cat([_divergence(student[chunk], target[chunk], self.job.divergence_beta) for chunk in chunks])

    def _returned_logits(self, model: nn.Module, batch: Batch) -> Tensor:
        """accelerate widens what a model returns, unless DeepSpeed runs it."""
        logits = self.logits(model, batch, **keeping_logits(model, self.job.completion_tokens + 1))
        return logits if self.job.zero else logits.float()


class Trl(Head):
    """It never builds the logits. Off a GPU, its own head scores the prompts too."""

    def score(self, batch: Batch, logged: Sequence[str] = ()) -> Scores:
        hidden, weight = self.operands(self.model, batch)
        first = -1 - self.job.completion_tokens if self.is_fused or self._has_kernels else 0
        scored = hidden[:, first:-1].flatten(0, 1)
        if self.is_fused:
            labels = batch["labels"][:, first + 1 :].flatten()
            log_probs = self.fused_log_probs(scored, weight, labels, logged)
        else:
            log_probs = self._chunked(tiles.log_probs_work(logged), scored, weight)
        return Scores(log_probs.view(len(hidden), -1))

    def divergence(self, teacher: nn.Module, batch: Batch) -> Tensor:
        hidden, weight = self.operands(self.model, batch)
        with without_gradients(self.job, teacher, has_trained_weights=False):
            teacher_hidden, teacher_weight = self.operands(teacher, batch)
        if len(teacher_weight) != len(weight):
            sizes = f"{len(teacher_weight):,} tokens against {len(weight):,}"
            raise CensusError(f"TRL needs a teacher with the student's vocabulary, and --teacher has {sizes}")
        ours, theirs = (
            each[:, -1 - self.job.completion_tokens : -1].flatten(0, 1) for each in (hidden, teacher_hidden)
        )
        if not self.is_fused:
            return self._chunked(tiles.DIVERGENCE, ours, weight, theirs, teacher_weight)
        with autocast(self.job):
            return hp_packages.linear_divergence(ours, weight, theirs, teacher_weight, self.job.backend)

    @property
    def _has_kernels(self) -> bool:
        return self.job.device.type == "cuda"

    def _chunked(self, work: tiles.Work, *operands: Tensor) -> Tensor:
        with autocast(self.job):
            scores: Tensor = tiles.ChunkedHead.apply(work, self._has_kernels, *operands)  # type: ignore[no-untyped-call]
        return scores


class _InPlaceCrossEntropy(torch.autograd.Function):
    """The memory of Megatron's: an fp32 copy of the logits `[B, T, V]` becomes the softmax, and then the gradient."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor) -> Tensor:
        softmax = logits.to(torch.float32, copy=True)
        sums = softmax.sub_(softmax.amax(-1, keepdim=True)).exp_().sum(-1, keepdim=True)
        ctx.dtype = logits.dtype
        ctx.save_for_backward(softmax.div_(sums))
        return sums[..., 0].log()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        softmax: Tensor = ctx.saved_tensors[0]
        return softmax.mul_(gradient[..., None]).to(ctx.dtype)


class Megatron(Swift):
    """Its model returns each token's cross-entropy, the prompts' included, from logits that TP leaves split."""

    def score(self, batch: Batch, logged: Sequence[str] = ()) -> Scores:
        logits = self.logits(self.model, batch)
        local = logits.to_local() if isinstance(logits, DTensor) else logits
        return Scores(-_InPlaceCrossEntropy.apply(local))  # type: ignore[no-untyped-call]


_HEADS: dict[str | None, type[Head]] = {"llamafactory": LlamaFactory, "ms-swift": Swift, "trl": Trl}


def head_of(job: Job, models: Models) -> Head:
    return (_HEADS[job.head] if job.megatron is None else Megatron)(job, models)


def _divergence(student: Tensor, teacher: Tensor, beta: float) -> Tensor:
    """Of two `[N, V]` tensors of logits, for each token. Between 0 and 1, `beta` changes no size."""

    def kl(first: Tensor, second: Tensor) -> Tensor:
        return (first.exp() * (first - second)).sum(-1)

    student, teacher = student.log_softmax(-1), teacher.log_softmax(-1)
    if beta == 0:
        return kl(teacher, student)
    if beta == 1:
        return kl(student, teacher)
    mixture = torch.stack([student - math.log(2), teacher - math.log(2)]).logsumexp(0)
    return (kl(teacher, mixture) + kl(student, mixture)) / 2
