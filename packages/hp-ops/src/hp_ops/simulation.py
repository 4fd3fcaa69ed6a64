"""Run hp-ops as it would run on another chip, with or without real tensors.

This is how a tool on a laptop learns which back ends a job would use on an NPU, and what they would allocate.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from hp_ops._core import simulation
from hp_ops._core.chips import CHIPS
from hp_ops._core.kernel_op import find_kernel_op
from hp_ops._core.simulation import Observer, is_dry_run

__all__ = ["CustomOp", "Observer", "Record", "find_custom_op", "is_dry_run", "simulate"]


@dataclass(frozen=True)
class Record:
    """What happened inside a `simulate` block. It fills as the block runs, and later releases may add fields."""

    choices: dict[str, set[str]]  # The back ends that ran, by the operator's name.


@dataclass(frozen=True)
class CustomOp:
    """One of the ops in `torch.ops.hp`, as a `TorchDispatchMode` needs to know it.

    `run(*args)` takes the op's arguments and runs its back end directly. A mode that calls it while the mode is
    active sees each scratch buffer and torch call inside the op, even on fake tensors. `kind` is "attention" for
    dense and sparse attention, and None for an op that declares no kind. Later releases may add kinds.
    """

    run: Callable[..., Any]
    kind: str | None


@contextmanager
def simulate(
    chip: str, *, dry_run: bool = False, cann: str | None = None, observer: Observer | None = None
) -> Iterator[Record]:
    """Choose back ends and tile sizes as on `chip`, wherever the tensors are. This applies to every thread.

    `chip` is "910b2", "910b3", "910b4", "910c", "950", "cuda" or "cpu". `cann` is the CANN release whose limits
    apply, such as "9.0.0"; by default it is the installed one, or else the one that hp recommends.

    A dry run is for fake tensors: it launches no kernel, reads no tensor's values and needs no Triton. It also
    shortens each loop over tiles to the few iterations that decide the loop's peak memory.

    With an `observer`, a dry run keeps its loops at full length and reports what each kernel would cost. That needs
    numpy. A kernel whose cost cannot be worked out raises NotImplementedError.
    """
    if chip not in CHIPS:
        raise ValueError(f"unknown chip {chip!r}: expected {', '.join(CHIPS)}")
    if observer is not None and not dry_run:
        raise ValueError("an observer goes with dry_run=True")
    with simulation.simulate(simulation.Simulation(CHIPS[chip], dry_run, cann, observer=observer)) as state:
        yield Record(state.choices)


def find_custom_op(overload: Any) -> CustomOp | None:
    """Describe the overload that a dispatch mode was given, or return None if it is outside `torch.ops.hp`.

    Anything in that namespace that hp-ops cannot describe is a LookupError, so that a tool never overlooks an op.
    """
    op = find_kernel_op(overload)
    if op is None and getattr(overload, "namespace", None) == "hp":
        raise LookupError(f"{overload} is in hp-ops' namespace, but hp-ops did not define it")
    return None if op is None else CustomOp(op.run, op.kind)
