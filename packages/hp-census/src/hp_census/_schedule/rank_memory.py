"""The memory of one rank through a step, whether it was composed or read from a full trace."""

from dataclasses import dataclass, field

from hp_census._trace.memory import Allocation, CallSite, Category


@dataclass
class RankMemory:
    timeline: dict[str, list[int]]  # For each phase, the bytes alive through the pass in which it peaks.
    held: dict[Category, int]  # At the peak.
    site: CallSite  # Of the peak.
    activations: list[Allocation]  # Those alive where the forward and the backward peak.
    saved: list[Allocation]  # By one micro-batch.
    parameter_bytes: int
    gradient_bytes: int
    optimizer_bytes: int
    host_bytes: int = 0
    layers: list[range] = field(default_factory=list)  # Those of each of its stages.
    micro_batches_alive: float = 1
    imbalance_bytes: int = 0  # What uneven routing may add to the peak.

    @property
    def peak(self) -> int:
        return sum(self.held.values())
