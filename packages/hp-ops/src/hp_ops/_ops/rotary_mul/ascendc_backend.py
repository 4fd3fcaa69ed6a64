"""`npu_rotary_mul`.

torch_npu's autograd always saves x, which only trained tables need. With fixed ones the backward is the forward
kernel again, turning the other way.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hp_ops._core.chips import Chip
from hp_ops._core.first_order import require_no_graph
from hp_ops._core.routes import direct_apply, is_plain_call
from hp_ops._core.tiling import PLANS
from hp_ops._core.vendor import absence, is_heads_view, load_torch_npu, needed_copy, needs_gradient, npu

load = load_torch_npu

_MAX_WIDTH = 894
_MAX_ROWS = 999  # of the batch, and of the heads
_MAX_ROWS_TRAINED = 1024  # of both together
# BNSD, BSND and SBND: the axes of the batch, the heads and the positions.
_LAYOUTS = ((0, 1, 2), (0, 2, 1), (1, 2, 0))

_Sizes = list[int]
_Shape = tuple[int, ...]


def refuse_rotary_mul(chip: Chip, x: Tensor, cos: Tensor, sin: Tensor, rotary_mode: str) -> str | None:
    if cos.shape[-1] != x.shape[-1]:
        return f"its kernel rotates all {x.shape[-1]} features, not the first {cos.shape[-1]}"
    if x.shape[-1] > _MAX_WIDTH:
        return f"its kernel takes at most {_MAX_WIDTH} features, not {x.shape[-1]}"
    if x.dtype != torch.float32 and not x.dtype == cos.dtype == sin.dtype:
        return f"it would round the tables to x's {x.dtype}"
    sizes, table = _in_memory_order(x.shape, cos.shape, is_heads_view(x))
    if _kernel_sizes(sizes, table, x.element_size(), rotary_mode, needs_gradient(cos, sin)) is None:
        return (
            f"its kernel cannot broadcast tables {table} over {sizes} in mode {rotary_mode!r}: it "
            f"takes one table a position, at most {_MAX_ROWS} batch rows and heads, and fewer on short sequences"
        )
    return absence("npu_rotary_mul")


def avoid_rotary_mul(x: Tensor, **_: Any) -> str | None:
    return None if is_heads_view(x) else needed_copy(x=x)


def refuse_rotary_mul_qk(chip: Chip, query: Tensor, key: Tensor, **tables: Any) -> str | None:
    if key.numel() == 0:
        return "its kernel takes no empty key"
    return refuse_rotary_mul(chip, query, **tables) or refuse_rotary_mul(chip, key, **tables)


def avoid_rotary_mul_qk(query: Tensor, key: Tensor, **_: Any) -> str | None:
    return needed_copy(**{name: x for name, x in (("query", query), ("key", key)) if not is_heads_view(x)})


def _in_memory_order(shape: _Shape, table: _Shape, swapped: bool) -> tuple[_Sizes, _Sizes]:
    """The sizes of x and of the tables, both at x's rank, with heads and positions swapped if x is a view of that."""
    both = list(shape), [1] * (len(shape) - len(table)) + list(table)
    if swapped:
        for sizes in both:
            sizes[-3], sizes[-2] = sizes[-2], sizes[-3]
    return both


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


def _can_tile(sizes: _Sizes, table: _Sizes, width: int, element_size: int, trained: bool) -> bool:
    """Mode "half" has more limits where `[B, N, S]` shares its tables among the heads. Only CANN's source has them."""
    batch, heads, positions = sizes
    if batch == 1 or heads == 1 or positions == 1 or table[1] != 1 or table[2] != positions:
        return True
    if table[0] == batch:
        return not trained or batch < positions
    if width // 2 * element_size % 32 == 0:
        return batch * heads <= 8 * positions
    # Narrower rows pass only if the sequence is long for the chip's core count, so we never send them this way.
    return width >= 80


def _kernel_sizes(
    shape: _Sizes, table: _Sizes, element_size: int, mode: str, trained: bool
) -> tuple[_Sizes, _Sizes] | None:
    """Three leading axes for x and for the tables that the kernel takes, if there are any."""
    given = shape[:-1], table[:-1]
    for sizes, table_sizes in (given, _merged(*given)):
        padding = [1] * (3 - len(sizes))
        found = padding + sizes, padding + table_sizes
        fits = len(sizes) <= 3 and _fits(*found, mode, trained)
        if fits and (mode != "half" or _can_tile(*found, shape[-1], element_size, trained)):
            return found
    return None


class _Plan(NamedTuple):
    """How one tensor and the tables are shown to the kernel."""

    swapped: bool  # Whether heads and positions change places, which puts x in its memory order.
    sizes: tuple[int, ...] | None  # The kernel's four axes, or None if x has those already.
    table_sizes: tuple[int, ...]
    swaps_tables: bool  # Whether the tables vary along both swapped axes, so that no view reorders them.


def _make_plan(x: Tensor, table: Tensor, mode: str, trained: bool) -> _Plan:
    swapped = is_heads_view(x)
    given, given_table = _in_memory_order(x.shape, table.shape, swapped)
    found = _kernel_sizes(given, given_table, x.element_size(), mode, trained)
    assert found is not None, "refuse_rotary_mul lets no other call through"
    sizes, table_sizes = ((*each, x.shape[-1]) for each in found)
    swaps_tables = swapped and given_table[-3] != 1 and given_table[-2] != 1
    return _Plan(swapped, None if list(sizes) == given else sizes, table_sizes, swaps_tables)


@functools.lru_cache(PLANS)
def _remembered_plan(shape: _Shape, strides: _Shape, dtype: torch.dtype, table: _Shape, mode: str) -> _Plan:
    x = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
    return _make_plan(x, x.new_empty(table), mode, False)


def _kernel_tables(plan: _Plan, dtype: torch.dtype, *tables: Tensor) -> list[Tensor]:
    ordered = [table.transpose(-3, -2) for table in tables] if plan.swaps_tables else tables
    return [(each if each.dtype == dtype else each.to(dtype)).contiguous().view(*plan.table_sizes) for each in ordered]


def _rotate_each(plans: list[_Plan], tensors: Sequence[Any], cos: Tensor, sin: Tensor, mode: str) -> tuple[Any, ...]:
    """Rotate each tensor that is not None. Query and key usually share one view of the tables."""
    results: list[Tensor | None] = []
    shared, tables, kernel = None, [cos, sin], npu().npu_rotary_mul
    for plan, x in zip(plans, tensors, strict=True):
        if x is None:
            results.append(None)
            continue
        swapped, sizes, table_sizes, swaps_tables = plan
        if shared != (layout := (table_sizes, swaps_tables, x.dtype)):
            shared, tables = layout, _kernel_tables(plan, x.dtype, cos, sin)
        x = (x.transpose(-3, -2) if swapped else x).contiguous()
        out = kernel(x if sizes is None else x.view(*sizes), *tables, rotary_mode=mode)
        out = out if sizes is None else out.view(x.shape)
        results.append(out.transpose(-3, -2) if swapped else out)
    return tuple(results)


def _flipped(table: Tensor, axis: int) -> Tensor:
    if table.dtype == torch.bfloat16:  # An A2 or A3 flips this dtype on its slow AI CPU.
        return table.view(torch.int16).flip(axis).view(torch.bfloat16)
    return table.flip(axis)


class _RotateByFixedTables(torch.autograd.Function):
    """Rotates x, and `other` too if it is not None."""

    @staticmethod
    def forward(
        ctx: Any, cos: Tensor, sin: Tensor, mode: str, plain: bool, x: Tensor, other: Tensor | None
    ) -> tuple[Tensor, ...]:
        tensors = (x,) if other is None else (x, other)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(cos, sin)
        ctx.mode, ctx.plain, ctx.requires_no_graph = mode, plain, True
        # Autograd forbids writing to a view that a Function returns, so it must not know the results for views.
        if not plain:
            ctx.plans = [_make_plan(each, cos, mode, False) for each in tensors]
            return tuple([out.detach() for out in _rotate_each(ctx.plans, tensors, cos, sin, mode)])
        ctx.plans = [_remembered_plan(each.shape, each.stride(), each.dtype, cos.shape, mode) for each in tensors]
        with torch._C._AutoDispatchBelowADInplaceOrView():
            return _rotate_each(ctx.plans, tensors, cos, sin, mode)

    @staticmethod
    def backward(ctx: Any, *d_outs: Tensor | None) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        if not torch.compiler.is_compiling():
            require_no_graph()
        if ctx.plain and is_plain_call(d_outs):
            with torch._C._AutoDispatchBelowADInplaceOrView():  # Views then cost the host no bookkeeping.
                return _gradients(ctx, d_outs, cos, sin)
        return _gradients(ctx, d_outs, cos, sin)


def _gradients(ctx: Any, d_outs: Sequence[Tensor | None], cos: Tensor, sin: Tensor) -> tuple[Tensor | None, ...]:
    # A feature's gradient comes through its partner's sine.
    pairs, axis = ((2, -1), -2) if ctx.mode == "half" else ((-1, 2), -1)
    back = _flipped(sin.contiguous().view(*sin.shape[:-1], *pairs), axis).neg_().view_as(sin)
    return (None, None, None, None, *_rotate_each(ctx.plans, d_outs, cos, back, ctx.mode), None)[:6]


_apply_directly = direct_apply(_RotateByFixedTables)


def _by_fixed_tables(cos: Tensor, sin: Tensor, mode: str, x: Tensor, other: Tensor | None) -> Any:
    if is_plain_call((cos, sin, x, other)):
        return _apply_directly(cos, sin, mode, True, x, other)
    return _RotateByFixedTables.apply(cos, sin, mode, False, x, other)  # type: ignore[no-untyped-call]


def rotary_mul(x: Tensor, cos: Tensor, sin: Tensor, rotary_mode: str) -> Tensor:
    results: tuple[Tensor, ...]
    if needs_gradient(cos, sin):
        results = _rotate_each([_make_plan(x, cos, rotary_mode, True)], [x], cos, sin, rotary_mode)
    else:
        results = _by_fixed_tables(cos, sin, rotary_mode, x, None)
    return results[0]


def rotary_mul_qk(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, rotary_mode: str) -> tuple[Tensor, Tensor]:
    # One Function would make a frozen tensor's result require a gradient. torch.compile takes no tensor twice in one.
    if cos.requires_grad or sin.requires_grad or query.requires_grad != key.requires_grad or query is key:
        return rotary_mul(query, cos, sin, rotary_mode), rotary_mul(key, cos, sin, rotary_mode)
    both: tuple[Tensor, Tensor] = _by_fixed_tables(cos, sin, rotary_mode, query, key)
    return both
