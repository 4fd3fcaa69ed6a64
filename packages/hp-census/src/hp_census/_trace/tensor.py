"""CPU tensors with a shape, strides and a storage, but no memory behind it.

torch's `FakeTensor` supplies the shape rules (see `shapes`), but is not what the model sees: it is several times
slower, and Transformers recognises it and then builds masks that a real run skips.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hp_census._errors import CensusError
from hp_census._trace.memory import Block, Ledger


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)


class Lease:
    """Lives on a storage, and so dies with it. `values` is a real storage, where the contents are known."""

    __slots__ = ("block", "ledger", "values")

    def __init__(self, ledger: Ledger, block: Block) -> None:
        self.ledger, self.block = ledger, block
        self.values: torch.UntypedStorage | None = None

    def __del__(self) -> None:
        self.ledger.close(self.block)


class UnknownValuesError(CensusError):
    """The code asked for contents that the trace does not have."""


class Hollow(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if any(kind is not cls for kind in types):  # a DTensor or a pending collective unwraps itself first
            return NotImplemented
        if func.is_view:
            return view(func, args, kwargs or {})
        raise RuntimeError(f"{func} was given a tensor of a census, which has no values outside that census")

    def tolist(self) -> Any:
        return self._read().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self._read().numpy()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Hollow({list(self.shape)}, {self.dtype})"

    def _read(self) -> Tensor:
        if lease_of(self).values is None:
            raise UnknownValuesError("it reads a tensor's values into Python")
        with torch._C._DisableTorchDispatch():
            return real(self)


def hollow(layout: Layout) -> Hollow:
    tensor: Hollow = Tensor._make_wrapper_subclass(
        Hollow, layout.shape, layout.strides, dtype=layout.dtype, device=_CPU
    )
    return tensor


def lease_of(tensor: Tensor) -> Lease:
    lease: Lease = tensor.untyped_storage().lease  # type: ignore[attr-defined]
    return lease


def block_of(tensor: Tensor) -> Block:
    """The block behind a hollow tensor, or behind this rank's part of a distributed one."""
    while type(tensor) is not Hollow:
        tensor = getattr(tensor, tensor.__tensor_flatten__()[0][0])  # type: ignore[attr-defined]
    return lease_of(tensor).block


def real(tensor: Tensor) -> Tensor:
    """A plain tensor on the known contents of a hollow one."""
    values = lease_of(tensor).values
    assert values is not None
    return torch.empty(0, dtype=tensor.dtype).set_(values, tensor.storage_offset(), tensor.shape, tensor.stride())


def view(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Run a view's own CPU kernel, which touches no data."""
    with torch._C._DisableTorchDispatch():
        result = func(*args, **kwargs)
        if isinstance(result, Tensor):
            return Tensor._make_subclass(Hollow, result)
        return [Tensor._make_subclass(Hollow, part) for part in result]


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)
    elif isinstance(value, dict):
        yield from tensors_in(list(value.values()))


def map_leaves(function: Callable[[Any], Any], value: Any, kind: type = Tensor) -> Any:
    """Rebuild nested lists, tuples, named tuples and dicts with `function` applied to each leaf of that kind."""
    if isinstance(value, kind):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)([map_leaves(function, item, kind) for item in value])
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make([map_leaves(function, item, kind) for item in value])
    if type(value) is dict:
        return {key: map_leaves(function, item, kind) for key, item in value.items()}
    return value


_CPU = torch.device("cpu")
