"""Running kernels that were written for a GPU in Triton's interpreter."""

import ast
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest import mock

from torch.utils._pytree import tree_leaves

from hp_ops._conformance.compare import is_floating
from hp_ops._core.chips import CHIPS
from hp_ops._core.simulation import Simulation, simulate

# Functions that a device takes from its maths library, and that the interpreter has under `tl`.
_LIBDEVICE = ("rsqrt", "exp", "exp2", "log", "log2")


def _largest_tiles(tuner: Any, _: Any) -> list[Any]:
    """Nothing can be timed here, and larger tiles read less twice."""
    return [max(tuner.configs, key=lambda config: math.prod(filter(None, config.kwargs.values())))]


def _count_in_tensors(transformer: Any, loop: ast.For) -> Any:
    """A compiled loop's index is a tensor, and an interpreted one's an int until it is assigned."""
    if isinstance(loop.target, ast.Name) and "static_range" not in ast.unparse(loop.iter):
        loop.body.insert(0, ast.parse(f"{loop.target.id} = {loop.target.id}").body[0])
    return transformer.generic_visit(loop)


@contextmanager
def _quick_calls() -> Iterator[None]:
    """The interpreter rebinds all of `tl` at each call of a function such as `tl.sum`. Once a launch is enough."""
    from triton.runtime.interpreter import GridExecutor, InterpretedFunction

    launch, call, bound = GridExecutor.__call__, InterpretedFunction.__call__, set[str]()

    def launch_afresh(*args: Any, **kwargs: Any) -> Any:
        bound.clear()
        return launch(*args, **kwargs)

    def call_quickly(function: Any, *args: Any, **kwargs: Any) -> Any:
        if function.fn.__module__ in bound:
            return function.rewrite()(*args, **kwargs)
        bound.add(function.fn.__module__)
        return call(function, *args, **kwargs)

    with (
        mock.patch.object(GridExecutor, "__call__", launch_afresh),
        mock.patch.object(InterpretedFunction, "__call__", call_quickly),
    ):
        yield


@contextmanager
def interpreting(chip_name: str) -> Iterator[None]:
    """Peers find one multiprocessor on a host. Our launch code gets one too, or one of Ascend's AI cores."""
    import triton.language as tl
    from triton.language.extra import libdevice
    from triton.runtime import interpreter
    from triton.runtime.autotuner import Autotuner

    chip, convert = CHIPS[chip_name], interpreter._implicit_cvt

    def convert_floats_too(argument: Any) -> Any:
        return tl.full([], argument, tl.float32) if isinstance(argument, float) else convert(argument)

    splat = interpreter.InterpreterBuilder.create_splat

    def splat_flags_as_flags(builder: Any, shape: Any, scalar: Any) -> Any:
        """A comparison of scalars keeps its operands' type, so a mask made from it would hold integers."""
        is_flag = scalar.data.dtype == bool
        return splat(builder, shape, interpreter.TensorHandle(scalar.data, tl.int1) if is_flag else scalar)

    functions: dict[str, Any] = {name: lambda values, name=name: getattr(tl, name)(values) for name in _LIBDEVICE}
    with (
        simulate(Simulation(replace(chip, vector_cores=chip.vector_cores // chip.cube_cores, cube_cores=1))),
        mock.patch.object(Autotuner, "prune_configs", _largest_tiles),
        mock.patch.multiple(libdevice, **functions),
        mock.patch.object(interpreter.ASTTransformer, "visit_For", _count_in_tensors, create=True),
        mock.patch.object(interpreter, "_implicit_cvt", convert_floats_too),
        mock.patch.object(interpreter.InterpreterBuilder, "create_splat", splat_flags_as_flags),
        _quick_calls(),
    ):
        yield


@contextmanager
def launches_skipped() -> Iterator[None]:
    """All is allocated and saved as on a device. Only kernels on integers run: buffers are sized by their results."""
    from triton.runtime.interpreter import GridExecutor

    launch = GridExecutor.__call__

    def launch_if_on_integers(*args: Any, **kwargs: Any) -> None:
        if not any(map(is_floating, tree_leaves((args, kwargs)))):
            launch(*args, **kwargs)

    with mock.patch.object(GridExecutor, "__call__", launch_if_on_integers):
        yield
