"""The operations that make views of memory, and the check that a view lies within its buffer."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tools.compile_check.walk.lanes import Lanes, Number, View, varies
from tools.compile_check.walk.syntax import Memref, Operation, WalkError

_ZERO, _ONE = np.int64(0), np.int64(1)


def require(lanes: Lanes, holds: Number, message: str, *numbers: Number) -> None:
    """Raise unless `holds` in every lane. The message gets the numbers of the first lane at fault."""
    if not holds.all():
        lane = np.argmin(holds)
        shown = [f"{int(number[lane] if varies(number) else number):,}" for number in numbers]
        raise WalkError(f"access outside a buffer: program {lanes.programs[lane]} {message.format(*shown)}")


def touch(view: View, lanes: Lanes) -> Number:
    """Check an access to the whole of a view, and return its count of elements."""
    count, low, high = _ONE, view.offset, view.offset
    for size, stride in zip(view.sizes, view.strides, strict=True):
        require(lanes, size >= 0, f"takes {{}} elements of {view.buffer}", size)
        reach = (size - 1) * stride
        count, low, high = count * size, low + np.minimum(reach, 0), high + np.maximum(reach, 0)
    inside = (count == 0) | ((low >= view.start) & (high < view.stop))
    message = f"touches elements {{}} to {{}} of {view.buffer}, which has {{}}"
    require(lanes, inside, message, low - view.start, high - view.start, view.stop - view.start)
    return count


def element(view: View, indices: Sequence[Number]) -> View:
    offset = view.offset + sum(index * stride for index, stride in zip(indices, view.strides, strict=True))
    return replace(view, offset=offset, sizes=(), strides=())


def rows_of_fractals(view: View, rows: Number) -> View:
    """The part of a tile in the cube's layout that a copy of so many rows fills."""
    *outer, height, width = view.sizes
    return replace(view, sizes=(*outer, np.minimum(height, rows), width))


def _dense_strides(sizes: Sequence[Number], innermost: Number = _ONE) -> list[Number]:
    return [math.prod(sizes[axis + 1 :], start=innermost) for axis in range(len(sizes))]


def _buffer(name: str, kind: Memref, dynamic: Sequence[Number]) -> View:
    given = iter(dynamic)
    sizes = tuple(next(given) if size == "?" else np.int64(size) for size in kind.shape)
    count = math.prod(sizes, start=_ONE)
    return View(name, kind.space, kind.bits, _ZERO, count, _ZERO, sizes, tuple(_dense_strides(sizes)))


def _bytes(view: View) -> Number:
    return -(-view.stop * view.bits // 8)


def _planned_at(view: View, addresses: Sequence[Number]) -> View:
    size = int(_bytes(view).max())
    return replace(
        view, places=frozenset((view.space, int(start), size) for each in addresses for start in np.unique(each))
    )


def place(operation: Operation, lanes: Lanes, capacities: Mapping[str, int]) -> View:
    """An on-chip buffer at the address that the compiler planned for it."""
    kind, dynamic = operation.last_memref, [name for names in operation.lists for name in names]
    if kind.space is None or kind.space not in capacities:
        raise WalkError(f"not understood: a buffer placed in {kind.space}")
    view = _buffer(f"the {kind.space} buffer {operation.results[0]}", kind, [lanes[name] for name in dynamic])
    capacity = capacities[kind.space]
    addresses = [lanes[name] for name in operation.operands[: len(operation.operands) - len(dynamic)]]
    for start in addresses:
        end = start + _bytes(view)
        message = f"has {view.buffer} at bytes {{}} to {{}} of {{}}"
        require(lanes, (start >= 0) & (end <= capacity), message, start, end, capacity)
    return _planned_at(view, addresses)


def _alloca(operation: Operation, lanes: Lanes) -> View:
    return _buffer(f"the stack buffer {operation.results[0]}", operation.last_memref, [])


def _view(operation: Operation, lanes: Lanes) -> View:
    """A typed buffer within one of bytes, such as the workspace."""
    whole, shift, *dynamic = (lanes[name] for name in operation.operands)
    view = _buffer(f"{operation.results[0]} in {whole.buffer}", operation.last_memref, dynamic)
    touch(replace(whole, offset=whole.offset + shift, sizes=(_bytes(view),), strides=(_ONE,)), lanes)
    return _planned_at(view, [shift - whole.start]) if whole.space == "gm" else replace(view, places=whole.places)


def _reinterpret_cast(operation: Operation, lanes: Lanes) -> View:
    (offset,), sizes, strides = (tuple(lanes[item] for item in items) for items in operation.lists)
    whole: View = lanes[operation.operands[0]]
    return replace(whole, offset=offset, sizes=sizes, strides=strides)


def _subview(operation: Operation, lanes: Lanes) -> View:
    whole = lanes[operation.operands[0]]
    offsets, sizes, steps = ([lanes[item] for item in items] for items in operation.lists)
    empty = math.prod(sizes, start=_ONE) <= 0
    for axis, (first, size, step, extent) in enumerate(zip(offsets, sizes, steps, whole.sizes, strict=True)):
        if whole.space == "cbuf" and axis == len(sizes) - 2:
            continue  # A fractal's 16 rows are always named, however few are meant. See `rows_of_fractals`.
        last = first + (size - 1) * step
        message = f"takes indices {{}} to {{}} along an axis of {{}} in {whole.buffer}"
        require(lanes, empty | ((first >= 0) & (last < extent)), message, first, last, extent)
    shape, kept = operation.last_memref.shape, list[int]()
    for axis, written in enumerate(operation.lists[1]):  # The result's type may leave out axes of size 1.
        if written != "1" or shape[len(kept) : len(kept) + 1] == ("1",):
            kept.append(axis)
    return replace(
        element(whole, offsets),
        sizes=tuple(sizes[axis] for axis in kept),
        strides=tuple(whole.strides[axis] * steps[axis] for axis in kept),
    )


def _collapse_shape(operation: Operation, lanes: Lanes) -> View:
    whole: View = lanes[operation.operands[0]]
    sizes, strides = [], []
    for group in filter(None, operation.lists):
        axes = [int(axis) for axis in group]
        wide = [axis for axis in axes if varies(whole.sizes[axis]) or whole.sizes[axis] != 1]
        sizes.append(math.prod(whole.sizes[axis] for axis in axes))
        strides.append(whole.strides[(wide or axes)[-1]])
    return replace(whole, sizes=tuple(sizes), strides=tuple(strides))


def _expand_shape(operation: Operation, lanes: Lanes) -> View:
    whole: View = lanes[operation.operands[0]]
    *groups, shape = operation.lists
    sizes = tuple(lanes[item] for item in shape)
    strides = [_ONE] * len(sizes)
    for group, innermost in zip(groups, whole.strides, strict=False):  # A scalar has no strides.
        axes = slice(int(group[0]), int(group[-1]) + 1)
        strides[axes] = _dense_strides(sizes[axes], innermost)
    return replace(whole, sizes=sizes, strides=tuple(strides))


def _metadata(operation: Operation, lanes: Lanes) -> list[Any]:
    view = lanes[operation.operands[0]]
    return [replace(view, offset=_ZERO, sizes=(), strides=()), view.offset, *view.sizes, *view.strides]


# Each returns the operation's result, or a list of its results.
OPERATIONS: dict[str, Callable[[Operation, Lanes], Any]] = {
    "memref.alloca": _alloca,
    "memref.view": _view,
    "memref.reinterpret_cast": _reinterpret_cast,
    "memref.subview": _subview,
    "memref.collapse_shape": _collapse_shape,
    "memref.expand_shape": _expand_shape,
    "memref.extract_strided_metadata": _metadata,
    "memref.dim": lambda operation, lanes: lanes[operation.operands[0]].sizes[lanes[operation.operands[1]]],
    **dict.fromkeys(["memref.cast", "hivm.hir.bitcast"], lambda operation, lanes: lanes[operation.operands[0]]),
}
