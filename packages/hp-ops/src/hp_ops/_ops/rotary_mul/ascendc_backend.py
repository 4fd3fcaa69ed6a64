"""`npu_rotary_mul`.

torch_npu's autograd always saves x, which only trained tables need. With fixed ones the backward is the forward
kernel again, turning the other way.
"""

from typing import Any

import torch
from torch import Tensor

from hp_ops._core.chips import Chip
from hp_ops._core.vendor import absence, is_heads_view, load_torch_npu, needed_copy, needs_gradient, npu

load = load_torch_npu

_MAX_WIDTH = 894
_MAX_ROWS = 999  # of the batch, and of the heads
_MAX_ROWS_TRAINED = 1024  # of both together
# BNSD, BSND and SBND: the axes of the batch, the heads and the positions.
_LAYOUTS = ((0, 1, 2), (0, 2, 1), (1, 2, 0))

_Sizes = list[int]


def refuse_rotary_mul(chip: Chip, x: Tensor, cos: Tensor, sin: Tensor, rotary_mode: str) -> str | None:
    if cos.shape[-1] != x.shape[-1]:
        return f"its kernel rotates all {x.shape[-1]} features, not the first {cos.shape[-1]}"
    if x.shape[-1] > _MAX_WIDTH:
        return f"its kernel takes at most {_MAX_WIDTH} features, not {x.shape[-1]}"
    if x.dtype != torch.float32 and not x.dtype == cos.dtype == sin.dtype:
        return f"it would round the tables to x's {x.dtype}"
    x, cos, sin = _in_memory_order(x, cos, sin)
    if _kernel_sizes(x, cos, rotary_mode, needs_gradient(cos, sin)) is None:
        return (
            f"its kernel cannot broadcast tables {list(cos.shape)} over {list(x.shape)} in mode {rotary_mode!r}: it "
            f"takes one table a position, at most {_MAX_ROWS} batch rows and heads, and fewer on short sequences"
        )
    return absence("npu_rotary_mul")


def avoid_rotary_mul(x: Tensor, **_: Any) -> str | None:
    return None if is_heads_view(x) else needed_copy(x=x)


def _in_memory_order(x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The tables get x's rank."""
    missing = (None,) * (x.dim() - cos.dim())
    if is_heads_view(x):
        return x.transpose(-3, -2), cos[missing].transpose(-3, -2), sin[missing].transpose(-3, -2)
    return x, cos[missing], sin[missing]


def _merged(sizes: _Sizes, table: _Sizes) -> tuple[_Sizes, _Sizes]:
    """Join neighbouring axes along which the table either varies or does not."""
    joined: _Sizes = []
    joined_table: _Sizes = []
    for size, table_size in zip(sizes, table, strict=True):
        # They can be joined if the table would cover all of the new axis, or none of it.
        if joined and (table_size * joined_table[-1] == size * joined[-1] or table_size * joined_table[-1] == 1):
            size, table_size = size * joined.pop(), table_size * joined_table.pop()
        joined.append(size)
        joined_table.append(table_size)
    return joined, joined_table


def _fits(sizes: _Sizes, table: _Sizes, mode: str, trained: bool) -> bool:
    for batch, heads, positions in _LAYOUTS:
        rows = sizes[batch] * sizes[heads]
        if mode == "interleave":
            fits = table[batch] == 1 and table[heads] == 1 and rows <= _MAX_ROWS
        else:
            fits = table[heads] == 1 or table[batch] == sizes[batch]
            fits = fits and max(sizes[batch], sizes[heads]) <= _MAX_ROWS and (not trained or rows <= _MAX_ROWS_TRAINED)
        if fits and table[positions] == sizes[positions]:
            return True
    return False


def _can_tile(sizes: _Sizes, table: _Sizes, x: Tensor, trained: bool) -> bool:
    """Mode "half" has more limits where `[B, N, S]` shares its tables among the heads. Only CANN's source has them."""
    batch, heads, positions = sizes
    if batch == 1 or heads == 1 or positions == 1 or table[1] != 1 or table[2] != positions:
        return True
    if table[0] == batch:
        return not trained or batch < positions
    if x.shape[-1] // 2 * x.element_size() % 32 == 0:
        return batch * heads <= 8 * positions
    # Narrower rows pass only if the sequence is long for the chip's core count, so we never send them this way.
    return x.shape[-1] >= 80


def _kernel_sizes(x: Tensor, table: Tensor, mode: str, trained: bool) -> tuple[_Sizes, _Sizes] | None:
    """Three leading axes for x and for the tables that the kernel takes, if there are any."""
    given = list(x.shape[:-1]), list(table.shape[:-1])
    for sizes, table_sizes in (given, _merged(*given)):
        padding = [1] * (3 - len(sizes))
        found = padding + sizes, padding + table_sizes
        if len(sizes) <= 3 and _fits(*found, mode, trained) and (mode != "half" or _can_tile(*found, x, trained)):
            return found
    return None


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, mode: str, trained: bool) -> Tensor:
    found = _kernel_sizes(x, cos, mode, trained)
    assert found is not None, "refuse_rotary_mul lets no other call through"
    sizes, table_sizes = found
    cos, sin = (table.to(x.dtype).contiguous().view(*table_sizes, -1) for table in (cos, sin))
    out: Tensor = npu().npu_rotary_mul(x.contiguous().view(*sizes, -1), cos, sin, rotary_mode=mode)
    return out.view(x.shape)


class _RotateByFixedTables(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, mode: str) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.mode = mode
        return _rotate(x, cos, sin, mode, trained=False).detach()  # no view, so the caller may write to it

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        # A feature's gradient comes through its partner's sine.
        pairs, axis = ((2, -1), -2) if ctx.mode == "half" else ((-1, 2), -1)
        back = sin.unflatten(-1, pairs).flip(axis).neg_().flatten(-2)
        return _rotate(d_out, cos, back, ctx.mode, trained=False), None, None, None


def rotary_mul(x: Tensor, cos: Tensor, sin: Tensor, rotary_mode: str) -> Tensor:
    ordered = _in_memory_order(x, cos, sin)
    if needs_gradient(cos, sin):
        out = _rotate(*ordered, rotary_mode, trained=True)
    else:
        out = _RotateByFixedTables.apply(*ordered, rotary_mode)  # type: ignore[no-untyped-call]
    return out.transpose(-3, -2) if is_heads_view(x) else out
