"""Which back ends really ran."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from hp_ops._core.compiling import constant_when_compiled
from hp_ops._core.simulation import current_simulation

# This is not a context variable, because autograd's device threads must see it too.
_recordings: dict[int, dict[str, set[str]]] = {}
_this_thread = threading.local()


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


def leave_thread_unrecorded() -> None:
    """What this thread runs from now on is not the user's work."""
    _this_thread.is_unrecorded = True


@constant_when_compiled
def record(operator: str, backend: str) -> None:
    simulation = current_simulation()
    if (simulation is None and not _recordings) or hasattr(_this_thread, "is_unrecorded"):
        return
    if simulation is not None:
        simulation.choices.setdefault(operator, set()).add(backend)
    for ran in tuple(_recordings.values()):
        ran.setdefault(operator, set()).add(backend)
