"""Loading a folder's compiled kernels, and starting them on torch_npu's stream."""

import ctypes
import functools
import struct
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hp_ops._bundled.build import library_of
from hp_ops._core.chips import KIB, Chip, ascend_chip
from hp_ops._core.layout import distinct_elements
from hp_ops._core.libraries import require
from hp_ops._core.simulation import current_observer, is_dry_run
from hp_ops._core.tiling import ceil_div

Argument = Tensor | int | float | None

LANES = 64
# CANN keeps the top of the unified buffer for its own calls.
_RESERVED_BYTES = 8 * KIB
# Each small buffer is rounded up to 32 bytes.
_PADDING_BYTES = 256
# As in device.h. int32 is only ever read value by value.
_DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.int32: 3}


def chip_refusal(chip: Chip) -> str | None:
    if chip.generation in ("A2", "A3"):
        return None
    return f"the kernels are for Atlas A2 (910B) and A3 (910C), not for {chip.name}"


def tile_columns(chip: Chip, width: int, floats_per_column: int, other_floats: int = 0) -> int:
    """The columns of a kernel's tile: as few tiles as fit on chip, of nearly equal width, in whole repeats."""
    floats = (chip.buffer_bytes - _RESERVED_BYTES - _PADDING_BYTES) // 4 - other_floats
    repeats = ceil_div(width, LANES)
    return LANES * ceil_div(repeats, ceil_div(repeats, floats // (floats_per_column * LANES)))


def _npu() -> Any:
    return require("torch_npu", "Install the torch_npu that matches your CANN, and source CANN's set_env.sh.").npu


@functools.cache
def _library(folder: str) -> ctypes.CDLL:
    path = library_of(folder)
    if not path.is_file():
        raise ImportError(
            "the Ascend C kernels are not built for this hp-ops and this CANN. On an Atlas A2 or A3, source CANN's "
            "set_env.sh and run `hp-ops build`."
        )
    npu = _npu()
    if not npu.is_available():
        raise ImportError("the Ascend C kernels are built, but torch_npu finds no NPU")
    # Loading a library registers its device code with the runtime, so the wrong chip must not get that far.
    if reason := chip_refusal(ascend_chip(npu.get_device_properties(npu.current_device()))):
        raise ImportError(reason)
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise ImportError(f"{error}. Source CANN's set_env.sh, or run `hp-ops build` again.") from error


def _pack(arguments: tuple[Argument, ...]) -> bytes:
    """A C struct of `hp::Operand` for each tensor or None, int64 for each integer and float for each float."""
    layout, fields = "@", list[float]()
    for argument in arguments:
        if isinstance(argument, Tensor):
            layout += "Qqqq"
            fields += [argument.data_ptr(), _DTYPES[argument.dtype], *(*argument.stride()[:-1], 0, 0)[:2]]
        elif argument is None:
            layout += "32x"
        else:
            layout += "f" if isinstance(argument, float) else "q"
            fields.append(argument)
    return struct.pack(f"{layout}0q", *fields)


@dataclass(frozen=True)
class Launcher:
    """The kernels of one operator folder."""

    folder: str

    def load(self) -> None:
        if not is_dry_run():
            _library(self.folder)

    def __call__(self, name: str, cores: int, *arguments: Argument) -> None:
        """Queue a kernel. `arguments` are the fields of its struct; a tensor's last axis must be contiguous."""
        if (observer := current_observer()) is not None:
            # These kernels use only the vector unit, and go through each operand once.
            tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
            moved = sum(distinct_elements(tensor) * tensor.itemsize for tensor in tensors)
            observer.launch(f"{self.folder.rpartition('.')[2]}.{name}", {}, moved, tensors)
        if is_dry_run():
            return
        start, npu = _library(self.folder)[f"launch_{name}"], _npu()
        start.argtypes, start.restype = (ctypes.c_uint32, ctypes.c_void_p, ctypes.c_char_p), None
        device = next(argument.device for argument in arguments if isinstance(argument, Tensor))
        with npu.device(device):
            # torch_npu hands its operators to the stream from another thread. Reading `npu_stream` waits until it
            # has handed over all so far, so the handle must be read anew each time, after the inputs were made.
            # Tensors may be freed once we return: the allocator reuses them only for later work on this stream.
            start(cores, npu.current_stream(device).npu_stream, _pack(arguments))
