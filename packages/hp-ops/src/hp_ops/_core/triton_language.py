"""What kernels use in place of `triton.jit`, `tl.load`, `tl.store` and `tl.dot`. Only kernel modules import it.

Triton's interpreter truncates when it narrows to bf16, and its `tl.dot` takes bf16 bits for integers. These
functions give the interpreter the arithmetic of a real device, and compile to the plain calls on one.
"""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import triton
import triton.language as tl

from hp_ops._core.libraries import triton_is_interpreting

_Function = TypeVar("_Function", bound=Callable[..., Any])

_INTERPRETED = tl.constexpr(triton_is_interpreting())
# Kernel arguments with these names change from batch to batch. Triton must not specialise on them, or it would
# compile again whenever one became 1 or a multiple of 16. A kernel for query and key prefixes the key's "k_".
_COUNTS = ("rows", "tokens", "chunks", "groups", "count", "run", "tasks", "first", "length", "sequence", "sequences")


def kernel(function: _Function) -> _Function:
    """Mark a kernel that a `Launcher` starts. The compile check fails if none of its cases launches one of these."""
    name = f"hp_{function.__module__.split('.')[-2]}_{function.__name__}"  # Profilers show this name.
    counts = [
        parameter for parameter in inspect.signature(function).parameters if parameter.removeprefix("k_") in _COUNTS
    ]
    jitted = triton.jit(function, repr=lambda _: name, do_not_specialize=counts)
    jitted.is_entry_point = True
    return cast(_Function, jitted)


def device_function(function: _Function) -> _Function:
    """Mark a helper that kernels call. The interpreter calls it as plain Python, which is many times faster."""
    return function if _INTERPRETED.value else cast(_Function, triton.jit(function))


@device_function
def widen(values: tl.tensor) -> tl.tensor:
    """Convert to fp32."""
    if _INTERPRETED and values.dtype == tl.bfloat16:
        wide = (values.to(tl.int16, bitcast=True).to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        wide = values.to(tl.float32)
    return wide


@device_function
def narrow(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round fp32 to the nearest `dtype`, ties to even."""
    if _INTERPRETED and (dtype == tl.bfloat16 and values.dtype == tl.float32):
        bits = values.to(tl.int32, bitcast=True)
        rounded = tl.where(values != values, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        narrowed = rounded.to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        narrowed = values.to(dtype)
    return narrowed


@device_function
def load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load as fp32, with zeros in the masked lanes: Ascend leaves those undefined unless told."""
    return widen(tl.load(pointers, mask=mask, other=0.0))


@device_function
def store(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointers, narrow(values, pointers.dtype.element_ty), mask=mask)


@device_function
def dot(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """The fp32 product of two tiles of one dtype; fp32 operands keep their full precision.

    On Ascend the left operand may be overwritten: reload it if it is needed again.
    """
    if _INTERPRETED:
        product = tl.dot(widen(left), widen(right), input_precision="ieee")
    elif left.dtype == tl.float32:
        product = tl.dot(left, right, input_precision="ieee")
    else:
        product = tl.dot(left, right)
    return product


@device_function
def sigmoid(values: tl.tensor) -> tl.tensor:
    return 1.0 / (1.0 + tl.exp(-values))


@device_function
def offset_of(index: tl.tensor, stride: tl.tensor) -> tl.tensor:
    """`index * stride` as a 64-bit scalar. Offsets within a tile stay 32-bit: Ascend adds 64-bit vectors slowly."""
    return tl.cast(index, tl.int64) * stride


@device_function
def tile_pointers(
    base: tl.tensor, row: tl.tensor, stride: tl.tensor, columns: tl.tensor, ROWS: tl.constexpr
) -> tl.tensor:
    """`[ROWS, len(columns)]` pointers into a matrix, from `row` on. `ROWS * stride` must fit 32 bits."""
    return base + offset_of(row, stride) + (tl.arange(0, ROWS)[:, None] * stride + columns[None, :])
