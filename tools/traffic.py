"""Bytes that a call loads and stores, counted in Triton's interpreter, and the floor that they are held against."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from hp_ops._conformance.compare import evaluate, incoming_gradient
from hp_ops._core.kernel_op import ExpandKernelOps, find_kernel_op


@dataclass(frozen=True)
class Access:
    """One `tl.load`, `tl.store` or atomic: the address of each lane, and which lanes are not masked off."""

    addresses: Any
    active: Any
    item_bytes: int
    writes: bool


@contextmanager
def watch_accesses(observer: Callable[[Access], None]) -> Iterator[None]:
    """Show `observer` every memory access of an interpreted kernel, before it happens."""
    from triton.runtime.interpreter import InterpreterBuilder

    def watched(method: str, pointers_at: int, mask_at: int, *directions: bool) -> Any:
        original = getattr(InterpreterBuilder, method)

        def call(builder: Any, *arguments: Any, **options: Any) -> Any:
            pointers, mask = arguments[pointers_at], arguments[mask_at]
            active = np.broadcast_to(mask.data.astype(bool), pointers.data.shape)
            item_bytes = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
            for writes in directions:
                observer(Access(pointers.data, active, item_bytes, writes))
            return original(builder, *arguments, **options)

        return mock.patch.object(InterpreterBuilder, method, call)

    with (
        watched("create_masked_load", 0, 1, False),
        watched("create_masked_store", 0, 2, True),
        watched("create_atomic_rmw", 1, 3, False, True),
    ):
        yield


def distinct_bytes(tensor: Tensor) -> int:
    """A broadcast axis is read once."""
    sizes = [size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride]
    return torch.Size(sizes).numel() * tensor.element_size() if tensor.numel() else 0


@dataclass
class Traffic:
    kernel_bytes: int = 0
    torch_bytes: int = 0  # moved by torch calls around the kernels
    floor_bytes: int = 0

    @property
    def ratio(self) -> float:
        return (self.kernel_bytes + self.torch_bytes) / self.floor_bytes


def _is_view(func: Any, args: Any, result: Any) -> bool:
    """Below autograd `to`, `contiguous` and `reshape` arrive whole: they are declared as views, and may copy."""
    if func.is_view and isinstance(result, Tensor):
        return bool(result.untyped_storage().data_ptr() == args[0].untyped_storage().data_ptr())
    return bool(func.is_view or func is torch.ops.aten._unsafe_view.default)


class _CountTorchCalls(ExpandKernelOps):
    def __init__(self, traffic: Traffic) -> None:
        super().__init__()
        self._traffic = traffic

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        name = func.overloadpacket.__name__
        if find_kernel_op(func) is None and not _is_view(func, args, result) and "empty" not in name:
            overwrites_first = name in ("copy_", "fill_", "zero_") or name.startswith("new_") or name.endswith("_like")
            touched = tree_leaves((args[1:] if overwrites_first else args, result))
            self._traffic.torch_bytes += sum(distinct_bytes(leaf) for leaf in touched if isinstance(leaf, Tensor))
        return result


def count_traffic(
    function: Callable[..., Any],
    arguments: Mapping[str, Any],
    *,
    frozen: Collection[str] = (),
    unread_in_backward: Collection[str] = (),
) -> Traffic:
    """Forward and backward. The floor reads each input and writes each output once in each pass."""
    from triton.runtime.interpreter import GridExecutor

    traffic = Traffic()
    run_grid = GridExecutor.__call__

    def count(access: Access) -> None:
        traffic.kernel_bytes += int(access.active.sum()) * access.item_bytes

    # Neither the interpreter's own copies nor making the incoming gradient is the operator's traffic.
    def run_grid_unwatched(executor: Any, *args: Any, **kwargs: Any) -> Any:
        with _disable_current_modes():
            return run_grid(executor, *args, **kwargs)

    def gradient(output: Tensor) -> Tensor:
        traffic.floor_bytes += distinct_bytes(output)
        with _disable_current_modes():
            return incoming_gradient(output)

    with (
        watch_accesses(count),
        mock.patch.object(GridExecutor, "__call__", run_grid_unwatched),
        _CountTorchCalls(traffic),
    ):
        results = evaluate(function, arguments, frozen=frozen, gradient=gradient)
    traffic.floor_bytes += sum(map(distinct_bytes, results.values()))
    for name, value in arguments.items():
        if isinstance(value, Tensor):
            traffic.floor_bytes += distinct_bytes(value) * (1 if name in unread_in_backward else 2)
    return traffic
