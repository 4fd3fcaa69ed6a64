"""What a parallel axis provides. Its options, and the rules that need no model, are in `Layout`."""

import abc
import contextlib
import dataclasses
import math
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from hp_census._inputs.job import Job
from hp_census._inputs.layout import Layout
from hp_census._setup.hp_packages import PlanResult
from hp_census._setup.structure import Outline


class Ranks(NamedTuple):
    """A communication group: how many ranks it has, and how far apart their numbers are."""

    size: int
    stride: int
    distinct: float = 1  # The share of an all-to-all's rows for another node that are not copies of each other.


class Axis(abc.ABC):
    name: str  # The option that gives its degree. `check`, `prepare` and `split` are called only above 1.
    searched: tuple[str, ...] = ()  # Its other options that a search may change.
    needs_mesh = False  # Whether `split` is given a device mesh of fake ranks.

    @abc.abstractmethod
    def check(self, model: Any, job: Job) -> None:
        """Raise LayoutError unless the model can be split in this way."""

    def prepare(self, model: Any, job: Job, outcome: PlanResult) -> None:  # noqa: B027
        """Change the model before the trace, on the meta device."""

    def split(self, model: Any, job: Job, mesh: Any, outcome: PlanResult) -> contextlib.AbstractContextManager[None]:
        """Change the model once it holds trace tensors. The step runs inside the block."""
        return contextlib.nullcontext()

    @abc.abstractmethod
    def groups(self, layout: Layout) -> dict[str, Ranks]:
        """The groups that its collectives name. Consecutive ranks share a node."""

    @abc.abstractmethod
    def degrees(self, job: Job, outline: Outline) -> list[int]:
        """The degrees for a search to try, given those of the axes before it. Empty if it does not suit the model."""

    def candidates(self, job: Job, degree: int, outline: Outline, free: Collection[str]) -> Iterable[Job]:
        """The jobs to try with one degree. Only the options in `free` may change."""
        changes: dict[str, Any] = {self.name: degree}
        return [dataclasses.replace(job, **changes)]


def divisors(number: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})
