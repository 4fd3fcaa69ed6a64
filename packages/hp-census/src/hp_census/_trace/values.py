"""Which contents a trace knows.

Small tensors that follow from the inputs alone (positions, masks, counters) are really computed, so that code which
branches on them takes the branch of a real run. Whatever a weight has touched is unknown.
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hp_census._trace.tensor import Hollow, Layout, lease_of, real, tensors_in

aten = torch.ops.aten
_MOST_INTEGERS = 1 << 22
_MOST_FLOATS = 1 << 16
_DATA_DEPENDENT = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)
_UNFILLED = (aten.empty, aten.empty_strided, aten.empty_like, aten.new_empty, aten.new_empty_strided)
_FILLED_WITH = {aten.zeros_like: 0, aten.new_zeros: 0, aten.ones_like: 1, aten.new_ones: 1}
_FILLED_WITH_LAST_ARGUMENT = (aten.full_like, aten.new_full)


@dataclass(frozen=True)
class Traits:
    writes: tuple[tuple[int, str], ...]  # the position and name of each argument that it writes to
    in_place: bool
    for_each: bool
    random: bool
    reads_values: bool  # its result, or the size of that, depends on them
    reads_shapes_only: bool

    def written(self, args: Any, kwargs: Any) -> Iterator[Tensor]:
        for position, name in self.writes:
            yield from tensors_in(args[position] if position < len(args) else kwargs.get(name))


@functools.cache
def traits(func: Any) -> Traits:
    schema, packet = func._schema, func.overloadpacket
    writes = tuple(
        (position, argument.name)
        for position, argument in enumerate(schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    )
    return Traits(
        writes=writes,
        in_place=func.namespace == "aten" and schema.name.endswith("_") and bool(writes) and len(schema.returns) <= 1,
        for_each=schema.name == "aten::_foreach_sqrt",
        random=torch.Tag.nondeterministic_seeded in func.tags,
        reads_values=packet is not aten.index and any(tag in func.tags for tag in _DATA_DEPENDENT),
        reads_shapes_only=packet in _UNFILLED or packet in _FILLED_WITH or packet in _FILLED_WITH_LAST_ARGUMENT,
    )


def worth_knowing(layout: Layout) -> bool:
    return math.prod(layout.shape) <= (_MOST_FLOATS if layout.dtype.is_floating_point else _MOST_INTEGERS)


def fill(func: Any, outputs: list[Tensor], evaluate: Callable[[], Any], args: Any) -> None:
    """Give contents to the outputs of an operator whose inputs are known, or do not matter."""
    packet, facts = func.overloadpacket, traits(func)
    if packet is aten.rand and outputs[0].numel() == 1:
        results: Any = [1.0]  # LayerDrop's draw: price the step that drops no layer
    elif (
        packet in _UNFILLED
        or facts.random
        or func.namespace != "aten"
        or not all(worth_knowing(Layout.of(output)) for output in outputs)
    ):
        return
    elif not facts.reads_shapes_only:
        results = tensors_in(evaluate())
    elif outputs[0].is_floating_point():
        return  # accumulators and optimizer state, which nothing branches on
    else:
        results = [_FILLED_WITH.get(packet, args[-1])]
    for output, result in zip(outputs, results, strict=True):
        if not facts.writes:
            lease_of(output).values = torch.UntypedStorage(output.untyped_storage().nbytes())
            real(output)[...] = result


def masks_as_indices(indices: list[Tensor | None]) -> list[Tensor | None]:
    """Replace each known boolean mask by the positions that it selects, whose count gives the result's size."""
    expanded: list[Tensor | None] = []
    for index in indices:
        if type(index) is Hollow and index.dtype == torch.bool and lease_of(index).values is not None:
            expanded.extend(real(index).nonzero(as_tuple=True))
        else:
            expanded.append(index)
    return expanded
