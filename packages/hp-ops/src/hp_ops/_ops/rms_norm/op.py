from typing import Any

from torch import Tensor

import hp_eager
from hp_eager.precision import compute_dtype
from hp_ops._core.kernel_op import KernelOp, contiguous_like, gradient_like
from hp_ops._core.operator import Operator


def rms_norm(
    x: Tensor, weight: Tensor | None, eps: float = 1e-6, *, offset: float = 0.0, group_size: int | None = None,
    backend: str = "auto",
) -> Tensor:  # fmt: skip
    """Divide each row by its root mean square, and scale it by `offset + weight`.

    x is `[..., H]`; weight is `[H]`, or None for no scale at all. With `group_size`, which must divide H, each run of
    so many features has a root mean square of its own. Returns x's shape and dtype.
    Saves x, weight and one fp32 value a row, or a group.
    """
    return _RMS_NORM(backend, x=x, weight=weight, eps=eps, offset=offset, group_size=group_size)


def gated_rms_norm(
    x: Tensor, gate: Tensor, weight: Tensor | None, eps: float = 1e-6, *, activation: str = "silu",
    group_size: int | None = None, norm_before_gate: bool = True, backend: str = "auto",
) -> Tensor:  # fmt: skip
    """`rms_norm(x) * activation(gate)`, or without `norm_before_gate`, `rms_norm(x * activation(gate))`.

    The activation is "silu" or "sigmoid". x and gate are `[..., H]`. Returns x's shape and dtype.
    Saves its inputs and one fp32 value a row, or a group.
    """
    return _GATED_RMS_NORM(
        backend, x=x, gate=gate, weight=weight, eps=eps, activation=activation, group_size=group_size,
        norm_before_gate=norm_before_gate,
    )  # fmt: skip


@KernelOp
def rms_norm_forward(
    x: Tensor, gate: Tensor | None, weight: Tensor | None, eps: float, offset: float, activation: str,
    gate_first: bool, norms: int, backend: str,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """A row holds `norms` groups of features. The second result, `[norms, ...]`, is one over each group's RMS."""
    return contiguous_like(x), x.new_empty((norms, *tuple(x.shape)[:-1]), dtype=compute_dtype(x, gate, weight))


@KernelOp
def rms_norm_backward(
    d_out: Tensor, x: Tensor, gate: Tensor | None, weight: Tensor | None, rstd: Tensor, offset: float,
    activation: str, gate_first: bool, weight_trains: bool, backend: str,
) -> tuple[Tensor, Tensor | None, Tensor | None]:  # fmt: skip
    return contiguous_like(x), gradient_like(gate), gradient_like(weight, weight_trains)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, gate, weight, _, ctx.offset, ctx.activation, ctx.gate_first, _, _ = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(x, gate, weight, output[1])


def _backward(ctx: Any, d_out: Tensor, _: None) -> tuple[Tensor, Tensor | None, Tensor | None]:
    x, gate, weight, rstd = ctx.saved_tensors
    return rms_norm_backward(
        d_out, x, gate, weight, rstd, ctx.offset, ctx.activation, ctx.gate_first, ctx.needs_input_grad[2], ctx.backend
    )


def _fused(
    backend: str, x: Tensor, weight: Tensor | None, eps: float, group_size: int | None, offset: float = 0.0,
    gate: Tensor | None = None, activation: str = "silu", norm_before_gate: bool = True,
) -> Tensor:  # fmt: skip
    norms = 1 if group_size is None else x.shape[-1] // group_size
    return rms_norm_forward(x, gate, weight, eps, offset, activation, not norm_before_gate, norms, backend)[0]


rms_norm_forward.differentiate(_save, _backward)
_RMS_NORM = Operator(hp_eager.rms_norm, _fused)
_GATED_RMS_NORM = Operator(hp_eager.gated_rms_norm, _fused)
