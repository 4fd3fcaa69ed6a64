"""Lazy logits that carry their labels' log-probabilities, and give the means that preference trainers log.

Any other use computes the logits, as for all lazy logits. Whatever comes from them has its true gradient.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from hp_modules._layers.loss.lazy import LazyLogits, Source
from hp_modules._layers.loss.targets import IGNORED


@dataclass
class Scores:
    """What one call of the head has found. Each tensor is `[B, T]`, and 0 where the label is ignored."""

    labels: Tensor
    log_probs: Tensor
    likeliest: Tensor | None
    is_capped: bool
    means: Tensor | None = None  # each token's mean logit, ignored or not, once it has been asked for


@dataclass
class _Samples(Source):
    """Some samples of a call's logits, `[B, T, V]`."""

    whole: Source
    scores: Scores
    index: Tensor | None  # their numbers in that call, or None for all

    @property
    def shape(self) -> tuple[int, ...]:
        return self.whole.shape if self.index is None else (len(self.index), *self.whole.shape[1:])

    def values(self) -> Tensor:
        return self._picked(self.whole.values())

    def argmax(self) -> Tensor:
        if self.scores.likeliest is None:
            return self._picked(self.whole.argmax())
        ignored = self.scores.labels == IGNORED
        return self._picked(self.scores.likeliest.masked_scatter(ignored, self.product.argmax_where(ignored)))

    def means(self) -> Tensor:
        if self.scores.means is None:
            self.scores.means = self.product.means(self.scores.is_capped)
        return self._picked(self.scores.means).clone()

    def _picked(self, tensor: Tensor) -> Tensor:
        return tensor if self.index is None else tensor[self.index]


class ScoredLogits(LazyLogits):
    _source: _Samples

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and isinstance(args[0], cls) and args[0]._is_unread:
            logits, rest, options = args[0], args[1:], kwargs or {}
            if func is Tensor.mean and not rest and not options:
                return token_means(logits).mean().to(logits.dtype)
            if func is Tensor.nansum and not rest and not options:
                return (token_means(logits).nansum() * logits.shape[-1]).to(logits.dtype)
            if func is Tensor.split and len(rest) == 1 and options in ({}, {"dim": 0}):
                return tuple(logits._pick(each) for each in torch.split(_numbers(logits), *rest))
            if func is Tensor.__getitem__ and type(rest[0]) is Tensor and rest[0].dim() == 1:
                return logits._pick(_numbers(logits)[rest[0]])
        return super().__torch_function__(func, types, args, kwargs)

    def _pick(self, numbers: Tensor) -> Tensor:
        source = self._source
        return _picked(self, numbers, replace(source, index=numbers if source.index is None else source.index[numbers]))


def scored(logits: LazyLogits, scores: Scores) -> Tensor:
    if not logits._is_unread:  # A wrapper of the model has read them.
        return logits
    whole = logits._source
    return _picked(logits, None, _Samples(whole.product, whole.loss, None, whole.on_read, whole, scores, None))


def log_probs_in(logits: object, labels: Tensor) -> Tensor | None:
    """The log-probabilities `[B, T]` of these labels, 0 where they are ignored, if the logits carry just those."""
    if not isinstance(logits, ScoredLogits) or not logits._is_unread or logits._source.index is not None:
        return None
    scores = logits._source.scores
    if not torch.equal(scores.labels, labels.to(scores.labels.device)):
        return None
    log_probs = scores.log_probs if logits.requires_grad else scores.log_probs.detach()
    return log_probs.to(torch.promote_types(log_probs.dtype, torch.float32), copy=True)


def token_means(logits: ScoredLogits) -> Tensor:
    """`logits.mean(-1)`, in fp32."""
    with torch._C.DisableTorchFunctionSubclass():
        means: Tensor = _TokenMeans.apply(logits)  # type: ignore[no-untyped-call]
    return means


def _numbers(logits: Tensor) -> Tensor:
    return torch.arange(len(logits), device=logits.device)


def _picked(logits: LazyLogits, numbers: Tensor | None, source: _Samples) -> Tensor:
    with torch._C.DisableTorchFunctionSubclass():
        picked: Tensor = _Pick.apply(logits, numbers, source)  # type: ignore[no-untyped-call]
    return picked


class _Pick(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: LazyLogits, numbers: Tensor | None, source: _Samples) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.shape, ctx.numbers = logits.shape, numbers
        return ScoredLogits(source, logits.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None, None]:
        if gradient is None or ctx.numbers is None:
            return gradient, None, None
        return gradient.new_zeros(ctx.shape).index_add_(0, ctx.numbers, gradient), None, None


class _TokenMeans(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: ScoredLogits) -> Tensor:
        ctx.shape, ctx.dtype = logits.shape, logits.dtype
        return logits._source.means()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        each: Tensor = (gradient / ctx.shape[-1]).to(ctx.dtype)
        return each[..., None].expand(ctx.shape)
