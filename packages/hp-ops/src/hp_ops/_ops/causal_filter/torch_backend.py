from bisect import bisect_left
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from hp_eager.precision import compute_dtype
from hp_ops._core.packing import host_boundaries, token_positions
from hp_ops._core.simulation import chip_of
from hp_ops._core.tiling import rows_per_span, spans


class _Filter:
    """The filter over tiles of `[rows, tokens]`. `taps[lag]` weighs the token `lag` places back."""

    def __init__(self, x: Tensor, weight: Tensor, bias: Tensor | None, cu_seqlens: Tensor | None) -> None:
        self.dtype = compute_dtype(x, weight, bias)
        self.taps = weight.to(self.dtype).flip(0).contiguous()
        self.halo = len(weight) - 1
        self._x, self._bias = x, None if bias is None else bias.to(self.dtype)
        self._positions = None if cu_seqlens is None else token_positions(cu_seqlens, x.shape[1])[:, None]
        on_host = chip_of(x).device_type == "cpu"  # elsewhere, reading the boundaries would stall the device
        self._boundaries = host_boundaries(cu_seqlens, x.shape[1]) if cu_seqlens is not None and on_host else None

    def tiles(self) -> list[tuple[slice, slice]]:
        batch, length, width = self._x.shape
        size = max(rows_per_span(self._x, width), 4 * self.halo)
        return list(product(spans(batch, max(size // length, 1)), spans(length, size)))

    def read(self, rows: slice, tokens: slice) -> Tensor:
        """The tile, after the `halo` tokens that come before it."""
        present = self._x[rows, max(tokens.start - self.halo, 0) : tokens.stop]
        absent = max(self.halo - tokens.start, 0)
        tile = present.new_empty(len(present), absent + present.shape[1], present.shape[2], dtype=self.dtype)
        tile[:, :absent], tile[:, absent:] = 0, present
        return tile

    def reaching(self, values: Tensor, start: int, lag: int) -> Tensor:
        """`values` of the tokens from `start` on, with zeros for those whose sequence has none `lag` places back."""
        stop = start + values.shape[1]
        if self._positions is None or lag == 0 or self._is_one_sequence(max(start - lag, 0), stop):
            return values
        return values.where(self._positions[start:stop] >= lag, 0)

    def _is_one_sequence(self, start: int, stop: int) -> bool:
        bounds = self._boundaries
        return bounds is not None and bisect_left(bounds, start + 1) == bisect_left(bounds, stop)

    def delayed(self, tile: Tensor, start: int, lag: int) -> Tensor:
        return self.reaching(tile[:, self.halo - lag : tile.shape[1] - lag], start, lag)

    def apply(self, tile: Tensor, start: int) -> Tensor:
        sums = tile[:, self.halo :] * self.taps[0]
        for lag in range(1, len(self.taps)):
            sums.addcmul_(self.delayed(tile, start, lag), self.taps[lag])
        return sums if self._bias is None else sums.add_(self._bias)


def causal_filter_forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    cu_seqlens: Tensor | None,
    silu: bool,
    sequence_first: bool,
    out: Tensor,
) -> None:
    fir = _Filter(x, weight, bias, cu_seqlens)
    for rows, tokens in fir.tiles():
        sums = fir.apply(fir.read(rows, tokens), tokens.start)
        if silu:
            F.silu(sums, inplace=True)
        out[rows, tokens] = sums if mask is None else sums.where(mask[rows, tokens, None], 0)


def causal_filter_backward(
    d_out: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    cu_seqlens: Tensor | None,
    silu: bool,
    sequence_first: bool,
    filter_trains: bool,
    d_x: Tensor,
    d_weight: Tensor | None,
    d_bias: Tensor | None,
) -> None:
    fir = _Filter(x, weight, bias, cu_seqlens)
    d_taps, d_shift = torch.zeros_like(fir.taps), torch.zeros_like(fir.taps[0])
    for rows, tokens in fir.tiles():
        start, count = tokens.start, tokens.stop - tokens.start
        fed = slice(start, tokens.stop + fir.halo)  # the outputs that these tokens feed
        tile, d_sums = fir.read(rows, fed), d_out[rows, fed].to(fir.dtype)
        if mask is not None:
            d_sums = d_sums.where(mask[rows, fed, None], 0)
        if silu:
            d_sums = torch.ops.aten.silu_backward(d_sums, fir.apply(tile, start))
        d_tile = d_sums[:, :count] * fir.taps[0]
        for lag in range(1, min(len(weight), d_sums.shape[1])):
            later = fir.reaching(d_sums[:, lag : lag + count], start + lag, lag)
            d_tile[:, : later.shape[1]].addcmul_(later, fir.taps[lag])
        d_x[rows, tokens] = d_tile
        if d_weight is not None:
            for lag in range(len(weight)):
                earlier = fir.delayed(tile, start, lag)[:, :count]
                d_taps[lag] += torch.mul(d_sums[:, :count], earlier, out=d_tile).sum((0, 1))
        if d_bias is not None:
            d_shift += d_sums[:, :count].sum((0, 1))
    if d_weight is not None:
        d_weight.copy_(d_taps.flip(0))
    if d_bias is not None:
        d_bias.copy_(d_shift)
