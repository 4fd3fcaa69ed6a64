"""Where each chunk lies in the flattened batch. Rows and packed sequences look alike to the kernels."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from hp_ops._core.launch import Launcher
from hp_ops._core.packing import host_boundaries
from hp_ops._core.simulation import is_dry_run
from hp_ops._core.tiling import ceil_div
from hp_ops._ops.gated_delta_rule.chunks import CHUNK

_launch = Launcher(f"{__package__}.triton_kernels_table")


class ChunkTable(NamedTuple):
    table: Tensor  # [chunks, 2]: the first token, and how many. Chunks that no sequence needs come last, and are empty
    firsts: Tensor  # [sequences + 1]: each sequence's first chunk


def chunk_table(q: Tensor, cu_seqlens: Tensor | None) -> ChunkTable:
    """Never waits for the device: the table is as long as any boundaries could need."""
    batch, length = q.shape[:2]
    if cu_seqlens is None:
        return _table_of_rows(batch, length, q.device)
    if (cu_seqlens.is_cpu and not is_dry_run()) or len(cu_seqlens) < 2:
        host_boundaries(cu_seqlens, length)
    sequences = len(cu_seqlens) - 1
    chunks = min((length + sequences * (CHUNK - 1)) // CHUNK, length)
    table, firsts = q.new_zeros(chunks, 2, dtype=torch.int32), q.new_empty(sequences + 1, dtype=torch.int32)
    _launch("fill_table", 1, cu_seqlens.clamp(0, length).int(), table, firsts, sequences, length, warps=1)
    return ChunkTable(table, firsts)


def _table_of_rows(batch: int, length: int, device: torch.device) -> ChunkTable:
    arange, per_row = functools.partial(torch.arange, dtype=torch.int32, device=device), ceil_div(length, CHUNK)
    starts = arange(0, batch * length, length)[:, None] + arange(0, length, CHUNK)
    counts = arange(length, 0, -CHUNK).clamp_(max=CHUNK).expand(batch, per_row)
    return ChunkTable(torch.stack([starts, counts], 2).view(-1, 2), arange(0, batch * per_row + 1, per_row))
