"""A head whose ranks each hold some rows of the weight, and so some columns of the logits.

A back end adds up this rank's columns, and the ranks merge their sums. The gradient then needs nothing more from them.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hp_ops._core.backends import OWN_BACKENDS
from hp_ops._core.operator import Operator
from hp_ops._ops.linear_log_probs.softmax import Sums


@dataclass(frozen=True)
class Share:
    """This rank's share of a vocabulary of `classes`, which is cut in rank order as `torch.chunk` cuts it."""

    group: "dist.ProcessGroup"
    classes: int

    @classmethod
    def checked(cls, group: "dist.ProcessGroup | None", classes: int | None, weight: Tensor) -> "Share | None":
        """The share that a caller describes, of which `weight` must be the rows."""
        if (group is None) != (classes is None):
            raise ValueError("group and classes must be given together")
        if group is None or classes is None:
            return None
        share = cls(group, classes)
        if len(weight) != share.size:
            raise ValueError(
                f"this rank's share of {classes} classes is {share.size} rows, but weight has {len(weight)}"
            )
        return share

    @classmethod
    def named(cls, group_name: str, classes: int) -> "Share | None":
        """The reverse of `name_and_classes`."""
        if not group_name:
            return None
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

    def add(self, *columns: Tensor) -> None:
        """Replace each `[T]` column with its sum over the ranks."""
        for column, terms in zip(columns, self.exchange(*columns), strict=True):
            torch.sum(terms, 0, out=column)

    def likeliest(self, values: Tensor, places: Tensor) -> Tensor:
        """The argmax over all ranks, from each one's largest logits and their columns, `[T]`. The first tie wins."""
        values, places = self.exchange(values, places.to(values.dtype))  # fp32 holds any column's number.
        winners = values.argmax(0, keepdim=True)
        return places.gather(0, winners)[0].long() + winners[0] * self._most

    def merge(self, sums: Sums) -> None:
        """Turn the sums of this rank's columns into those of whole rows, in place."""
        names = [name for name in Sums._fields if getattr(sums, name) is not None]
        ranks = dict(zip(names, self.exchange(*(getattr(sums, name) for name in names)), strict=True))
        torch.amax(ranks["peak"], 0, out=sums.peak)
        gaps = ranks["peak"] - sums.peak
        factors = gaps.exp()
        torch.sum(ranks["total"] * factors, 0, out=sums.total)
        if sums.weighted is not None:
            torch.sum((ranks["weighted"] + gaps * ranks["total"]) * factors, 0, out=sums.weighted)
        if sums.squares is not None:
            torch.sum(ranks["squares"] * factors.square(), 0, out=sums.squares)
        if sums.plain is not None:
            torch.sum(ranks["plain"], 0, out=sums.plain)


def name_and_classes(share: Share | None, weight: Tensor) -> tuple[str, int]:
    """A share as a custom op can take it. A head that is whole has no group's name."""
    return ("", weight.shape[0]) if share is None else (share.group.group_name, share.classes)


def first_class(group_name: str, classes: int) -> int:
    share = Share.named(group_name, classes)
    return 0 if share is None else share.first


def check_backend(operator: str, backend: str, share: Share | None) -> None:
    if share is not None and backend not in OWN_BACKENDS:
        raise ValueError(f"backend {backend!r} cannot run {operator} on a share of the classes")


def run_shared(
    operator: Operator[Any], function: Callable[..., Any], group: "dist.ProcessGroup | None", classes: int | None,
    *operands: Tensor, **options: Any,
) -> Any:  # fmt: skip
    """Call the operator's public `function`, whose weight is this rank's share if there is a `group`."""
    if group is None and classes is None:
        return function(*operands, **options)
    call = inspect.signature(function).bind(*operands, **options)
    call.apply_defaults()
    backend = operator.resolve(call.arguments.pop("backend"), call.arguments)
    share = Share.checked(group, classes, call.arguments["weight"])
    check_backend(operator.name, backend, share)
    return operator.run(backend, {**call.arguments, "share": share})
