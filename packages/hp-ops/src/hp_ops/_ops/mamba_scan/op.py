from typing import Any

import torch
from torch import Tensor

import hp_eager
from hp_eager.precision import compute_dtype
from hp_ops._core.kernel_op import KernelOp, contiguous_like, gradient_like
from hp_ops._core.operator import Operator


def mamba_chunk_scan(
    x: Tensor,
    dt: Tensor,
    g: Tensor,
    b: Tensor,
    c: Tensor,
    skip: Tensor | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    *,
    backend: str = "auto",
) -> tuple[Tensor, Tensor | None]:
    """Mamba-2's scan, a chunk at a time: `state = exp(g) * state + dt * outer(x, b)`, and `state @ c + skip * x`.

    x is `[B, T, H, P]`. dt, the time step, and g, the logarithm of the decay, are `[B, T, H]`; Mamba's g is `A * dt`.
    g is at most 0, and -inf where a packed sample starts. b and c are `[B, T, G, N]`, where each of the G groups serves
    `H / G` consecutive heads. skip, Mamba's D, is `[H]`. States are `[B, H, P, N]`.
    Returns x's shape and dtype, and the final state in fp32 if it is asked for. Saves only its inputs.
    """
    return _OPERATOR(
        backend, x=x, dt=dt, g=g, b=b, c=c, skip=skip, initial_state=initial_state,
        output_final_state=output_final_state,
    )  # fmt: skip


@KernelOp
def mamba_scan_forward(
    x: Tensor, dt: Tensor, g: Tensor, b: Tensor, c: Tensor, skip: Tensor | None, initial_state: Tensor | None,
    output_final_state: bool, backend: str,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    dtype = compute_dtype(x, dt, g, b, c, skip, initial_state)
    final = x.new_empty((x.shape[0], *x.shape[2:], b.shape[3]), dtype=dtype) if output_final_state else None
    return contiguous_like(x), final


@KernelOp
def mamba_scan_backward(
    x: Tensor, dt: Tensor, g: Tensor, b: Tensor, c: Tensor, skip: Tensor | None, initial_state: Tensor | None,
    d_out: Tensor, d_final: Tensor | None, backend: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:  # fmt: skip
    d_x, d_dt, d_g, d_b, d_c = map(contiguous_like, (x, dt, g, b, c))
    return d_x, d_dt, d_g, d_b, d_c, gradient_like(skip), gradient_like(initial_state)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[:7])


def _backward(ctx: Any, d_out: Tensor | None, d_final: Tensor | None) -> tuple[Tensor | None, ...]:
    x, dt, g, b, c, skip, initial_state = ctx.saved_tensors
    d_out = torch.zeros_like(x) if d_out is None else d_out
    return mamba_scan_backward(x, dt, g, b, c, skip, initial_state, d_out, d_final, ctx.backend)


def _fused(
    backend: str, x: Tensor, dt: Tensor, g: Tensor, b: Tensor, c: Tensor, skip: Tensor | None,
    initial_state: Tensor | None, output_final_state: bool,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    out, final = mamba_scan_forward(x, dt, g, b, c, skip, initial_state, bool(output_final_state), backend)
    if final is not None and initial_state is not None and x.shape[1] == 0:  # An op with no tokens returns zeros.
        final = final + initial_state
    return out, final


mamba_scan_forward.differentiate(_save, _backward)
_OPERATOR = Operator(hp_eager.mamba_chunk_scan, _fused)
