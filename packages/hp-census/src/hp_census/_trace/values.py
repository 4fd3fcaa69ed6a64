"""Decides which trace tensors have known values.

Small tensors that follow from the inputs alone (positions, masks, counters) are really computed, so that code which
branches on them takes the branch of a real run. Anything that depends on a weight is unknown.
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hp_census import _internals
from hp_census._tensors import TensorMeta, tensors_in
from hp_census._trace.tensor import TraceTensor, handle_of, to_real

aten = torch.ops.aten
_MOST_INTEGERS = 1 << 22
_MOST_FLOATS = 1 << 16
_DATA_DEPENDENT = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)
UNFILLED = (aten.empty, aten.empty_strided, aten.empty_like, aten.new_empty, aten.new_empty_strided)
_FILLED_WITH = {aten.zeros_like: 0, aten.new_zeros: 0, aten.ones_like: 1, aten.new_ones: 1}
_FILLED_WITH_LAST_ARGUMENT = (aten.full_like, aten.new_full)


@dataclass(frozen=True)
class Traits:
    """What an operator's schema and tags say about it."""

    writes: tuple[tuple[int, str], ...]  # The position and name of each argument that the operator writes to.
    in_place: bool
    random: bool
    reads_values: bool  # It returns a Python number or a shape that depends on values, as `item` and `nonzero` do.
    reads_shapes_only: bool  # It ignores its inputs' values, as `zeros_like` does.

    def written(self, args: Any, kwargs: Any) -> Iterator[Tensor]:
        for position, name in self.writes:
            yield from tensors_in(args[position] if position < len(args) else kwargs.get(name))


@functools.cache
def traits(func: Any) -> Traits:
    schema, packet = _internals.schema_of(func), func.overloadpacket
    writes = tuple(
        (position, argument.name)
        for position, argument in enumerate(schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    )
    return Traits(
        writes=writes,
        in_place=func.namespace == "aten" and schema.name.endswith("_") and bool(writes) and len(schema.returns) <= 1,
        random=torch.Tag.nondeterministic_seeded in func.tags,
        reads_values=packet is not aten.index and any(tag in func.tags for tag in _DATA_DEPENDENT),
        reads_shapes_only=packet in UNFILLED or packet in _FILLED_WITH or packet in _FILLED_WITH_LAST_ARGUMENT,
    )


def is_small(meta: TensorMeta) -> bool:
    """Whether a tensor is small enough for its values to be computed."""
    return math.prod(meta.shape) <= (_MOST_FLOATS if meta.dtype.is_floating_point else _MOST_INTEGERS)


def fill(func: Any, outputs: list[Tensor], evaluate: Callable[[], Any], args: Any) -> None:
    """Give values to the outputs of an operator whose inputs are known or ignored. `evaluate` really runs it."""
    packet, facts = func.overloadpacket, traits(func)
    if packet is aten.rand and outputs[0].numel() == 1:
        results: Any = [1.0]  # LayerDrop draws one number for each layer. With 1.0 it drops none.
    elif (
        packet in UNFILLED
        or facts.random
        or func.namespace != "aten"
        or not all(is_small(TensorMeta.of(output)) for output in outputs)
    ):
        return
    elif not facts.reads_shapes_only:
        results = tensors_in(evaluate())
    elif outputs[0].is_floating_point():
        return  # These are accumulators and optimizer state, which no code branches on.
    else:
        results = [_FILLED_WITH.get(packet, args[-1])]
    for output, result in zip(outputs, results, strict=True):
        if not facts.writes:
            handle_of(output).values = torch.UntypedStorage(output.untyped_storage().nbytes())
            to_real(output)[...] = result


def masks_as_indices(indices: list[Tensor | None]) -> list[Tensor | None]:
    """Replace each known boolean mask by the positions that it selects, whose count gives the result's size."""
    expanded: list[Tensor | None] = []
    for index in indices:
        if type(index) is TraceTensor and index.dtype == torch.bool and handle_of(index).values is not None:
            expanded.extend(to_real(index).nonzero(as_tuple=True))
        else:
            expanded.append(index)
    return expanded
