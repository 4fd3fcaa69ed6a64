from typing import Any

from torch import Tensor

import hp_eager
from hp_ops._core.kernel_op import attention_op, gradient_like
from hp_ops._core.operator import Operator


def sparse_attention_with_sink(
    query: Tensor, key_value: Tensor, sparse_indices: Tensor, sinks: Tensor, scale: float, *, backend: str = "auto"
) -> Tensor:
    """Attend to the listed rows of key_value, which serve as keys and as values, and to a sink that has no value.

    query is `[B,N,S,D]`, key_value `[B,1,L,D]`, sparse_indices `[B,S,K]` and sinks `[N]`, which `scale` leaves alone.
    A negative index is padding, wherever it stands; an index given twice counts twice.
    Returns `[B,S,N,D]` in query's dtype, with zeros for a query that lists nothing. Saves only its arguments.
    """
    return _OPERATOR(backend, query=query, key_value=key_value, sparse_indices=sparse_indices, sinks=sinks, scale=scale)


def _token_major(query: Tensor) -> Tensor:
    batch, heads, length, width = query.shape
    return query.new_empty(batch, length, heads, width)


@attention_op
def sparse_attention_forward(
    query: Tensor, key_value: Tensor, sparse_indices: Tensor, sinks: Tensor, scale: float, backend: str
) -> Tensor:
    return _token_major(query)


@attention_op
def sparse_attention_backward(
    d_out: Tensor,
    query: Tensor,
    key_value: Tensor,
    sparse_indices: Tensor,
    sinks: Tensor,
    scale: float,
    query_trains: bool,
    key_value_trains: bool,
    backend: str,
) -> tuple[Tensor | None, Tensor | None, Tensor]:
    """The query's gradient is `[B,S,N,D]`, the order in which its projection takes it."""
    d_query = _token_major(query) if query_trains else None
    return d_query, gradient_like(key_value, key_value_trains), sinks.new_empty(sinks.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.scale, _ = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    query, key_value, sparse_indices, sinks = ctx.saved_tensors
    query_trains, key_value_trains = ctx.needs_input_grad[:2]
    d_query, d_key_value, d_sinks = sparse_attention_backward(
        d_out, query, key_value, sparse_indices, sinks, ctx.scale, query_trains, key_value_trains, ctx.backend
    )
    return None if d_query is None else d_query.transpose(1, 2), d_key_value, None, d_sinks


def _fused(
    backend: str, query: Tensor, key_value: Tensor, sparse_indices: Tensor, sinks: Tensor, scale: float
) -> Tensor:
    return sparse_attention_forward(query, key_value, sparse_indices, sinks, scale, backend)


sparse_attention_forward.differentiate(_save, _backward)
_OPERATOR = Operator(hp_eager.sparse_attention_with_sink, _fused)
