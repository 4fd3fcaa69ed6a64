"""Which back ends really ran."""

from collections.abc import Iterator
from contextlib import contextmanager

from hp_ops._core.compiling import constant_when_compiled
from hp_ops._core.simulation import current_simulation

# This is not a context variable, because autograd's device threads must see it too.
_recordings: dict[int, dict[str, set[str]]] = {}


@contextmanager
def record_backends() -> Iterator[dict[str, set[str]]]:
    """Yield a dictionary that fills with the back ends that run, on any thread, by the operator's name.

    `moe_experts` appears as its steps. Compiled code counts only while it is traced. Blocks may overlap in any order.
    """
    ran: dict[str, set[str]] = {}
    _recordings[id(ran)] = ran
    try:
        yield ran
    finally:
        del _recordings[id(ran)]


@constant_when_compiled
def record(operator: str, backend: str) -> None:
    simulation = current_simulation()
    if simulation is not None:
        simulation.choices.setdefault(operator, set()).add(backend)
    if _recordings:
        for ran in tuple(_recordings.values()):
            ran.setdefault(operator, set()).add(backend)
