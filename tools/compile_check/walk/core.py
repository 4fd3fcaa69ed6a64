"""Runs one entry function as one core of every program would, and records what that core does."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tools.compile_check.walk import scalars, views
from tools.compile_check.walk.lanes import Lanes, Number, Place, Value, View
from tools.compile_check.walk.syntax import Module, Operation, WalkError

_STEP_BITS = 256 * 8  # what the vector unit takes at a time
_MOST_LANES = 1 << 16


def _hivm(names: str) -> set[str]:
    return {f"hivm.hir.{name}" for name in names.split()}


_WITHOUT_ACCESS = {"return", "annotation.mark"} | _hivm(
    "set_flag wait_flag pipe_barrier sync_block_set set_ffts_base_addr set_mask_norm set_ctrl dcci"
)
# These touch each of their operands whole, and nothing else.
_MOVES_AND_PRODUCTS = _hivm("load store nd2nz fixpipe mmadL1")
_VECTOR_WORK = _hivm(
    "copy vabs vadd vand varange vbrc vcast vcmp vcumprod vcumsum vdeinterleave vdiv vexp vflip vinterleave vln vmax "
    "vmin vmul vnot vor vrec vreduce vrelu vrsqrt vsel vshl vshr vsqrt vsub vtranspose vxor"
)


class Core:
    def __init__(self, module: Module, programs: int, index: int, contents: Mapping[str, Number]) -> None:
        """`index` tells a program's two vector cores apart. `contents` are those of integer arguments, flat."""
        self.module, self.index, self.contents = module, index, contents
        # These are by program.
        self.vector_steps, self.global_bytes, self.copies, self.waits = np.zeros((4, programs), np.int64)
        self.calls_vector_functions = False
        self.atomics: dict[Operation, list[Number]] = defaultdict(list)  # each one's program and address, as one number
        self.atomic_targets: dict[Operation, str] = {}
        self.read: dict[Place, str] = {}  # with the buffer's name
        self.written: set[Place] = set()
        self.loops_reached: set[Operation] = set()
        self.loops_entered: set[Operation] = set()

    def run(self, block: Sequence[Operation], lanes: Lanes) -> list[Value]:
        """Execute a block, and return what it yields."""
        for operation in block:
            if operation.name == "scf.yield":
                return [lanes[name] for name in operation.operands]
            try:
                results = self._execute(operation, lanes)
                lanes.values.update(
                    zip(operation.results, results if isinstance(results, list) else [results], strict=True)
                )
            except (LookupError, ValueError, TypeError, AttributeError) as error:
                raise WalkError(f"not understood: {operation.name}{operation.text[:120]} ({error!r})") from error
        return []

    def _execute(self, operation: Operation, lanes: Lanes) -> Value | list[Value]:
        name = operation.name
        if name in scalars.NAMES:
            return scalars.evaluate(operation, lanes, self.module.maps)
        if name in views.OPERATIONS:
            return views.OPERATIONS[name](operation, lanes)
        match name:
            case "scf.for":
                return self._loop(operation, lanes)
            case "scf.if":
                return self._branch(operation, lanes)
            case "hivm.hir.pointer_cast":
                return views.place(operation, lanes, self.module.capacities)
            case "hivm.hir.get_block_idx":
                return lanes.programs
            case "hivm.hir.get_sub_block_idx":
                return np.int64(self.index)
            case "memref.load":
                return self._load(operation, lanes)
            case "memref.store":
                self.written |= self._touch_element(operation.operands[1:], lanes).places
            case "hivm.hir.sync_block_wait":
                self._count(self.waits, lanes, 1)
            case "call" | "func.call" if "hivm.vector_function" in operation.text:
                self.calls_vector_functions = True
                self._touch_operands(operation, lanes)
            case _ if name in _MOVES_AND_PRODUCTS or name in _VECTOR_WORK:
                self._touch_operands(operation, lanes)
            case _ if name not in _WITHOUT_ACCESS:
                raise WalkError(f"not understood: {name}{operation.text[:80]}")
        return []

    def _count(self, totals: Number, lanes: Lanes, amount: Number) -> None:
        totals += np.bincount(lanes.programs, np.broadcast_to(amount, len(lanes)), len(totals)).astype(np.int64)

    def _touch(self, view: View, lanes: Lanes) -> Number:
        bits = views.touch(view, lanes) * view.bits
        if view.space == "gm":
            self._count(self.global_bytes, lanes, bits // 8)
        return bits

    def _touch_element(self, names: Sequence[str], lanes: Lanes) -> View:
        view = views.element(lanes[names[0]], [lanes[name] for name in names[1:]])
        self._touch(view, lanes)
        return view

    def _load(self, operation: Operation, lanes: Lanes) -> Number:
        """An argument's assumed contents. All other numbers in memory, which vector code may have made, are 0."""
        view = self._touch_element(operation.operands, lanes)
        self.read.update(dict.fromkeys(view.places, view.buffer))
        kind = scalars.numpy_type(operation.last_memref.element)
        if view.buffer not in self.contents:
            return kind(0)
        return self.contents[view.buffer].take(view.offset, mode="clip").astype(kind)

    def _touch_operands(self, operation: Operation, lanes: Lanes) -> None:
        operands = {name: lanes[name] for name in operation.operands if isinstance(lanes[name], View)}
        if operation.name == "hivm.hir.nd2nz":
            source, target = operands
            operands[target] = views.rows_of_fractals(operands[target], operands[source].sizes[0])
        bits = {name: self._touch(view, lanes) for name, view in operands.items()}
        if any(view.space == "gm" for view in operands.values()):
            self._count(self.copies, lanes, 1)
        for name, view in operands.items():
            if name in operation.inputs:
                self.read.update(dict.fromkeys(view.places, view.buffer))
            if name in operation.outputs:
                self.written |= view.places
        if operation.name in _VECTOR_WORK:
            widest = np.int64(0)
            for name in (*operation.inputs, *operation.outputs):
                if name in bits and lanes[name].space == "ub":
                    widest = np.maximum(widest, bits[name])
            self._count(self.vector_steps, lanes, -(-widest // _STEP_BITS))
        elif operation.name == "hivm.hir.store" and "atomic = <add>" in operation.text:
            name = operation.operands[1]
            places = (lanes.programs << 48) + lanes[name].offset
            self.atomics[operation].append(np.unique(places[np.broadcast_to(bits[name] > 0, len(lanes))]))
            self.atomic_targets[operation] = lanes[name].buffer

    def _branch(self, operation: Operation, lanes: Lanes) -> list[Value]:
        condition = np.broadcast_to(lanes[operation.operands[0]], len(lanes))
        results: list[Value] = [None] * len(operation.results)
        for block, taken in zip(operation.regions, (condition, ~condition), strict=False):
            if taken.all():
                return self.run(block, lanes)
            if taken.any():
                inner = lanes.child(np.flatnonzero(taken))
                results = list(map(inner.hand_back, self.run(block, inner), results))
        return results

    def _loop(self, operation: Operation, lanes: Lanes) -> list[Value]:
        counter, lower, upper, step, *pairs = operation.operands
        names, carried = pairs[::2], [lanes[name] for name in pairs[1::2]]
        if not (lanes[step] > 0).all():
            raise WalkError(f"a loop that never ends: scf.for{operation.text[:80]}")
        span = lanes[upper].astype(np.int64) - lanes[lower]
        trips = np.broadcast_to(np.maximum(-(-span // lanes[step]), 0), len(lanes))
        self.loops_reached.add(operation)
        if trips.any():
            self.loops_entered.add(operation)
        in_order = _carries_addresses(operation)
        for picks, trip in _trips_in_order(trips) if in_order else _trips_at_once(trips):
            inner = lanes.child(picks)
            inner.values[counter] = (inner[lower] + trip * inner[step]).astype(inner[lower].dtype)
            inner.values.update(zip(names, map(inner.inherit, carried), strict=True))
            yielded = self.run(operation.regions[0], inner)
            if in_order:
                carried = list(map(inner.hand_back, yielded, carried))
        return carried


def _carries_addresses(loop: Operation) -> bool:
    """Whether a trip hands on an integer or a view of dynamic layout. Floats and whole tiles are only data."""
    types = re.search(r"-> \((.*)\)", loop.text)
    return types is not None and re.search(r"\?|\b(i\d+|index)\b|<gm>", types[1]) is not None


def _trips_in_order(trips: Number) -> Iterator[tuple[Number, Number]]:
    """The lanes that make each trip, and its number."""
    for trip in np.arange(trips.max()):
        yield np.flatnonzero(trips > trip), trip


def _trips_at_once(trips: Number) -> Iterator[tuple[Number, Number]]:
    """Each lane repeated for each of its trips, with the trips' numbers, in batches that keep arrays small."""
    ends = np.cumsum(trips)
    for first in range(0, ends[-1], _MOST_LANES):
        places = np.arange(first, min(first + _MOST_LANES, ends[-1]))
        picks = np.searchsorted(ends, places, side="right")
        yield picks, places - (ends - trips)[picks]
