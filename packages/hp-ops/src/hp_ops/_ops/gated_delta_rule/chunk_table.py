"""Where each chunk lies in the flattened batch. Rows and packed sequences look alike to the kernels."""

from typing import NamedTuple

import torch
from torch import Tensor

from hp_ops._core.packing import host_boundaries
from hp_ops._core.tiling import ceil_div
from hp_ops._ops.gated_delta_rule.chunks import CHUNK


class ChunkTable(NamedTuple):
    table: Tensor  # [chunks, 2]: the first token, and how many. Chunks that no sequence needs come last, and are empty
    firsts: Tensor  # [sequences + 1]: each sequence's first chunk


def chunk_table(q: Tensor, cu_seqlens: Tensor | None) -> ChunkTable:
    """Never waits for the device: the table is as long as any boundaries could need."""
    batch, length = q.shape[:2]
    if cu_seqlens is None:
        bounds = torch.arange(batch + 1, dtype=torch.int32, device=q.device) * length
        chunks = batch * ceil_div(length, CHUNK)
    else:
        if cu_seqlens.device.type == "cpu" or len(cu_seqlens) < 2:
            host_boundaries(cu_seqlens, length)
        bounds = _safe_boundaries(cu_seqlens, length)
        chunks = min((length + (len(bounds) - 1) * (CHUNK - 1)) // CHUNK, length)
    firsts = torch.zeros_like(bounds)
    firsts[1:] = ((bounds[1:] - bounds[:-1] + (CHUNK - 1)) // CHUNK).cumsum(0)
    numbers = torch.arange(chunks, dtype=torch.int32, device=q.device)
    owners = torch.searchsorted(firsts[1:-1], numbers, right=True)
    starts = bounds.index_select(0, owners) + (numbers - firsts.index_select(0, owners)) * CHUNK
    counts = (bounds[1:].index_select(0, owners) - starts).clamp_(0, CHUNK)
    return ChunkTable(torch.stack([starts * (counts > 0), counts], 1), firsts)


def _safe_boundaries(cu_seqlens: Tensor, length: int) -> Tensor:
    """Valid boundaries unchanged, and any others made to rise from 0 to `length`, so that no kernel goes astray."""
    bounds = cu_seqlens.clamp(0, length).int()
    bounds[:1].zero_()
    bounds[-1:].fill_(length)
    return bounds.cummax(0).values
