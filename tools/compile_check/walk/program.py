"""A whole launch: every core of every program."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tools.compile_check.walk.core import Core
from tools.compile_check.walk.lanes import Lanes, Number, Value, View
from tools.compile_check.walk.scalars import numpy_type
from tools.compile_check.walk.syntax import Function, Module, WalkError, memref


@dataclass(frozen=True)
class Memory:
    """A tensor argument."""

    name: str
    elements: int  # from its first to its last, gaps included
    contents: Number | None = None  # flat; the last stands for any beyond it


@dataclass(frozen=True)
class Work:
    """What one launch asks of the chip, counted in its planned module."""

    # The busiest vector core's passes over 256 bytes. None on the 950, whose vector functions are not entered.
    vector_steps: int | None
    global_bytes: int  # read and written by all cores, in arguments and in the workspace, each time anew
    copies: int  # the busiest core's, to and from global memory
    waits: int  # the busiest vector core's for its cube core, which waits for it about as often
    idle_loops: int  # These made no trip with the contents that were assumed, so their bodies are not checked.


def walk(module: Module, arguments: Sequence[Memory | float], programs: int) -> Work:
    """Count a launch's work. Raises `WalkError` at its first fault."""
    contents = {
        each.name: each.contents for each in arguments if isinstance(each, Memory) and each.contents is not None
    }
    cubes: list[Core] = []
    vectors: list[Core] = []
    for function in module.entries:
        for index in range(1 if function.on_cube or len(module.entries) == 1 else 2):
            core = Core(module, programs, index, contents)
            lanes = Lanes(np.arange(programs), values=_bind(module, function, arguments, programs))
            with np.errstate(all="ignore"):  # Data is all zeros, and is divided by.
                core.run(function.body, lanes)
            (cubes if function.on_cube else vectors).append(core)
    every = [*cubes, *vectors]
    _check_reads(every)
    if len(vectors) == 2:
        _check_atomics(*vectors)
    steps = max((int(core.vector_steps.max()) for core in vectors), default=0)
    entered = {loop for core in every for loop in core.loops_entered}
    return Work(
        vector_steps=None if any(core.calls_vector_functions for core in vectors) else steps,
        global_bytes=sum(int(core.global_bytes.sum()) for core in every),
        copies=max(int(core.copies.max()) for core in every),
        waits=max((int(core.waits.max()) for core in vectors), default=0),
        idle_loops=len({loop for core in every for loop in core.loops_reached} - entered),
    )


def _bind(module: Module, function: Function, arguments: Sequence[Memory | float], programs: int) -> dict[str, Value]:
    """The compiler's own parameters come first, then the kernel's, then the grid's three sizes."""
    zero, one, share = np.int64(0), np.int64(1), np.int64(module.workspace_bytes)
    starts = np.arange(programs) * share
    values: dict[str, Value] = {
        parameter.name: View("its workspace", "gm", 8, starts, starts + share, zero, (programs * share,), (one,))
        for parameter in function.parameters
        if parameter.role == "workspace"
    }
    parameters = [parameter for parameter in function.parameters if parameter.role is None]
    if len(parameters) != len(arguments) + 3:
        raise WalkError(f"not understood: {len(parameters)} parameters for {len(arguments)} arguments and the grid")
    for parameter, argument in zip(parameters, [*arguments, programs, 1, 1], strict=True):
        if isinstance(argument, Memory):
            size, bits = np.int64(argument.elements), memref(parameter.type).bits
            values[parameter.name] = View(argument.name, "gm", bits, zero, size, zero, (size,), (one,))
        else:
            values[parameter.name] = numpy_type(parameter.type)(argument)
    return values


def _check_reads(cores: Sequence[Core]) -> None:
    """Each of the compilers can drop the load or the gather that feeds a product, and keep the product."""
    written = {place for core in cores for place in core.written}
    for core in cores:
        for place, buffer in core.read.items():
            if place not in written:
                raise WalkError(f"a read of {buffer}, which nothing writes")


def _check_atomics(first: Core, second: Core) -> None:
    """A program's vector cores run the same code. Unless the compiler splits or guards an add, it is made twice."""
    for operation, places in first.atomics.items():
        others = second.atomics.get(operation)
        if others and np.intersect1d(np.concatenate(places), np.concatenate(others)).size:
            raise WalkError(f"both vector cores make the same atomic add to {first.atomic_targets[operation]}")
