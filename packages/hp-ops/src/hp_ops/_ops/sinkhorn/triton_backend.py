"""All iterations run on chip, in both passes."""

from torch import Tensor

from hp_ops._core.chips import Chip
from hp_ops._core.launch import Launcher
from hp_ops._core.simulation import chip_of
from hp_ops._core.tiling import MIN_BLOCK, ceil_div, grid, next_power_of_2, row_tile, warps

_launch = Launcher(f"{__package__}.triton_kernels")
_MAX_SIZE = 8  # as mhc_pre's; a 950 has no room for the backward of 16


def refuse_sinkhorn(chip: Chip, logits: Tensor, **_: object) -> str | None:
    n = logits.shape[-1]
    return f"logits is {n} x {n}, and the kernels take {_MAX_SIZE} x {_MAX_SIZE}" if n > _MAX_SIZE else None


def _run(kernel: str, iters: int, eps: float, *matrices: Tensor) -> None:
    n, chip = matrices[0].shape[-1], chip_of(matrices[0])
    # Ascend's compiler fails on the backward with a single lane.
    tokens, lanes = matrices[0].numel() // (n * n), max(next_power_of_2(n), 2)
    # CANN 9.0's compiler for the 950 has no room for the backward of 32 of the largest matrices.
    most = 16 if lanes == _MAX_SIZE and chip.generation == "950" else 64
    # Ascend pads a last axis to 32 bytes, so a row of the matrix takes at least 8 lanes until it is transposed.
    per_task = max(row_tile(chip, lanes * max(lanes, 8), 96, max_rows=most).rows, MIN_BLOCK)
    _launch(
        kernel, grid(chip, ceil_div(tokens, per_task)), *matrices, tokens, iters - 1, eps,
        SIZE=n, LANES=lanes, TOKENS=per_task, warps=warps(lanes * lanes * per_task),
    )  # fmt: skip


def sinkhorn_forward(logits: Tensor, iters: int, eps: float, out: Tensor) -> None:
    _run("forward", iters, eps, logits.contiguous(), out)


def sinkhorn_backward(d_out: Tensor, logits: Tensor, iters: int, eps: float, d_logits: Tensor) -> None:
    _run("backward", iters, eps, d_out.contiguous(), logits.contiguous(), d_logits)
