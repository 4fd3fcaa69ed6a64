"""The scratch buffers that torch's CPU kernels allocate and free within one call, where no dispatch mode sees them.

Each rule maps a call's `(args, result)` to bytes, and the tests compare it with the real allocator. The rules apply
only to `--device cpu`: of an accelerator's workspaces, only those of `ascend_passes` are counted.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hp_census import _internals
from hp_census._tensors import tensors_in

aten = torch.ops.aten
_HALF = (torch.bfloat16, torch.float16)
_Rule = Callable[[Any, Any], int]


def scratch_bytes(func: Any, args: Any, result: Any) -> int:
    rule = _rule_for(func)
    return 0 if rule is None else rule(args, result)


@functools.cache
def _rule_for(func: Any) -> _Rule | None:
    if func.overloadpacket in _RULES:
        return _RULES[func.overloadpacket]
    promotes = torch.Tag.pointwise in func.tags and not func.name().startswith(("aten::masked_fill", "aten::where"))
    return _promotion if promotes else None


def _bytes(tensor: Tensor, dtype: torch.dtype | None = None) -> int:
    return tensor.numel() * (dtype or tensor.dtype).itemsize


def _promotion(args: Any, result: Any) -> int:
    """A pointwise kernel copies its operands to their common dtype, and makes a narrower result in that dtype too."""
    operands = [argument for argument in args if isinstance(argument, Tensor) and argument.dim()]
    if not operands or not isinstance(result, Tensor):
        return 0
    common = functools.reduce(torch.promote_types, (tensor.dtype for tensor in (*operands, result)))
    tensors = operands if result.dtype == torch.bool else (*operands, result)
    return sum(_bytes(tensor, common) for tensor in tensors if tensor.dtype != common)


def _cast_input(args: Any, result: Tensor) -> int:
    return 0 if args[0].dtype == result.dtype else _bytes(args[0], result.dtype)


def _reduce_in_fp32(args: Any, result: Tensor) -> int:
    if result.dtype in _HALF:
        return _bytes(args[0], torch.float32) + _bytes(result, torch.float32)
    return _cast_input(args, result)


def _contiguous_copies(args: Any, result: Any) -> int:
    return sum(_bytes(tensor) for tensor in tensors_in(args) if not tensor.is_contiguous())


def _matrix_copies(args: Any, result: Any) -> int:
    """A matrix is copied for BLAS unless its smaller stride is 1, which a broadcast matrix's is not."""
    matrices = [tensor for tensor in tensors_in(args) if tensor.dim() == 2][-2:]
    return sum(_bytes(m) for m in matrices if min(m.shape) > 1 and min(m.stride()) != 1)


def _broadcast_copies(args: Any, result: Tensor) -> int:
    """oneDNN copies a matrix that a batch shares. A frozen linear layer gives it one, if its input is a slice."""
    if result.dtype != torch.bfloat16 or not _internals.HAS_ONEDNN_BF16:
        return 0
    return sum(_bytes(operand) for operand in args[:2] if len(operand) > 1 and operand.stride(0) == 0)


def _convolution(args: Any, result: Any) -> int:
    """oneDNN copies two activations at a time into its own memory layout."""
    return _bytes(args[0]) + _bytes(result if isinstance(result, Tensor) else args[1])


def _attention_tile(query: Tensor, key: Tensor) -> tuple[int, int]:
    """The rows and columns of the block of scores that each thread of the CPU's flash attention works on."""
    length = query.shape[2]
    return min(length, 256 if length >= 768 else 64 if length >= 192 else 32), min(key.shape[2], 512)


def _attention(args: Any, result: Any) -> int:
    query = args[0]
    rows, columns = _attention_tile(query, args[1])
    narrow = 2 * rows * columns if query.dtype in _HALF else 0
    return torch.get_num_threads() * (4 * rows * (columns + 2 + query.shape[3]) + narrow)  # type: ignore[no-any-return]


def _attention_backward(args: Any, result: Any) -> int:
    rows, columns = _attention_tile(args[1], args[2])
    tiles = (12 if args[1].dtype in _HALF else 8) * rows * columns + 4 * rows
    _, heads, _, width = args[0].shape
    token_major = args[0].stride()[1:] == (width, heads * width, 1)
    return torch.get_num_threads() * tiles + (0 if token_major or heads == 1 else _bytes(args[0]))


_RULES: dict[Any, _Rule] = {
    aten.sum: _cast_input,
    aten.cumsum: _cast_input,
    aten.cat: lambda args, result: max(_bytes(part) * (part.dtype != result.dtype) for part in args[0]),
    aten.mean: _reduce_in_fp32,
    aten.linalg_vector_norm: _reduce_in_fp32,
    **dict.fromkeys(_internals.SOFTMAXES, _contiguous_copies),
    _internals.safe_softmax: lambda args, result: _bytes(result, torch.bool),
    aten.logsumexp: lambda args, result: _bytes(args[0]),
    aten.mm: _matrix_copies,
    aten.addmm: _matrix_copies,
    aten.bmm: _broadcast_copies,
    aten.convolution: _convolution,
    aten.convolution_backward: _convolution,
    _internals.cpu_attention: _attention,
    _internals.cpu_attention_backward: _attention_backward,
}
