"""All that the set-up and the trace found out about a job."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import nn

from hp_census._setup.device_map import Placement
from hp_census._setup.hp_packages import PlanResult
from hp_census._setup.structure import decoder_layers
from hp_census._setup.weights import Weight
from hp_census._trace.costs import Cost
from hp_census._trace.step import StepTrace


@dataclass
class TracedRun:
    model: nn.Module
    step: StepTrace
    weights: list[Weight]
    parameters: int  # On all ranks together.
    outcome: PlanResult
    backends: Mapping[str, set[str]]  # The back ends of hp-ops' operators, and the kernels behind torch's attention.
    traced_update: bool  # Whether the optimizer's step is part of the trace.
    costs: list[Cost]
    teacher: list[Weight]
    generation_bytes: int  # The peak of the model's own generation, less its weights.
    scoring_bytes: int = 0  # The same for the passes that score a batch before its first update.
    placement: Placement | None = None  # Under a device map.
    uncounted: str | None = None  # Why the costs were asked for and are missing.

    @property
    def decoder(self) -> list[str]:
        return [layer.name for layer in decoder_layers(self.model)]

    def layer_sizes(self) -> list[tuple[int, int]]:
        """Under a budget, the bytes that each of the decoder's layers could keep: of its attention, and of the rest."""
        recorded = {each.layer: each.recorded.layer for each in self.step.memory.replayed}
        pinned = (self.outcome.pinned.get(recorded.get(name, name)) for name in self.decoder)
        return [(each and each.size) or (0, 0) for each in pinned]

    def updated_weights(self) -> list[Weight]:
        return [weight for weight in self.weights if weight.name in self.step.gradients]
