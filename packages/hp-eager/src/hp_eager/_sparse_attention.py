import torch
from torch import Tensor

from hp_eager._checks import (
    INDEX_DTYPES,
    check_dtype,
    check_flag,
    check_floating,
    check_integer,
    check_number,
    check_same_device,
    check_shape,
)
from hp_eager._values import check_indices
from hp_eager.precision import compute_dtype, without_autocast


def sparse_attention_with_sink(
    query: Tensor, key_value: Tensor, sparse_indices: Tensor | None, sinks: Tensor | None, scale: float, *,
    window_key_value: Tensor | None = None, window_size: int = 0, window_mask: Tensor | None = None,
    compress_ratio: int = 0, query_offset: int = 0, full_lists: bool = False, value_width: int | None = None,
) -> Tensor:  # fmt: skip
    """Attend to the listed rows of key_value, which serve as keys and as values, and to a sink that has no value.

    query is `[B,N,S,D]`, key_value `[B,1,L,D]`, sparse_indices `[B,S,K]` and sinks `[N]`, which `scale` leaves alone.
    A negative index is padding, wherever it stands; an index given twice counts twice. None lists every row.
    With a `compress_ratio`, query t ignores the rows from `(query_offset + t + 1) // compress_ratio` on.

    The last S rows of window_key_value, `[B,1,>=S,D]`, are the queries' own. Each query also attends to the
    `window_size` rows that end with its own, less those for which window_mask, `[B or 1,S,window_size]`, is False.

    `full_lists` changes no result. It promises that each list begins with as many of the rows that its query may take
    as fit, none of them twice, and then holds only padding.
    Returns `[B,S,N,value_width or D]` in query's dtype, with zeros for a query that attends to nothing.
    """
    check_sparse_attention_with_sink(
        query, key_value, sparse_indices, sinks, scale, window_key_value=window_key_value, window_size=window_size,
        window_mask=window_mask, compress_ratio=compress_ratio, query_offset=query_offset, full_lists=full_lists,
        value_width=value_width,
    )  # fmt: skip
    batch, heads, length, _ = query.shape
    places = torch.arange(length, device=query.device)[:, None]
    if sparse_indices is None:
        indices = torch.arange(key_value.shape[2], device=query.device).expand(batch, length, -1)
    else:
        indices = sparse_indices
        check_indices("sparse_indices", indices, key_value.shape[2])
    if compress_ratio:
        indices = torch.where(indices < (query_offset + places + 1) // compress_ratio, indices, -1)
    if window_key_value is not None:
        window = window_key_value.shape[2] - length + places + torch.arange(1 - window_size, 1, device=query.device)
        shown = window >= 0 if window_mask is None else window_mask & (window >= 0)
        window = torch.where(shown, key_value.shape[2] + window, -1).expand(batch, -1, -1)
        indices, key_value = torch.cat((indices, window), 2), torch.cat((key_value, window_key_value), 2)
    if sinks is None:
        sinks = query.new_full((heads,), -torch.inf)
    dtype = compute_dtype(query, key_value, sinks)
    with without_autocast(query):
        keys = listed_rows(key_value[:, 0].to(dtype), indices)
        weights = weights_beside_sink(query.to(dtype), keys, indices, sinks.to(dtype), scale)
        return (weights @ keys[..., :value_width]).to(query.dtype)


def listed_rows(table: Tensor, indices: Tensor) -> Tensor:
    """`[B,L,D]` at `[B,S,K]` gives `[B,S,K,D]`, with zeros for negative indices."""
    zeros_first = torch.cat((table.new_zeros(table.shape[0], 1, table.shape[2]), table), 1)
    batch = torch.arange(table.shape[0], device=table.device)[:, None, None]
    return zeros_first[batch, indices.clamp_min(-1).long() + 1]


def weights_beside_sink(query: Tensor, keys: Tensor, indices: Tensor, sinks: Tensor, scale: float) -> Tensor:
    """`[B,S,N,K]`: each listed key's share of a softmax that the sink takes part in."""
    logits = scale * torch.einsum("bnsd,bskd->bsnk", query, keys)
    logits = logits.masked_fill(indices[:, :, None] < 0, -torch.inf)
    # A finite sink keeps the softmax of an empty row defined.
    sink = sinks.clamp_min(torch.finfo(sinks.dtype).min)[:, None].expand(*logits.shape[:-1], 1)
    return torch.cat((logits, sink), -1).softmax(-1)[..., :-1]


def check_sparse_attention_with_sink(
    query: Tensor, key_value: Tensor, sparse_indices: Tensor | None, sinks: Tensor | None, scale: float, *,
    window_key_value: Tensor | None = None, window_size: int = 0, window_mask: Tensor | None = None,
    compress_ratio: int = 0, query_offset: int = 0, full_lists: bool = False, value_width: int | None = None,
) -> None:  # fmt: skip
    check_floating(query=query, key_value=key_value)
    check_shape("query", query, ["B", "N", "S", "D"])
    batch, heads, length, width = query.shape
    check_shape("key_value", key_value, [batch, 1, "L", width])
    if sparse_indices is not None:
        check_dtype("sparse_indices", sparse_indices, INDEX_DTYPES)
        check_shape("sparse_indices", sparse_indices, [batch, length, "K"])
    if sinks is not None:
        check_floating(sinks=sinks)
        check_shape("sinks", sinks, [heads])
    _check_window(query, window_key_value, window_size, window_mask)
    check_same_device(
        query=query, key_value=key_value, sparse_indices=sparse_indices, sinks=sinks,
        window_key_value=window_key_value, window_mask=window_mask,
    )  # fmt: skip
    check_number("scale", scale)
    check_integer("compress_ratio", compress_ratio, at_least=0)
    check_integer("query_offset", query_offset, at_least=0)
    check_flag("full_lists", full_lists)
    if full_lists and not compress_ratio:
        raise ValueError("full_lists needs a compress_ratio, which says how many rows a query may take")
    if value_width is not None:
        check_integer("value_width", value_width, at_least=1)
        if value_width > width:
            raise ValueError(f"value_width must be at most the head size, {width}, not {value_width}")


def _check_window(query: Tensor, rows: Tensor | None, size: int, mask: Tensor | None) -> None:
    check_integer("window_size", size, at_least=0 if rows is None else 1)
    if rows is None:
        if size or mask is not None:
            raise ValueError(f"{'window_size' if size else 'window_mask'} needs window_key_value")
        return
    batch, _, length, width = query.shape
    check_floating(window_key_value=rows)
    check_shape("window_key_value", rows, [batch, 1, "L", width])
    if rows.shape[2] < length:
        raise ValueError(f"window_key_value must have a row for each of the {length} queries, not {rows.shape[2]}")
    if mask is not None:
        check_dtype("window_mask", mask, [torch.bool])
        check_shape("window_mask", mask, [1 if mask.shape[:1] == (1,) else batch, length, size])
