"""Launch code for the keys that each query lists: a selection's candidates, and those of the indexer's loss.

Ascend cannot mask a gather or a scatter of rows. So keys are copied to a table whose rows are a whole tile wide, and
which starts with `PADDING` rows of zeros. Slots that name no key point at those, each lane at its own, so that their
atomic adds do not queue for one row.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

from hp_ops._core.chips import KIB
from hp_ops._core.kernel_op import is_under_func_transform
from hp_ops._core.launch import Launcher
from hp_ops._core.layout import MAX_ROW_STRIDE, unit_stride
from hp_ops._core.mixed_kernels import mixed_kernel_options, must_rewrite_gathers, shortest_row
from hp_ops._core.simulation import chip_of, is_dry_run
from hp_ops._core.tiling import MIN_BLOCK, block_size, ceil_div, grid, next_power_of_2

_launch = Launcher(f"{__package__}.triton_kernels_listed")
# Lists are padded to a multiple of this, which no tile of keys exceeds.
PADDING = 128
# A tile holds whole rows of the query and the keys.
_MAX_WIDTH = 256


def size_refusal(key: Tensor, listed: int) -> str | None:
    """For the indexer's `[B,C,D]` keys, of which a query lists `listed`. Kernels compare positions as fp32."""
    if key.shape[2] > _MAX_WIDTH:
        return f"its tiles hold indexer heads of at most {_MAX_WIDTH} values, not {key.shape[2]}"
    if max(key.shape[1], listed) > MAX_ROW_STRIDE - PADDING or key.shape[0] * key.shape[1] >= 2**31 - PADDING:
        return "it takes fewer than 2^24 keys in a sample or a list, and fewer than 2^31 in the batch"
    return None


def tracing_refusal(query: Tensor, argument: str) -> str | None:
    """A call that sums over ranks runs outside our custom ops, where nothing stands in for a kernel."""
    if torch.compiler.is_compiling() or is_under_func_transform():
        return f"with {argument} its kernels cannot run under torch.compile or torch.vmap"
    if not is_dry_run() and (query.is_meta or isinstance(query, FakeTensor)):
        return f"with {argument} its kernels cannot run on tensors without values"
    return None


def padded(count: int) -> int:
    return ceil_div(count, PADDING) * PADDING


def whole_row(width: int) -> int:
    """The columns of a tile that holds whole rows."""
    return max(next_power_of_2(width), MIN_BLOCK)


def new_table(key: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """A table of zeros for `[B,C,D]` keys, and the view of it that has their shape."""
    batch, length, width = key.shape
    table = key.new_zeros(PADDING + batch * length, max(whole_row(width), shortest_row(chip_of(key))), dtype=dtype)
    return table, table[PADDING:].view(batch, length, table.shape[1])[..., :width]


def table_of(key: Tensor, query: Tensor) -> Tensor:
    """The keys as a table, in the dtype of their product with `query`."""
    table, keys = new_table(key, torch.promote_types(query.dtype, key.dtype))
    keys.copy_(key)
    return table


def tile_side(keys: Tensor, largest: int, *, ascend_kib: int, gpu_kib: int) -> int:
    """How many whole rows like those of `keys` fit a tile of so many KiB.

    A GPU keeps several stages of a tile in its shared memory, of which the smaller ones have 99 KiB.
    """
    tile_bytes = KIB * (gpu_kib if chip_of(keys).generation == "gpu" else ascend_kib)
    return min(max(tile_bytes // (whole_row(keys.shape[-1]) * keys.itemsize), MIN_BLOCK), largest)


def head_tile(query: Tensor, table: Tensor) -> int:
    """The indexer's heads in a tile, for `[B,S,H,D]` queries."""
    return block_size(query.shape[2], tile_side(table, 64, ascend_kib=16, gpu_kib=16))


@dataclass(frozen=True)
class Listing:
    """What some consecutive queries of the flattened batch list."""

    first: int
    table_rows: Tensor  # int32 [T,slots]
    extents: Tensor  # int32 [T]: only padding follows, and kernels skip it

    @classmethod
    def of(cls, indices: Tensor, first: int, sequence: int, length: int) -> "Listing":
        """indices is `[T,K]`; any outside `range(length)` is padding."""
        (tokens, listed), slots = indices.shape, padded(indices.shape[1])
        table_rows = indices.new_empty(tokens, slots, dtype=torch.int32)
        extents = table_rows.new_empty(tokens)
        _launch(
            "list_rows", grid(chip_of(indices), tokens),
            indices.contiguous(), table_rows, extents, first, tokens, sequence, length, listed, slots, PADDING=PADDING,
        )  # fmt: skip
        return cls(first, table_rows, extents)

    def part(self, tokens: slice) -> "Listing":
        return Listing(self.first + tokens.start, self.table_rows[tokens], self.extents[tokens])

    def multiply(
        self, launch: Launcher, kernel: str, query: Tensor, table: Tensor, *arguments: Any, tasks: int = 1, **tile: Any
    ) -> None:
        """Launch a kernel that multiplies `[B,S,H,D]` queries by their keys, with so many `tasks` for each query."""
        (tokens, slots), chip = self.table_rows.shape, chip_of(query)
        launch(
            kernel, grid(chip, tokens * tasks, uses_dot=chip.generation != "gpu"),
            query, *query.stride()[:3], *query.shape[2:], table, self.table_rows, self.extents,
            self.first, tokens, query.shape[1], slots, *arguments,
            ascend=mixed_kernel_options(chip, single_buffered=True),
            **tile, COLUMNS=table.shape[1], REWRITE=must_rewrite_gathers(chip),
        )  # fmt: skip

    def write_scores(self, query: Tensor, table: Tensor, weights: Tensor, scores: Tensor) -> None:
        """The indexer's `[T,slots]` scores up to each extent, from `[T,H]` weights."""
        self.multiply(
            _launch, "listed_scores", unit_stride(query), table, weights.contiguous(), scores, scores.stride(0),
            HEADS=head_tile(query, table), KEYS=tile_side(table, PADDING, ascend_kib=32, gpu_kib=32), warps=8,
        )  # fmt: skip
