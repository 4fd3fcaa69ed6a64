from typing import Any

from torch import Tensor

import hp_eager
from hp_eager.precision import compute_dtype
from hp_ops._core.kernel_op import KernelOp, contiguous_like, gradient_like
from hp_ops._core.operator import Operator


def rms_norm(
    x: Tensor, weight: Tensor | None, eps: float = 1e-6, *, offset: float = 0.0, backend: str = "auto"
) -> Tensor:
    """Divide each row by its root mean square, and scale it by `offset + weight`.

    x is `[..., H]`; weight is `[H]`, or None for no scale at all. Returns x's shape and dtype.
    Saves x, weight and one fp32 value a row.
    """
    return _RMS_NORM(backend, x=x, weight=weight, eps=eps, offset=offset)


def gated_rms_norm(
    x: Tensor,
    gate: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    *,
    activation: str = "silu",
    backend: str = "auto",
) -> Tensor:
    """`rms_norm(x, weight, eps) * activation(gate)`, where the activation is "silu" or "sigmoid".

    x and gate are `[..., H]`. Returns x's shape and dtype. Saves its inputs and one fp32 value a row.
    """
    return _GATED_RMS_NORM(backend, x=x, gate=gate, weight=weight, eps=eps, activation=activation)


@KernelOp
def rms_norm_forward(
    x: Tensor, gate: Tensor | None, weight: Tensor | None, eps: float, offset: float, activation: str, backend: str
) -> tuple[Tensor, Tensor]:
    return contiguous_like(x), x.new_empty(tuple(x.shape)[:-1], dtype=compute_dtype(x, gate, weight))


@KernelOp
def rms_norm_backward(
    d_out: Tensor,
    x: Tensor,
    gate: Tensor | None,
    weight: Tensor | None,
    rstd: Tensor,
    offset: float,
    activation: str,
    weight_trains: bool,
    backend: str,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    return contiguous_like(x), gradient_like(gate), gradient_like(weight, weight_trains)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, gate, weight, _, ctx.offset, ctx.activation, _ = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(x, gate, weight, output[1])


def _backward(ctx: Any, d_out: Tensor, _: None) -> tuple[Tensor, Tensor | None, Tensor | None]:
    x, gate, weight, rstd = ctx.saved_tensors
    return rms_norm_backward(
        d_out, x, gate, weight, rstd, ctx.offset, ctx.activation, ctx.needs_input_grad[2], ctx.backend
    )


def _fused(
    backend: str,
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    offset: float = 0.0,
    gate: Tensor | None = None,
    activation: str = "silu",
) -> Tensor:
    return rms_norm_forward(x, gate, weight, eps, offset, activation, backend)[0]


rms_norm_forward.differentiate(_save, _backward)
_RMS_NORM = Operator(hp_eager.rms_norm, _fused)
_GATED_RMS_NORM = Operator(hp_eager.gated_rms_norm, _fused)
