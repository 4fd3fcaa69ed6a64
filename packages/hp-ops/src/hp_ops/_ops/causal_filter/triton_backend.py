"""The kernels keep up to four taps on chip. A longer filter is the sum of such filters, each on delayed tokens."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hp_ops._core.launch import Launcher
from hp_ops._core.layout import unit_stride
from hp_ops._core.packing import token_positions
from hp_ops._core.simulation import chip_of
from hp_ops._core.tiling import ceil_div, grid, row_tile

_launch = Launcher(f"{__package__}.triton_kernels")
_KERNEL_TAPS = 4
# A run of tokens rereads its neighbours' edges and writes its own fp32 gradient of the filter. At this length both
# are small beside the run. A GPU needs more, narrower tasks to be busy, and its cache serves the edges.
_MIN_RUN, _MIN_GPU_RUN, _GPU_COLUMNS = 64, 32, 512


class _Filter(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    mask: Tensor | None
    positions: Tensor | None
    silu: bool


def _start(name: str, bytes_per_column: int, fir: _Filter, *tokens: Tensor, trains: bool = False) -> Tensor | None:
    """Launch a kernel on `[B, S, H]` tensors. If the filter trains, return its gradient, with the bias's last."""
    tokens = tuple(map(unit_stride, tokens))
    (batch, length, width), chip, taps = tokens[0].shape, chip_of(tokens[0]), len(fir.weight)
    columns, shortest = row_tile(chip, width, bytes_per_column, whole_rows=False).columns, _MIN_RUN
    if chip.generation == "gpu":
        columns, shortest = min(columns, _GPU_COLUMNS), _MIN_GPU_RUN
    column_tiles, count = ceil_div(width, columns), batch * length
    run = ceil_div(count, max(min(chip.vector_cores // column_tiles, count // shortest), 1))
    runs = ceil_div(count, run)
    partial_rows = taps + (fir.bias is not None)
    partials = tokens[0].new_empty(runs, partial_rows, width, dtype=torch.float32) if trains else None
    _launch(
        name, grid(chip, runs * column_tiles),
        *tokens, *([partials] if name == "backward" else []),
        fir.weight.contiguous(), None if fir.bias is None else fir.bias.contiguous(),
        None if fir.mask is None else fir.mask.contiguous().view(torch.int8), fir.positions,
        *(stride for tensor in tokens for stride in tensor.stride()[:2]), count, length, width, run,
        TAPS=taps, SILU=fir.silu, COLUMNS=columns,
    )  # fmt: skip
    return None if partials is None else partials.sum(0)


def _forward(fir: _Filter, x: Tensor, out: Tensor) -> None:
    _start("forward", 72, fir, x, out)


def _backward(fir: _Filter, d_out: Tensor, x: Tensor, d_x: Tensor, trains: bool) -> Tensor | None:
    return _start("backward", 144, fir, d_out, x, d_x, trains=trains)


def _parts(fir: _Filter, length: int) -> Iterator[tuple[int, slice, _Filter]]:
    """A long filter as short ones: each one's delay, its rows of the weight, and itself over `tokens[delay:]`."""
    taps = len(fir.weight)
    for delay in range(0, min(taps, length), _KERNEL_TAPS):
        rows = slice(max(taps - delay - _KERNEL_TAPS, 0), taps - delay)
        positions = None if fir.positions is None else fir.positions[delay:] - delay
        reached = None if positions is None else positions[None] >= 0
        yield delay, rows, _Filter(fir.weight[rows], None, reached, positions, False)


def _long_sums(fir: _Filter, x: Tensor) -> Tensor:
    length, sums = x.shape[1], x.new_zeros(x.shape, dtype=torch.float32)
    term = torch.empty_like(sums)
    for delay, _, part in _parts(fir, length):
        _forward(part, x[:, : length - delay], term[:, delay:])
        sums[:, delay:] += term[:, delay:]
    return sums if fir.bias is None else sums.add_(fir.bias)


def _long_backward(fir: _Filter, d_out: Tensor, x: Tensor, d_x: Tensor, trains: bool) -> Tensor | None:
    length, d_sums = x.shape[1], d_out if fir.mask is None else d_out.where(fir.mask[:, :, None], 0)
    if fir.silu:
        d_sums = torch.ops.aten.silu_backward(d_sums.float(), _long_sums(fir, x))
    total = x.new_zeros(x.shape, dtype=torch.float32)
    term, d_filter = torch.empty_like(total), total.new_zeros(len(fir.weight) + 1, x.shape[2])
    for delay, rows, part in _parts(fir, length):
        early = slice(length - delay)
        d_taps = _backward(part, d_sums[:, delay:], x[:, early], term[:, early], trains)
        total[:, early] += term[:, early]
        if d_taps is not None:
            d_filter[rows] = d_taps
    d_x.copy_(total)
    if trains and fir.bias is not None:
        d_filter[-1] = d_sums.sum((0, 1), dtype=torch.float32)
    return d_filter if trains else None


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
    fir = _Filter(weight, bias, mask, None if cu_seqlens is None else token_positions(cu_seqlens, x.shape[1]), silu)
    if len(weight) <= _KERNEL_TAPS:
        _forward(fir, x, out)
        return
    sums = _long_sums(fir, x)
    out.copy_(F.silu(sums, inplace=True) if silu else sums)
    if mask is not None:
        out.masked_fill_(~mask[:, :, None], 0)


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
    fir = _Filter(weight, bias, mask, None if cu_seqlens is None else token_positions(cu_seqlens, x.shape[1]), silu)
    d_filter = (_backward if len(weight) <= _KERNEL_TAPS else _long_backward)(fir, d_out, x, d_x, filter_trains)
    if d_filter is not None and d_weight is not None:
        d_weight.copy_(d_filter[: len(weight)])
        if d_bias is not None:
            d_bias.copy_(d_filter[-1])
