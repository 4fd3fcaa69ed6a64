"""Helpers for tensors, and for the nested arguments that hold them."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor


class DatalessTensor(Tensor):
    """The base of the tracer's tensors. The contracts, which do not import the tracer, recognise them by it."""


class TensorMeta(NamedTuple):
    """What `torch.empty_strided` needs to make a tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorMeta":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)


def local_part(tensor: Any) -> Tensor:
    """The tensor inside a wrapper, such as this rank's shard of a DTensor. Any other tensor is returned as it is."""
    wrapped = hasattr(tensor, "__tensor_flatten__")
    return local_part(getattr(tensor, tensor.__tensor_flatten__()[0][0])) if wrapped else tensor


# The next two functions run for every traced operator, where torch's pytree would be too slow.


def tensors_in(value: Any) -> Iterator[Tensor]:
    """The tensors in nested lists, tuples and dicts."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def map_leaves(function: Callable[[Any], Any], value: Any, kind: type = Tensor) -> Any:
    """Rebuild nested lists, tuples, named tuples and dicts, with `function` applied to each instance of `kind`."""
    if isinstance(value, kind):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)([map_leaves(function, item, kind) for item in value])
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make([map_leaves(function, item, kind) for item in value])
    if type(value) is dict:
        return {key: map_leaves(function, item, kind) for key, item in value.items()}
    return value
