import math
from typing import Any

import torch
from torch import Tensor

import hp_eager
from hp_ops._core.kernel_op import attention_op, gradient_like
from hp_ops._core.operator import Operator
from hp_ops._ops.sparse_attention.pattern import Pattern

NO_OPTIONS = dict(hp_eager.sparse_attention_with_sink.__kwdefaults__ or {})


def sparse_attention_with_sink(
    query: Tensor, key_value: Tensor, sparse_indices: Tensor | None, sinks: Tensor | None, scale: float, *,
    window_key_value: Tensor | None = None, window_size: int = 0, window_mask: Tensor | None = None,
    compress_ratio: int = 0, query_offset: int = 0, full_lists: bool = False, value_width: int | None = None,
    backend: str = "auto",
) -> Tensor:  # fmt: skip
    """Attend to the listed rows of key_value, which serve as keys and as values, and to a sink that has no value.

    query is `[B,N,S,D]`, key_value `[B,1,L,D]`, sparse_indices `[B,S,K]` and sinks `[N]`, which `scale` leaves alone.
    A negative index is padding, wherever it stands; an index given twice counts twice. None lists every row.
    With a `compress_ratio`, query t ignores the rows from `(query_offset + t + 1) // compress_ratio` on.

    The last S rows of window_key_value, `[B,1,>=S,D]`, are the queries' own. Each query also attends to the
    `window_size` rows that end with its own, less those for which window_mask, `[B or 1,S,window_size]`, is False.

    `full_lists` promises that each list begins with as many of the rows that its query may take as fit, none of them
    twice, and then holds only padding. Huawei's kernels take no other lists.
    Returns `[B,S,N,value_width or D]` in query's dtype, with zeros for a query that attends to nothing.
    """
    return SPARSE_ATTENTION(
        backend, query=query, key_value=key_value, sparse_indices=sparse_indices, sinks=sinks, scale=scale,
        window_key_value=window_key_value, window_size=window_size, window_mask=window_mask,
        compress_ratio=compress_ratio, query_offset=query_offset, full_lists=full_lists, value_width=value_width,
    )  # fmt: skip


def _token_major(query: Tensor) -> Tensor:
    batch, heads, length, width = query.shape
    return query.new_empty(batch, length, heads, width)


@attention_op
def sparse_attention_forward(
    query: Tensor, key_value: Tensor, sinks: Tensor, sparse_indices: Tensor | None, window_mask: Tensor | None,
    entries: int, window_size: int, compress_ratio: int, query_offset: int, scale: float, backend: str,
) -> Tensor:  # fmt: skip
    """The first `entries` rows of key_value are those that can be listed, and the window's rows follow them."""
    return _token_major(query)


@attention_op
def sparse_attention_backward(
    d_out: Tensor, query: Tensor, key_value: Tensor, sinks: Tensor, sparse_indices: Tensor | None,
    window_mask: Tensor | None, entries: int, window_size: int, compress_ratio: int, query_offset: int, scale: float,
    query_trains: bool, key_value_trains: bool, backend: str,
) -> tuple[Tensor | None, Tensor | None, Tensor]:  # fmt: skip
    """The query's gradient is `[B,S,N,D]`, the order in which its projection takes it."""
    d_query = _token_major(query) if query_trains else None
    return d_query, gradient_like(key_value, key_value_trains), sinks.new_empty(sinks.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.numbers = inputs[5:-1]


def _backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    arguments: tuple[Any, ...] = (d_out, *ctx.saved_tensors, *ctx.numbers, *ctx.needs_input_grad[:2], ctx.backend)
    d_query, d_key_value, d_sinks = sparse_attention_backward(*arguments)
    return None if d_query is None else d_query.transpose(1, 2), d_key_value, d_sinks


def _operands(
    query: Tensor, key_value: Tensor, sinks: Tensor | None, window_key_value: Tensor | None, **_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """The query, all rows in one table, and a sink for each head."""
    if window_key_value is not None:
        key_value = torch.cat((key_value, window_key_value), 2)
    return query, key_value, query.new_full((query.shape[1],), -math.inf) if sinks is None else sinks


def _selection(
    key_value: Tensor, sparse_indices: Tensor | None, window_mask: Tensor | None, window_size: int,
    compress_ratio: int, query_offset: int, **_: Any,
) -> tuple[Tensor | None, Tensor | None, int, int, int, int]:  # fmt: skip
    return sparse_indices, window_mask, key_value.shape[2], window_size, compress_ratio, query_offset


def _values(out: Tensor, value_width: int | None) -> Tensor:
    return out if value_width is None else out[..., :value_width]


def _fused(backend: str, **arguments: Any) -> Tensor:
    call: tuple[Any, ...] = (*_operands(**arguments), *_selection(**arguments), arguments["scale"], backend)
    return _values(sparse_attention_forward(*call), arguments["value_width"])


def _as_one_list(arguments: dict[str, Any], *, filled: bool) -> dict[str, Any]:
    """The same call with no option set."""
    query, key_value, sinks = _operands(**arguments)
    pattern = Pattern(query, key_value, *_selection(**arguments))
    if filled or pattern.is_plain:
        indices = pattern.whole_lists()
    else:
        indices = query.new_empty(query.shape[0], query.shape[2], pattern.listed(query.shape[2]), dtype=torch.int32)
    return {**arguments, **NO_OPTIONS, "key_value": key_value, "sparse_indices": indices, "sinks": sinks}


class _SparseOperator(Operator[Tensor]):
    """A plug-in's kernel need only know lists of keys. It gets windows and ratios in that form."""

    def run(self, backend: str, arguments: dict[str, Any]) -> Tensor:
        if backend in self.backends or arguments["query"].numel() == 0:
            return super().run(backend, arguments)
        return _values(super().run(backend, _as_one_list(arguments, filled=True)), arguments["value_width"])

    def _objection(self, backend: str, arguments: dict[str, Any], automatic: bool) -> str | None:
        if backend not in self.backends and self.has_backend(backend):
            arguments = _as_one_list(arguments, filled=False)
        return super()._objection(backend, arguments, automatic)


sparse_attention_forward.differentiate(_save, _backward)
SPARSE_ATTENTION = _SparseOperator(hp_eager.sparse_attention_with_sink, _fused)
