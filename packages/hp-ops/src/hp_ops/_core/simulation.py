"""Running the operators' own code as if on another chip, for the census, the compile check and the tests."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from torch import Tensor

from hp_ops._core.chips import Chip, detect_chip

if TYPE_CHECKING:
    from hp_ops._core.launch import Launch


@dataclass
class Simulation:
    """Back-end choice and tiling see `chip`, wherever the tensors are.

    A dry run is for fake tensors. It launches no kernel, reads no value, needs no Triton, and cuts each tile loop
    to the few trips that decide its memory peak.
    """

    chip: Chip
    dry_run: bool = False
    cann: str | None = None  # the CANN release that vendor limits go by; None is the installed one
    on_launch: "Callable[[Launch], None] | None" = None  # takes the place of every Triton launch
    choices: dict[str, set[str]] = field(default_factory=dict)  # filled in: operator -> back ends that ran


# Not a context variable: autograd's device threads and torch.compile must see it too.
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
    return _stack[-1].chip if _stack else detect_chip(tensor.device)


def host_integers(tensor: Tensor, *, assumed: Sequence[int]) -> list[int]:
    """Read a 1-D tensor on the host; in a dry run, where it has no values, take `assumed`."""
    return list(assumed) if is_dry_run() else tensor.tolist()
