"""Both kernels go token by token, so a token's row moves once however many routes it has, and nothing is atomic."""

from torch import Tensor

from hp_eager.precision import compute_dtype
from hp_ops._core.launch import Launcher
from hp_ops._core.layout import unit_stride
from hp_ops._core.simulation import chip_of
from hp_ops._core.tiling import ceil_div, grid, row_tile, warps

_launch = Launcher(f"{__package__}.triton_kernels")


def _columns(rows: Tensor) -> int:
    return row_tile(chip_of(rows), rows.shape[1], 12 + 6 * rows.element_size(), whole_rows=False).columns


def _collect(rows: Tensor, slots: Tensor, probs: Tensor | None, out: Tensor) -> None:
    rows, columns, width = unit_stride(rows), _columns(rows), rows.shape[1]
    _launch(
        "collect", grid(chip_of(rows), slots.shape[0] * ceil_div(width, columns)),
        rows, slots.contiguous(), None if probs is None else probs.contiguous(), out,
        rows.stride(0), *slots.shape, width, COLUMNS=columns, warps=warps(columns),
    )  # fmt: skip


def _spread(
    tokens: Tensor, slots: Tensor, probs: Tensor | None, partners: Tensor | None, out: Tensor, dots: Tensor | None
) -> None:
    tokens, columns, width = unit_stride(tokens), _columns(tokens), tokens.shape[1]
    partners = None if partners is None else unit_stride(partners)
    _launch(
        "spread", grid(chip_of(tokens), slots.shape[0] * ceil_div(width, columns)),
        tokens, slots.contiguous(), None if probs is None else probs.contiguous(), partners, out, dots,
        tokens.stride(0), 0 if partners is None else partners.stride(0), *slots.shape, width,
        COLUMNS=columns, warps=warps(columns),
    )  # fmt: skip


def moe_token_permute_forward(tokens: Tensor, slots: Tensor, rows: Tensor) -> None:
    if rows.numel():
        _spread(tokens, slots, None, None, rows, None)


def moe_token_permute_backward(d_rows: Tensor, slots: Tensor, d_tokens: Tensor) -> None:
    _collect(d_rows, slots, None, d_tokens)


def moe_token_unpermute_forward(rows: Tensor, slots: Tensor, probs: Tensor | None, check: bool, out: Tensor) -> None:
    _collect(rows, slots, probs, out)


def moe_token_unpermute_backward(
    d_out: Tensor, slots: Tensor, probs: Tensor | None, rows: Tensor | None, d_rows: Tensor, d_probs: Tensor | None
) -> None:
    if d_rows.numel() == 0:
        return
    tiles = ceil_div(d_out.shape[1], _columns(d_out))
    dots = d_probs
    if d_probs is not None and tiles > 1:
        dots = d_probs.new_empty((tiles, *slots.shape), dtype=compute_dtype(d_probs))
    _spread(d_out, slots, probs, rows, d_rows, dots)
    if d_probs is not None and dots is not None and tiles > 1:
        d_probs.copy_(dots.sum(0))
