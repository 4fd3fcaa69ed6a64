from typing import Any

import torch
from torch import Tensor

import hp_eager
from hp_ops._core.kernel_op import KernelOp
from hp_ops._core.operator import Operator


def rotary_mul(x: Tensor, cos: Tensor, sin: Tensor, rotary_mode: str = "half", *, backend: str = "auto") -> Tensor:
    """Rotary position embedding: `x * cos + turned(x) * sin`, where a pair (a, b) turns to (-b, a).

    x is `[..., D]`. cos and sin are `[..., R]`, with R even and at most D, and broadcast over x's other axes.
    Features past R pass through. "half" pairs feature i with i + R/2, "interleave" 2i with 2i + 1.
    Returns x's shape and dtype. Saves the tables, and x only if they are trained.
    """
    return _OPERATOR(backend, x=x, cos=cos, sin=sin, rotary_mode=rotary_mode)


def rotary_mul_qk(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, rotary_mode: str = "half", *, backend: str = "auto"
) -> tuple[Tensor, Tensor]:
    """`rotary_mul` of query and of key, with the same tables, in one call and one Triton launch.

    The two may differ in shape, as in their head counts. Saves the tables, and query and key only if those are trained.
    """
    return _PAIR(backend, query=query, key=key, cos=cos, sin=sin, rotary_mode=rotary_mode)


def _in_order_of(x: Tensor) -> Tensor:
    """Heads that were a transposed view stay one, so attention's result needs no copy before its projection."""
    # From broadcast or overlapping rows, torch may infer an order in which the features are not adjacent.
    strides = x.stride()
    keeps_order = len(strides) <= 4 and strides[-1] == 1 and 0 not in strides and 1 not in strides[:-1]
    return torch.empty_like(x) if keeps_order else x.new_empty(x.shape)


@KernelOp
def rotary_mul_forward(x: Tensor, cos: Tensor, sin: Tensor, interleave: bool, backend: str) -> Tensor:
    return _in_order_of(x)


@KernelOp
def rotary_mul_backward(d_out: Tensor, cos: Tensor, sin: Tensor, interleave: bool, backend: str) -> Tensor:
    return _in_order_of(d_out)


@KernelOp
def rotary_mul_qk_forward(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, interleave: bool, backend: str
) -> tuple[Tensor, Tensor]:
    return _in_order_of(query), _in_order_of(key)


@KernelOp
def rotary_mul_qk_backward(
    d_query: Tensor, d_key: Tensor, cos: Tensor, sin: Tensor, interleave: bool, backend: str
) -> tuple[Tensor, Tensor]:
    return _in_order_of(d_query), _in_order_of(d_key)


@KernelOp
def rotary_tables_backward(
    d_out: Tensor, x: Tensor, cos: Tensor, sin: Tensor, interleave: bool, backend: str
) -> tuple[Tensor, Tensor]:
    return cos.new_empty(cos.shape), sin.new_empty(sin.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, cos, sin, ctx.interleave, _ = inputs
    ctx.save_for_backward(x if cos.requires_grad or sin.requires_grad else None, cos, sin)


def _backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    x, cos, sin = ctx.saved_tensors
    d_x = rotary_mul_backward(d_out, cos, sin, ctx.interleave, ctx.backend) if ctx.needs_input_grad[0] else None
    if x is None:
        return (d_x,)
    # Trained tables are rare, and their gradient is a plain sum over broadcast axes: torch's reductions serve.
    return d_x, *rotary_tables_backward(d_out, x, cos, sin, ctx.interleave, "torch")


def _fused(backend: str, x: Tensor, cos: Tensor, sin: Tensor, rotary_mode: str) -> Tensor:
    return rotary_mul_forward(x, cos, sin, rotary_mode == "interleave", backend)


def _save_pair(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    query, key, cos, sin, ctx.interleave, _ = inputs
    ctx.save_for_backward(cos, sin, *((query, key) if cos.requires_grad or sin.requires_grad else ()))


def _backward_pair(ctx: Any, d_query: Tensor | None, d_key: Tensor | None) -> tuple[Tensor | None, ...]:
    cos, sin, *rotated = ctx.saved_tensors
    tables = (cos, sin, ctx.interleave)
    d_inputs: tuple[Tensor | None, ...]
    if d_query is not None and d_key is not None:
        d_inputs = rotary_mul_qk_backward(d_query, d_key, *tables, ctx.backend)
    else:
        d_inputs = tuple(None if d is None else rotary_mul_backward(d, *tables, ctx.backend) for d in (d_query, d_key))
    if not rotated:
        return d_inputs
    pairs = zip((d_query, d_key), rotated, strict=True)
    shares = [rotary_tables_backward(d_out, x, *tables, "torch") for d_out, x in pairs if d_out is not None]
    return *d_inputs, *(sum(others, first) for first, *others in zip(*shares, strict=True))


def _fused_pair(
    backend: str, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, rotary_mode: str
) -> tuple[Tensor, Tensor]:
    # One op would skip both when query is empty, and would make a frozen one require a gradient.
    if query.requires_grad != key.requires_grad or query.numel() == 0 or key.numel() == 0:
        return _fused(backend, query, cos, sin, rotary_mode), _fused(backend, key, cos, sin, rotary_mode)
    return rotary_mul_qk_forward(query, key, cos, sin, rotary_mode == "interleave", backend)


rotary_mul_qk_forward.differentiate(_save_pair, _backward_pair)
rotary_mul_forward.differentiate(_save, _backward)
_OPERATOR = Operator(hp_eager.rotary_mul, _fused)
_PAIR = Operator(hp_eager.rotary_mul_qk, _fused_pair)
