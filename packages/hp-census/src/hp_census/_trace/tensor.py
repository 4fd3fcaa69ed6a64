"""The tensors that a traced model computes with: CPU tensors that have a shape, strides and a storage, but no data.

torch's `FakeTensor` supplies the shape rules (see `shapes`), but the model is not given FakeTensors. They are several
times slower, and Transformers recognises them and then builds masks that a real run skips.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hp_census import _internals
from hp_census._errors import UnknownValuesError
from hp_census._tensors import DatalessTensor, local_part
from hp_census._trace.memory import Allocation, MemoryTrace


class StorageHandle:
    """Ties a storage to its `Allocation`, and records the moment at which the storage is freed.

    The handle is an attribute of the storage, so it is destroyed with the last tensor or view that uses the storage.
    `values` is a real storage with the contents, for the few small tensors whose contents are known (see `values`).
    """

    __slots__ = ("allocation", "memory", "values")

    def __init__(self, memory: MemoryTrace, allocation: Allocation) -> None:
        self.memory, self.allocation = memory, allocation
        self.values: torch.UntypedStorage | None = None

    def __del__(self) -> None:
        self.memory.free(self.allocation)

    def size(self) -> int:
        return self.allocation.nbytes


class TraceTensor(DatalessTensor):
    """A tensor of a trace. `Tracer` handles its operators; outside a trace, only views of it can be taken."""

    __torch_function__ = _internals.disabled_torch_function  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if any(kind is not cls for kind in types):  # A DTensor or a pending collective must unwrap itself first.
            return NotImplemented
        if func.is_view:
            return run_view(func, args, kwargs or {})
        raise RuntimeError(f"{func} was given a tensor that is left over from a census, and has no values")

    def tolist(self) -> Any:
        return self._read().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self._read().numpy()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"TraceTensor({list(self.shape)}, {self.dtype})"

    def _read(self) -> Tensor:
        with _internals.no_dispatch():
            return to_real(self)


def handle_of(tensor: Tensor) -> StorageHandle:
    return tensor.untyped_storage().handle  # type: ignore[attr-defined, no-any-return]


def allocation_of(tensor: Tensor) -> Allocation:
    """The allocation behind a trace tensor, or behind this rank's shard of a DTensor."""
    return handle_of(local_part(tensor)).allocation


def to_real(tensor: Tensor) -> Tensor:
    """A plain tensor that shares the known contents of a trace tensor."""
    values = handle_of(tensor).values
    if values is None:
        raise UnknownValuesError
    return torch.empty(0, dtype=tensor.dtype).set_(values, tensor.storage_offset(), tensor.shape, tensor.stride())


def run_view(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Run a view operator on trace tensors. Its real CPU kernel serves, because a view touches no data."""
    with _internals.no_dispatch():
        result = func(*args, **kwargs)
        if isinstance(result, Tensor):
            return _internals.make_subclass(TraceTensor, result)
        return [_internals.make_subclass(TraceTensor, part) for part in result]
