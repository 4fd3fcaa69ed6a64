"""Loads a module of kernels from its source, so that it runs on `language`, and prices a launch with it."""

import ast
import builtins
import functools
import importlib.util
import inspect
from collections.abc import Mapping
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from hp_ops._core.layout import distinct_elements
from hp_ops._costs import language
from hp_ops._costs.planned import Extent
from hp_ops._costs.tile import Pointer, Tile, as_tile, forget
from hp_ops._costs.walk import Walk

_TRITON = SimpleNamespace(language=language, jit=lambda function, **_: function)
# With this, kernels take the branches that they take on a device.
_LIBRARIES = SimpleNamespace(triton_is_interpreting=lambda: False)


class KernelCost(NamedTuple):
    matmul_flops: dict[str, int]
    bytes_moved: int
    written: list[Tensor]
    extent: Extent


# Layers and traces repeat their launches.
_REMEMBERED_LAUNCHES = 4096
_walked: dict[object, tuple[KernelCost, list[int]]] = {}


def kernel_cost(launch: Any, contents: Mapping[str, Any] | None = None) -> KernelCost:
    """The cost of a `Launch`. `contents` are the flat values of integer arguments, by name, if they are known.

    Products count whole tiles, padding included. An argument's bytes count at most once as read and once as written,
    as they do for torch's kernels: what a kernel reads again is taken to come from a cache.
    """
    if contents is not None:
        cost, written = _walk(launch, contents)
    else:
        values = map(_described, (*launch.arguments, *launch.constants.values()))
        key = (launch.module, launch.name, launch.programs, *launch.constants, *values)
        if key not in _walked:
            if len(_walked) >= _REMEMBERED_LAUNCHES:
                _walked.clear()
            _walked[key] = _walk(launch, None)
        cost, written = _walked[key]
    return cost._replace(written=[launch.arguments[position] for position in written])


def _described(value: Any) -> object:
    return (value.dtype, distinct_elements(value)) if isinstance(value, Tensor) else (type(value), value)


def _walk(launch: Any, contents: Mapping[str, Any] | None) -> tuple[KernelCost, list[int]]:
    """The cost without its tensors, and the positions of the arguments that are written."""
    try:
        module = _load(launch.module)
        kernel = getattr(module, launch.name)
        arguments = inspect.signature(kernel).bind(*launch.arguments, **launch.constants).arguments
        if contents is None:
            contents = module.assumed_contents(arguments) if hasattr(module, "assumed_contents") else {}
        walk = Walk(launch.programs, contents)
        language.walks.append(walk)
        try:
            with np.errstate(all="ignore"):  # A trip that is not executed may divide by zero.
                kernel(**{name: _operand(name, value, name in launch.constants) for name, value in arguments.items()})
        finally:
            language.walks.pop()
    except (AttributeError, NotImplementedError, TypeError) as error:
        raise NotImplementedError(
            f"the cost of the kernel {launch.module}.{launch.name} is unknown: {error}"
        ) from error
    moved = sum(
        int(min(elements, distinct_elements(arguments[name]))) * arguments[name].itemsize
        for name, elements in (*walk.loaded.items(), *walk.stored.items())
    )
    variant = " ".join(
        f"{name}={value}" for name, value in arguments.items() if name in launch.constants or value is None
    )
    name = f"{launch.module.removeprefix('hp_ops._ops.')}.{launch.name}"
    extent = Extent(name, variant, walk.busiest_elements, walk.total_bytes, walk.busiest_products)
    return KernelCost(dict(+walk.flops), moved, [], extent), [[*arguments].index(name) for name in walk.stored]


def _operand(name: str, value: Any, is_constant: bool) -> Any:
    if isinstance(value, Tensor):
        return Tile((), Pointer(name, value.dtype), lambda: np.asarray(0))
    return value if is_constant or value is None else as_tile(value)


class _FollowControlFlow(ast.NodeTransformer):
    """Python cannot overload `if`, nor notice a variable that a loop carries, so both are rewritten."""

    def visit_If(self, node: ast.If) -> ast.stmt:
        self.generic_visit(node)
        loop: Any = ast.parse("for _side in _branches(...): ...").body[0]
        loop.iter.args, node.test, loop.body = [node.test], ast.Name("_side", ast.Load()), [node]
        return ast.copy_location(loop, node)  # type: ignore[no-any-return]

    def visit_For(self, node: ast.For) -> ast.stmt:
        names = [each for statement in node.body for each in ast.walk(statement) if isinstance(each, ast.Name)]
        assigned = {name.id for name in names if isinstance(name.ctx, ast.Store)}
        self.generic_visit(node)
        node.body[:0] = [ast.parse(f"{name} = _forget(locals().get('{name}'))").body[0] for name in assigned]
        return node


@functools.cache
def _load(name: str) -> Any:
    """A private copy of a module. The real one, and Triton, are not imported."""
    spec: Any = importlib.util.find_spec(name)
    tree = ast.parse(spec.loader.get_source(name))
    for node in tree.body:
        if isinstance(node, ast.FunctionDef) and node.decorator_list:  # Only kernels and their helpers have one.
            _FollowControlFlow().visit(node)
            node.body.insert(0, ast.parse("range = _range").body[0])
    module = ModuleType(name)
    vars(module).update(
        __builtins__={**vars(builtins), "__import__": _import},
        _range=language.range,
        _branches=lambda condition: language.walks[-1].branches(condition),
        _forget=forget,
    )
    exec(compile(ast.fix_missing_locations(tree), spec.origin, "exec"), vars(module))
    return module


def _import(name: str, *arguments: Any) -> Any:
    """Our modules that import Triton have names that start with `triton_`."""
    if name.partition(".")[0] == "triton":
        return _TRITON
    if name == "hp_ops._core.libraries":
        return _LIBRARIES
    return _load(name) if name.rpartition(".")[2].startswith("triton_") else __import__(name, *arguments)
