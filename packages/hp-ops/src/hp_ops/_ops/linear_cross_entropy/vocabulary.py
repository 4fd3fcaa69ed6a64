"""The loss when each rank of a group holds some rows of the weight, and so some columns of the logits.

A back end's softmax runs unchanged on this rank's columns. The ranks then exchange two numbers a token, by which each
turns its own softmax into its part of the whole one.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor


class Share(NamedTuple):
    """This rank's share of a vocabulary of `classes`, which is cut in rank order as `torch.chunk` cuts it."""

    group: "dist.ProcessGroup"
    classes: int

    @classmethod
    def named(cls, group_name: str, classes: int) -> "Share":
        """A custom op can take only a group's name."""
        return cls(dist.distributed_c10d._resolve_process_group(group_name), classes)  # type: ignore[arg-type,attr-defined,unused-ignore]

    @property
    def first(self) -> int:
        return self.group.rank() * self._most

    @property
    def size(self) -> int:
        return min(self._most, self.classes - self.first)

    @property
    def _most(self) -> int:
        return -(-self.classes // self.group.size())

    def exchange(self, *columns: Tensor) -> tuple[Tensor, ...]:
        """Each `[T]` column as `[ranks, T]`. Every collective library has an all-reduce, so that does the gathering."""
        table = columns[0].new_zeros((self.group.size(), len(columns), len(columns[0])))
        table[self.group.rank()] = torch.stack(columns)
        dist.all_reduce(table, group=self.group)
        return table.unbind(1)

    def likeliest(self, values: Tensor, places: Tensor) -> Tensor:
        """The argmax over all ranks, from each one's largest logits and their columns, `[T]`. The first tie wins."""
        values, places = self.exchange(values, places.to(values.dtype))  # fp32 holds any column's number.
        winners = values.argmax(0, keepdim=True)
        return places.gather(0, winners)[0].long() + winners[0] * self._most

    def softmax(
        self, local_softmax: Callable[..., None], scale: Callable[..., None], logits: Tensor, targets: Tensor,
        losses: Tensor, gain: Tensor | None, logit_scale: float, softcap: float | None, differentiate: bool,
    ) -> None:  # fmt: skip
        """What `local_softmax` would give for whole rows. logits is `[T, size]`, and targets count from class 0."""
        # A token whose target is on another rank stands on one of our columns, which is corrected afterwards.
        wanted = targets.long() - self.first
        columns = wanted.clamp(0, logits.shape[1] - 1)
        is_ours = columns == wanted
        picked = logits.gather(1, columns[:, None])[:, 0].to(losses.dtype) * logit_scale
        if softcap is not None:
            picked = softcap * torch.tanh(picked / softcap)
        local_softmax(logits, columns, losses, gain, logit_scale, softcap, differentiate)
        own_log_sum = losses + picked
        log_sums, target_logits = self.exchange(own_log_sum, torch.where(is_ours, picked, 0))
        log_sum = log_sums.logsumexp(0)
        losses.copy_(log_sum - target_logits.sum(0))
        if not differentiate:
            return
        scale(logits, (own_log_sum - log_sum).exp_(), None)
        d_picked = torch.where(is_ours, (picked - log_sum).expm1(), (picked - log_sum).exp())
        if softcap is not None:
            d_picked *= 1 - (picked / softcap).square()
        if gain is not None:
            d_picked *= gain
        logits.scatter_(1, columns[:, None], d_picked.to(logits.dtype)[:, None])
