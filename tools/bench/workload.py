"""What is measured: one contender's forward and backward on one subject, an operator or a model."""

import itertools
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from hp_ops._conformance.compare import Results, incoming_gradient, outputs_of, with_leaves


@dataclass(frozen=True)
class Job:
    subject: str
    contender: str
    device: str
    dtype: torch.dtype
    tokens: int | None  # None is the subject's own count


class Unavailable(Exception):
    """A contender cannot take part, for a reason that leaves its process sound."""


@dataclass
class Workload:
    function: Callable[..., Any]
    arguments: dict[str, Any]
    # Results in the reference's names and layouts, and the relative error that they may have.
    results: Callable[[], Results]
    tolerance: float
    frozen: Collection[str] = ()
    model: torch.nn.Module | None = None
    _gradients: list[Tensor] = field(default_factory=list)

    def fresh(self) -> "Step":
        """Every run gets its own tensors, because some peers write into their arguments and incoming gradients."""
        if not self._gradients:
            first = self._step([]).forward()
            self._gradients = [incoming_gradient(root) for root in first]
        return self._step([gradient.clone() for gradient in self._gradients])

    def _step(self, gradients: list[Tensor]) -> "Step":
        return Step(self.function, with_leaves(copies(self.arguments), self.frozen), gradients, self.model)


@dataclass
class Step:
    function: Callable[..., Any]
    arguments: dict[str, Any]
    gradients: list[Tensor]
    model: torch.nn.Module | None

    @property
    def inputs(self) -> list[Tensor]:
        weights = [] if self.model is None else [*self.model.parameters(), *self.model.buffers()]
        return [value for value in self.arguments.values() if isinstance(value, Tensor)] + weights

    def forward(self) -> list[Tensor]:
        """The outputs that have a gradient."""
        return [output for output in outputs_of(self.function(**self.arguments)) if output.requires_grad]

    def run(self) -> None:
        roots = self.forward()
        if roots:
            leaves = [tensor for tensor in self.inputs if tensor.requires_grad]
            torch.autograd.grad(roots, leaves, self.gradients, allow_unused=True)


def peak_bytes(step: Step, device: str) -> int:
    if device != "cpu":
        module = torch.get_device_module(device)
        module.reset_peak_memory_stats()
        before = module.memory_allocated()
        step.run()
        return int(module.max_memory_allocated() - before)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        step.run()
    recorded: Any = profiler.profiler
    events = [event for event in recorded.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return int(max(itertools.accumulate((event.nbytes() for event in events), initial=0)))


def copies(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: value.clone() if isinstance(value, Tensor) else value for name, value in arguments.items()}
