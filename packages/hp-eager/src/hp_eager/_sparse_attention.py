import torch
from torch import Tensor

from hp_eager._checks import INDEX_DTYPES, check_dtype, check_floating, check_number, check_same_device, check_shape
from hp_eager._values import check_indices
from hp_eager.precision import compute_dtype, without_autocast


def sparse_attention_with_sink(
    query: Tensor, key_value: Tensor, sparse_indices: Tensor, sinks: Tensor, scale: float
) -> Tensor:
    """Attend to the listed rows of key_value, which serve as keys and as values, and to a sink that has no value.

    query is `[B,N,S,D]`, key_value `[B,1,L,D]`, sparse_indices `[B,S,K]` and sinks `[N]`, which `scale` leaves alone.
    A negative index is padding, wherever it stands; an index given twice counts twice.
    Returns `[B,S,N,D]` in query's dtype, with zeros for a query that lists nothing.
    """
    check_sparse_attention_with_sink(query, key_value, sparse_indices, sinks, scale)
    check_indices("sparse_indices", sparse_indices, key_value.shape[2])
    dtype = compute_dtype(query, key_value, sinks)
    with without_autocast(query):
        keys = listed_rows(key_value[:, 0].to(dtype), sparse_indices)
        weights = weights_beside_sink(query.to(dtype), keys, sparse_indices, sinks.to(dtype), scale)
        return (weights @ keys).to(query.dtype)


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
    query: Tensor, key_value: Tensor, sparse_indices: Tensor, sinks: Tensor, scale: float
) -> None:
    check_floating(query=query, key_value=key_value, sinks=sinks)
    check_dtype("sparse_indices", sparse_indices, INDEX_DTYPES)
    check_shape("query", query, ["B", "N", "S", "D"])
    batch, heads, length, width = query.shape
    check_shape("key_value", key_value, [batch, 1, "L", width])
    check_shape("sparse_indices", sparse_indices, [batch, length, "K"])
    check_shape("sinks", sinks, [heads])
    check_same_device(query=query, key_value=key_value, sparse_indices=sparse_indices, sinks=sinks)
    check_number("scale", scale)
