from functools import partial

from torch import Tensor

from hp_ops._core.launch import Launcher
from hp_ops._core.simulation import chip_of
from hp_ops._core.tiling import ceil_div, grid
from hp_ops._ops.linear_divergence import passes
from hp_ops._ops.linear_divergence.passes import Side
from hp_ops._ops.linear_log_probs.triton_backend import logits_tile, refuse_linear_log_probs, scale_or_none, softmax

_launch = Launcher(f"{__package__}.triton_kernels")

refuse_linear_divergence = refuse_linear_log_probs


def _compare(student: Side, teacher: Side, beta: float, factors: Tensor | None, *, add_up: bool) -> None:
    (rows, width), tile = student.logits.shape, logits_tile(student.head, 96)
    sides = [
        (side.logits, side.sums.peak, side.sums.total, side.kl, scale_or_none(side.head), side.head.softcap)
        for side in (student, teacher)
    ]
    _launch(
        "compare", grid(chip_of(student.logits), ceil_div(rows, tile.rows)),
        *sides[0], *sides[1], factors, rows, width, beta, 1 - beta,
        ROWS=tile.rows, COLUMNS=tile.columns, FROM_STUDENT=beta != 0, FROM_TEACHER=beta != 1, ADD_UP=add_up,
    )  # fmt: skip


linear_divergence_forward = partial(passes.forward, softmax, _compare)
linear_divergence_backward = partial(passes.backward, _compare)
