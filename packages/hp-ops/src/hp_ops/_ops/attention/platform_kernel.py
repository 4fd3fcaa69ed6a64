"""Autograd around a device's own attention kernel, which adds sinks to a kernel that has none.

A sink takes a share of each softmax and adds no value, so the result is the kernel's times
`share = sigmoid(logsumexp(scores) - sink)`. A fused backward finds the scores' gradient as
`weights * (d_out @ value.T - sum(d_out * out))`, with `out` an argument. Given `share * d_out` and the rescaled result,
that formula is the exact gradient with the sink.
"""

from typing import Any, Protocol

import torch
from torch import Tensor

from hp_ops._core.first_order import first_order_only
from hp_ops._core.scaling import multiply_into

Operands = tuple[Tensor, Tensor, Tensor]  # query, key and value, or their gradients, as `[B, N, S, D]`


class Kernel(Protocol):
    """`rule` is the tensor that says which keys a query sees, in the kernel's own form."""

    def forward(self, operands: Operands, rule: Tensor | None) -> tuple[Tensor, tuple[Tensor, ...]]:
        """A new `[B, N, Sq, Dv]` result, and the statistics that the backward needs."""

    def log_sums(self, statistics: tuple[Tensor, ...]) -> Tensor:
        """`[B, N, Sq]` or longer, fp32: the log-sum-exp of each query's scores. Any value for a query without keys."""

    def backward(
        self, d_out: Tensor, operands: Operands, rule: Tensor | None, out: Tensor, statistics: tuple[Tensor, ...]
    ) -> Operands: ...


def attend(kernel: Kernel, operands: Operands, sinks: Tensor | None, rule: Tensor | None) -> Tensor:
    query, key, value = operands
    out: Tensor = _Attention.apply(query, key, value, sinks, rule, kernel)  # type: ignore[no-untyped-call]
    return out


def _log_odds(kernel: Kernel, statistics: tuple[Tensor, ...], sinks: Tensor, queries: int) -> Tensor:
    """`[B, N, Sq, 1]`, of the keys against the sink. A query without keys may give NaN, and its result is zero."""
    return (kernel.log_sums(statistics)[..., :queries] - sinks.float()[:, None]).nan_to_num()[..., None]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, rule: Tensor | None, kernel: Kernel
    ) -> Tensor:
        out, statistics = kernel.forward((query, key, value), rule)
        if sinks is not None:
            # Selective checkpointing may be keeping the kernel's own result.
            share = _log_odds(kernel, statistics, sinks, query.shape[2]).sigmoid()
            out = multiply_into(torch.empty_like(out), out, share)
        ctx.kernel, out = kernel, out.detach()  # autograd forbids writing to a view that a Function returns
        ctx.save_for_backward(query, key, value, sinks, rule, out, *statistics)
        return out

    @staticmethod
    @first_order_only
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, rule, out, *rest = ctx.saved_tensors
        statistics, d_sinks = tuple(rest), None
        if sinks is not None:
            log_odds = _log_odds(ctx.kernel, statistics, sinks, query.shape[2])
            if ctx.needs_input_grad[3]:
                along_out = d_out.to(torch.float32, copy=True).mul_(out).sum(-1, keepdim=True)
                d_sinks = -(along_out * (-log_odds).sigmoid()).sum((0, 2, 3)).to(sinks.dtype)
            d_out = multiply_into(torch.empty_like(out), d_out, log_odds.sigmoid())
        return *ctx.kernel.backward(d_out, (query, key, value), rule, out, statistics), d_sinks, None, None
