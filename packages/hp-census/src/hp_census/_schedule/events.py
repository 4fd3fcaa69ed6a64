"""The events of a rank's step. A strategy lists them, and memory, time and the search's estimate read that list."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from hp_census._schedule.pipeline import Stage
from hp_census._schedule.profile import Segment, Span
from hp_census._setup.weights import Weight
from hp_census._trace.memory import Category

# The segments whose kernels a transfer overlaps: the one before the event, the one after it, or as many of the later
# ones as it needs. With None the pass waits for it.
Overlap = Literal["previous", "next", "later"] | None


class Enter(NamedTuple):
    """A pass reaches a segment. The segment's spans follow, each an event of its own, once its weights are there."""

    segment: Segment


class Allocate(NamedTuple):
    category: Category
    nbytes: int  # A negative size frees.


class Scratch(NamedTuple):
    """A moment at which memory may peak, with bytes that are freed again at once."""

    site: tuple[str, str]  # The module and the operator.
    nbytes: int = 0


class Collective(NamedTuple):
    """A gather of weights, or a reduction of gradients."""

    kind: str
    nbytes: int  # Of the larger side, in all the calls together.
    group: str
    calls: int
    overlap: Overlap


class HostCopy(NamedTuple):
    nbytes: int
    overlap: Overlap


class Kernels(NamedTuple):
    """Launches that are not in the trace, and that only move memory."""

    part: str  # Of the step's time.
    nbytes: int
    launches: int = 1


class Send(NamedTuple):
    """A pass has left its last segment, and sends the result to the neighbouring stage, if there is one."""

    nbytes: int


class Update(NamedTuple):
    weights: Sequence[Weight]
    state: list[int]  # The size of each tensor that the optimizer keeps on the device, main copies included.
    host_bytes: int = 0
    scratch: int = 0
    partitions: int = 1  # Among how many ranks the update of each stored weight is divided.


Event = Enter | Span | Allocate | Scratch | Collective | HostCopy | Kernels | Send | Update


@dataclass(eq=False)
class PassEvents:
    """One micro-batch's forward or backward through a stage. Like passes share one object, so readers can cache."""

    phase: str
    chunk: int
    stage: Stage
    events: list[Event]
