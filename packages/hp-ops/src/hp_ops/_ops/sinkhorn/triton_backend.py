"""All iterations run on chip.

The backward is two launches, because on some CANN releases a program that reloads what it stored reads stale data.
"""

import torch
from torch import Tensor

from hp_ops._core.chips import Chip
from hp_ops._core.launch import Launcher
from hp_ops._core.simulation import chip_of
from hp_ops._core.tiling import MIN_BLOCK, ceil_div, grid, next_power_of_2, row_tile

_launch = Launcher(f"{__package__}.triton_kernels")
_MAX_SIZE = 16


def refuse_sinkhorn(chip: Chip, logits: Tensor, **_: object) -> str | None:
    n = logits.shape[-1]
    return f"logits is {n} x {n}, and the kernels take {_MAX_SIZE} x {_MAX_SIZE}" if n > _MAX_SIZE else None


def _plan(logits: Tensor) -> tuple[int, int, dict[str, int]]:
    """The tokens, the tasks and the kernels' constants."""
    n = logits.shape[-1]
    # Ascend's compiler fails on the backward with a single lane.
    tokens, lanes = logits.numel() // (n * n), max(next_power_of_2(n), 2)
    # Ascend pads a last axis to 32 bytes, so a row of the matrix takes at least 8 lanes until it is transposed.
    per_task = max(row_tile(chip_of(logits), lanes * max(lanes, 8), 96, max_rows=64).rows, MIN_BLOCK)
    return tokens, ceil_div(tokens, per_task), {"SIZE": n, "LANES": lanes, "TOKENS": per_task}


def sinkhorn_forward(logits: Tensor, iters: int, eps: float, out: Tensor, sums: Tensor | None = None) -> None:
    tokens, tasks, constants = _plan(logits)
    _launch("forward", grid(chip_of(logits), tasks), logits.contiguous(), out, sums, tokens, iters, eps, **constants)


def sinkhorn_backward(d_out: Tensor, logits: Tensor, iters: int, eps: float, d_logits: Tensor) -> None:
    tokens, tasks, constants = _plan(logits)
    logits, out = logits.contiguous(), logits.new_empty(logits.shape, dtype=torch.float32)
    sums = out.new_empty(tasks, 2 * iters, constants["LANES"], constants["TOKENS"])
    sinkhorn_forward(logits, iters, eps, out, sums)
    _launch(
        "backward", grid(chip_of(logits), tasks),
        d_out.contiguous(), logits, out, sums, d_logits, tokens, iters, **constants,
    )  # fmt: skip
