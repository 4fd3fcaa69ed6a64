"""The state behind `hp_ops.simulation`, and the functions through which operators ask about it."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor

from hp_ops._core.chips import Chip, detect_chip


class Observer(Protocol):
    """Is told what a dry run leaves out that no dispatch mode can see: hp-ops' own kernels, and its reads of values.

    An observer may also define `core_work(vector_steps, copied_bytes, waits)`. On an Ascend A2 or A3 that follows the
    `launch` of each Triton kernel, with estimates from the compiler's plan: the busiest vector core's passes over 256
    bytes, all cores' copies to and from global memory, and that vector core's waits for its cube core.
    """

    def launch(self, name: str, matmul_flops: Mapping[str, int], bytes_moved: int, written: Sequence[Tensor]) -> None:
        """One Triton or bundled Ascend C kernel would have run, and may have changed the tensors `written`.

        `matmul_flops` is by the operands' precision: a dtype's name such as "bfloat16", or "tf32" or "tf32x3".
        `bytes_moved` counts a tensor's bytes at most once as read and once as written.
        """

    def read(self, tensor: Tensor) -> list[int] | None:
        """The host would have waited for this 1-D tensor. Return its values, or None to let hp-ops assume some."""


@dataclass
class Simulation:
    """The settings and results of one simulation. `hp_ops.simulation.simulate` explains the first three fields."""

    chip: Chip
    dry_run: bool = False
    cann: str | None = None
    on_launch: Callable[[Any], None] | None = None  # If set, it gets each Triton `Launch`, which then does not run.
    choices: dict[str, set[str]] = field(default_factory=dict)  # The back ends that ran, by operator.
    observer: Observer | None = None
    faults: dict[object, str | None] = field(default_factory=dict)  # What the self-check has found in this simulation.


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


def current_observer() -> Observer | None:
    return _stack[-1].observer if _stack else None


class _Retiled(threading.local):
    chip: Chip | None = None


_retiled = _Retiled()


def run_as_on(chip: Chip, function: Callable[..., None], *arguments: Any) -> None:
    """Call a back end's function, which then takes its tiles and grids from `chip`."""
    outer, _retiled.chip = _retiled.chip, chip
    try:
        function(*arguments)
    finally:
        _retiled.chip = outer


def chip_of(tensor: Tensor) -> Chip:
    """The chip that is being simulated, or else the one that holds this tensor, as `hp-ops tune` has set it."""
    return _stack[-1].chip if _stack else _retiled.chip or detect_chip(tensor.device)


def host_integers(tensor: Tensor, *, assumed: Sequence[int]) -> list[int]:
    """Read a 1-D tensor on the host. A dry run gets `assumed` instead, unless its observer knows the values."""
    if not is_dry_run():
        return tensor.tolist()
    known = None if (observer := current_observer()) is None else observer.read(tensor)
    return list(assumed) if known is None else known
