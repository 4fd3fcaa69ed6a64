"""The calls that an A2 or A3 runs as several kernels through fp32 buffers, where no dispatch mode sees them.

The rules follow CANN 8.5 to 9.1: `aclnn_addmm.cpp` in ops-nn, and in ops-math the file of each arithmetic operator.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

aten = torch.ops.aten
DEVICES = ("910b2", "910b3", "910b4", "910c")
_HALF = (torch.bfloat16, torch.float16)
_PRODUCTS = (aten.addmm, aten.addmm_)
# These have a kernel that reads half precision beside fp32. It writes fp32, and has no `alpha`.
_READ_MIXED = (aten.mul, aten.add, aten.add_, aten.div, aten.div_)
_ARITHMETIC = {*_READ_MIXED, aten.mul_, aten.sub, aten.sub_, aten.addcmul, aten.addcmul_, aten.addcdiv, aten.addcdiv_}


class Passes(NamedTuple):
    workspace: int  # The bytes of the buffers, which last as long as the call.
    own: int  # The bytes that the kernel with the call's own name moves.
    others: list[tuple[str, int]]  # Each further kernel, and the bytes that it moves.


def passes_of(func: Any, args: Any, kwargs: Any, result: Any) -> Passes | None:
    """None if the call is one kernel on its own operands."""
    if func.overloadpacket in _PRODUCTS:
        return _product(args[0], args[1], args[2], kwargs.get("beta", 1), kwargs.get("alpha", 1), result)
    if func.overloadpacket in _ARITHMETIC:
        reads_mixed = func.overloadpacket in _READ_MIXED and kwargs.get("alpha", 1) == 1
        # A trace cannot tell a scalar on the device from one on the host, which is no operand.
        return _arithmetic([each for each in args if isinstance(each, Tensor) and each.dim()], reads_mixed, result)
    return None


def _cast(tensor: Tensor) -> tuple[str, int]:
    """Between half precision and fp32, either way."""
    return "cast", 6 * tensor.numel()


def _product(term: Tensor, left: Tensor, right: Tensor, beta: float, alpha: float, result: Tensor) -> Passes | None:
    """The product is written in fp32, the term is widened, and their sum goes to a third buffer to be narrowed."""
    columns = right.shape[1]
    is_bias = beta == alpha == 1 and term.shape in ((columns,), (1, columns))
    if left.dtype not in _HALF or is_bias or beta == 0 or not result.numel():
        return None
    buffers = 4 * (2 * result.numel() + term.numel())
    own = 2 * (left.numel() + right.numel()) + 4 * result.numel()
    return Passes(buffers, own, [_cast(term), ("add", buffers), _cast(result)])


def _arithmetic(operands: list[Tensor], reads_mixed: bool, result: Tensor) -> Passes | None:
    halves = [operand for operand in operands if operand.dtype in _HALF]
    if not halves or not any(operand.dtype == torch.float32 for operand in operands):
        return None
    copied = ([] if reads_mixed else halves) + ([result] if result.dtype in _HALF else [])
    if not copied or not result.numel():
        return None
    read = sum(operand.numel() * (operand.itemsize if reads_mixed else 4) for operand in operands)
    return Passes(4 * sum(each.numel() for each in copied), read + 4 * result.numel(), list(map(_cast, copied)))
