"""A task is one column tile of one token. Rows are addressed by scalars, so each moves as one contiguous block."""

import triton.language as tl

from hp_ops._core.triton_language import device_function, kernel, load, narrow, offset_of, store, widen


@device_function
def _slot(slots: tl.tensor, route: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Clamped, so that a bad index reaches no memory outside the tensor."""
    return tl.minimum(tl.maximum(tl.load(slots + route), 0), count - 1)


@kernel
def collect(
    source: tl.tensor, slots: tl.tensor, probs: tl.tensor, out: tl.tensor,
    source_stride: tl.tensor, tokens: tl.tensor, routes: tl.tensor, width: tl.tensor, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """`out[t] = sum_k probs[t, k] * source[slots[t, k]]`."""
    tiles = tl.cdiv(width, COLUMNS)
    for task in range(tl.program_id(0), tokens * tiles, tl.num_programs(0)):
        token, columns = task // tiles, task % tiles * COLUMNS + tl.arange(0, COLUMNS)
        live = columns < width
        total = tl.zeros((COLUMNS,), tl.float32)
        for choice in range(routes):
            route = token * routes + choice
            values = load(source + offset_of(_slot(slots, route, tokens * routes), source_stride) + columns, live)
            if probs is not None:
                values *= widen(tl.load(probs + route))
            total += values
        store(out + offset_of(token, width) + columns, total, live)


@kernel
def spread(
    source: tl.tensor, slots: tl.tensor, probs: tl.tensor, partners: tl.tensor, out: tl.tensor, dots: tl.tensor,
    source_stride: tl.tensor, partner_stride: tl.tensor, tokens: tl.tensor, routes: tl.tensor, width: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """`out[slots[t, k]] = probs[t, k] * source[t]`, and `dots[tile, t, k] = source[t] . partners[slots[t, k]]`."""
    tiles = tl.cdiv(width, COLUMNS)
    for task in range(tl.program_id(0), tokens * tiles, tl.num_programs(0)):
        token, columns = task // tiles, task % tiles * COLUMNS + tl.arange(0, COLUMNS)
        live = columns < width
        values = tl.load(source + offset_of(token, source_stride) + columns, mask=live, other=0.0)
        for choice in range(routes):
            route = token * routes + choice
            slot = _slot(slots, route, tokens * routes)
            if probs is None:
                tl.store(out + offset_of(slot, width) + columns, values, mask=live)
            else:
                store(out + offset_of(slot, width) + columns, widen(values) * widen(tl.load(probs + route)), live)
            if partners is not None:
                dot = tl.sum(widen(values) * load(partners + offset_of(slot, partner_stride) + columns, live), 0)
                tl.store(dots + offset_of(task % tiles, tokens * routes) + route, narrow(dot, dots.dtype.element_ty))
