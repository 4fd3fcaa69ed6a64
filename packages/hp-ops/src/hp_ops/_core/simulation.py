"""The state behind `hp_ops.simulation`, and the functions through which operators ask about it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from hp_ops._core.chips import Chip, detect_chip


@dataclass
class Simulation:
    """The settings and results of one simulation. `hp_ops.simulation.simulate` explains the first three fields."""

    chip: Chip
    dry_run: bool = False
    cann: str | None = None
    on_launch: Callable[[Any], None] | None = None  # If set, it gets each Triton `Launch`, which then does not run.
    choices: dict[str, set[str]] = field(default_factory=dict)  # The back ends that ran, by operator.


# This is not a context variable, because autograd's device threads and torch.compile must see it too.
_stack: list[Simulation] = []


@contextmanager
def simulate(simulation: Simulation) -> Iterator[Simulation]:
    _stack.append(simulation)
    try:
        yield simulation
    finally:
        _stack.pop()


def current_simulation() -> Simulation | None:
    return _stack[-1] if _stack else None


def is_dry_run() -> bool:
    """Whether a dry run is in progress, in which tensors have shapes but no values."""
    return bool(_stack) and _stack[-1].dry_run


def chip_of(tensor: Tensor) -> Chip:
    """The chip that is being simulated, or else the one that holds this tensor."""
    return _stack[-1].chip if _stack else detect_chip(tensor.device)


def host_integers(tensor: Tensor, *, assumed: Sequence[int]) -> list[int]:
    """Read a 1-D tensor on the host. A dry run has no values to read, and gets `assumed` instead."""
    return list(assumed) if is_dry_run() else tensor.tolist()
