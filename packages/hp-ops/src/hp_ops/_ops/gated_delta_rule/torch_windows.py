"""Walks each sequence in windows of a few chunks. The backward keeps one state a window, and recomputes the others."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from hp_ops._core.packing import host_boundaries
from hp_ops._core.tiling import ceil_div, rows_per_span, spans
from hp_ops._ops.gated_delta_rule.chunks import CHUNK, L2_EPS
from hp_ops._ops.gated_delta_rule.torch_chunks import row_dots


@dataclass(frozen=True)
class Window:
    """Moves some tokens of some rows between `[B, T, heads, features]` and the tiles of `Chunks`."""

    number: int
    rows: slice
    tokens: slice
    key_heads: int
    dtype: torch.dtype

    def _pieces(self, tensor: Tensor, tile: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Matching views of the two: the whole chunks, then a short last one."""
        part, by_token = tensor[self.rows, self.tokens], tile.flatten(2, 3).permute(1, 0, 3, 2, 4)
        whole, rest = divmod(part.shape[1], CHUNK)
        if whole:
            yield part[:, : whole * CHUNK].unflatten(1, (whole, CHUNK)), by_token[:, :whole]
        if rest:
            yield part[:, whole * CHUNK :], by_token[:, whole, :rest]

    def take(self, tensor: Tensor) -> Tensor:
        rows, length, heads, features = tensor[self.rows, self.tokens].shape
        shape = (ceil_div(length, CHUNK), rows, self.key_heads, heads // self.key_heads, CHUNK, features)
        tile = tensor.new_empty(shape, dtype=self.dtype)
        if length % CHUNK:
            tile[-1].zero_()
        for source, target in self._pieces(tensor, tile):
            target.copy_(source)
        return tile

    def put(self, tensor: Tensor, tile: Tensor) -> None:
        for target, source in self._pieces(tensor, tile):
            target.copy_(source)

    def put_inverse(self, saved: Tensor, inverse: Tensor) -> None:
        """The empty upper triangle keeps, transposed, what rounding to bf16 takes from the lower one.

        When keys nearly repeat, a chunk's updates almost cancel, and bf16 alone is too coarse for the backward.
        """
        if saved.dtype != self.dtype:
            inverse = inverse + (inverse - inverse.to(saved.dtype)).mT
        self.put(saved, inverse)

    def take_inverse(self, saved: Tensor) -> Tensor:
        tile = self.take(saved)
        return tile if saved.dtype == self.dtype else tile.tril().add_(tile.mT.tril(-1))

    def take_gates(self, gates: Tensor) -> Tensor:
        tile, rest = self.take(gates), (self.tokens.stop - self.tokens.start) % CHUNK
        if rest:
            tile[-1, ..., rest:, :] = tile[-1, ..., rest - 1 : rest, :].clone()
        return tile

    def take_unit(self, tensor: Tensor, normalize: bool) -> tuple[Tensor, Tensor | None]:
        """The tile of q or k, and what it was multiplied by if it is normalized."""
        tile = self.take(tensor)
        if not normalize:
            return tile, None
        factors = row_dots(tile, tile).add_(L2_EPS).rsqrt_()
        return tile.mul_(factors), factors


def _walks(q: Tensor, v: Tensor, cu_seqlens: Tensor | None, dtype: torch.dtype) -> Iterator[tuple[slice, list[Window]]]:
    """Sequences that advance together: their place among the states, and their windows."""
    batch, length, key_heads, key_size = q.shape
    # A window of one chunk would copy a state in and out for each one that it computes.
    chunks = max(rows_per_span(q, v.shape[2] * CHUNK * (key_size + v.shape[3])), 2)
    if cu_seqlens is None:
        groups = [(rows, rows, 0, length) for rows in spans(batch, chunks)]
    else:
        bounds = host_boundaries(cu_seqlens, length)
        groups = [(one, slice(0, 1), bounds[one.start], bounds[one.stop]) for one in spans(len(bounds) - 1, 1)]
    for sequences, rows, start, end in groups:
        size = CHUNK * (chunks // (rows.stop - rows.start))
        windows = [
            Window(span.start // size, rows, slice(start + span.start, start + span.stop), key_heads, dtype)
            for span in spans(end - start, size)
        ]
        yield sequences, windows


def _state(given: Tensor | None, sequences: slice, q: Tensor, v: Tensor, dtype: torch.dtype) -> Tensor:
    """`[rows, H, Hv / H, K, V]`: the given states of these sequences, or zeros."""
    if given is None:
        states = q.new_zeros((), dtype=dtype).expand(
            sequences.stop - sequences.start, v.shape[2], q.shape[3], v.shape[3]
        )
    else:
        states = given[sequences].to(dtype)
    return torch.unflatten(states, 1, (q.shape[2], -1))


def before_norm(d_unit: Tensor, unit: Tensor, factors: Tensor | None) -> Tensor:
    return d_unit if factors is None else d_unit.addcmul_(unit, row_dots(unit, d_unit), value=-1).mul_(factors)


def walk(
    advance: Callable[[Window, Tensor], Tensor], q: Tensor, v: Tensor, cu_seqlens: Tensor | None, dtype: torch.dtype,
    initial: Tensor | None, final: Tensor | None,
) -> None:  # fmt: skip
    """`advance(window, state)` returns the state after the window."""
    for sequences, windows in _walks(q, v, cu_seqlens, dtype):
        state = _state(initial, sequences, q, v, dtype)
        for window in windows:
            state = advance(window, state)
        if final is not None:
            final[sequences] = state.flatten(1, 2)


def walk_back(
    advance: Callable[[Window, Tensor], Tensor], retreat: Callable[[Window, Tensor, Tensor], Tensor],
    q: Tensor, v: Tensor, cu_seqlens: Tensor | None, dtype: torch.dtype,
    initial: Tensor | None, d_final: Tensor | None, d_initial: Tensor | None,
) -> None:  # fmt: skip
    """`retreat(window, state before it, gradient of the state after it)` returns the gradient of the one before."""

    def through(windows: list[Window], state: Tensor, d_state: Tensor) -> Tensor:
        starts = state.new_empty(windows[-1].number + 1, *state.shape)
        starts[0] = state
        for window in windows[:-1]:
            starts[window.number + 1] = advance(window, starts[window.number])
        for window in reversed(windows):
            d_state = retreat(window, starts[window.number], d_state)
        return d_state

    for sequences, windows in _walks(q, v, cu_seqlens, dtype):
        d_state = _state(d_final, sequences, q, v, dtype)
        if windows:
            d_state = through(windows, _state(initial, sequences, q, v, dtype), d_state)
        if d_initial is not None:
            d_initial[sequences] = d_state.flatten(1, 2)
