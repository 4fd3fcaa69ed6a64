"""Which keys a query reads in Omni's sparse operators. Both layouts become rows of tokens and a list of sequences."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from hp_eager.checks import check_choice, check_dtype, check_indices, check_integer, check_shape
from hp_eager.precision import compute_dtype
from hp_omni_compat._tiles import row_spans

Lengths = Tensor | Sequence[int] | None

_RANKS = {"TND": 3, "BSND": 4}
_CAUSAL = 3
_INDEX_DTYPES = (torch.int32, torch.int64)


class Sample(NamedTuple):
    """One sequence: its rows among all queries and among all keys."""

    queries: slice
    keys: slice
    causal: bool

    def visible(self, device: torch.device) -> Tensor:
        """How many keys each query sees. The causal mask lines up the last query with the last key."""
        queries, keys = self.queries.stop - self.queries.start, self.keys.stop - self.keys.start
        if self.causal:
            return torch.arange(keys - queries + 1, keys + 1, device=device).clamp_min(0)
        return torch.full((queries,), keys, device=device)


def samples(query: Tensor, key: Tensor, sparse_mode: int, layouts: dict[str, str], **lengths: Lengths) -> list[Sample]:
    """`layouts` and `lengths`, the query's and then the key's, go by the operator's names for them."""
    for name, layout in layouts.items():
        check_choice(name, layout, tuple(_RANKS))
    layout, *others = set(layouts.values())
    if others:
        raise ValueError(f"{' and '.join(layouts)} must be the same, not {' and '.join(layouts.values())}")
    check_choice("sparse_mode", sparse_mode, (0, _CAUSAL))
    check_shape("query", query, list(layout))
    check_shape("key", key, [*query.shape[:-3], "L", 1, query.shape[-1]])
    queries, keys = (_rows(tensor, *given) for tensor, given in zip((query, key), lengths.items(), strict=True))
    if len(queries) != len(keys):
        raise ValueError(f"{' and '.join(lengths)} must be equally long, not {len(queries)} and {len(keys)}")
    return [Sample(*rows, sparse_mode == _CAUSAL) for rows in zip(queries, keys, strict=True)]


def _rows(tensor: Tensor, name: str, lengths: Lengths) -> list[slice]:
    if isinstance(lengths, Tensor):
        check_dtype(name, lengths, _INDEX_DTYPES)
        check_shape(name, lengths, ["B"])
        lengths = lengths.tolist()
    size = tensor.shape[-3]
    if tensor.dim() == _RANKS["TND"]:
        if lengths is None:
            raise ValueError(f"{name} is required with the layout TND")
        if any(start > end for start, end in pairwise([0, *lengths, size])):
            raise ValueError(f"{name} must be cumulative ends that never fall and stay within {size}, not {lengths}")
        return [slice(*ends) for ends in pairwise([0, *lengths])]
    lengths = [size] * len(tensor) if lengths is None else lengths
    if len(lengths) != len(tensor) or any(not 0 <= length <= size for length in lengths):
        raise ValueError(f"{name} must be {len(tensor)} lengths of at most {size} with the layout BSND, not {lengths}")
    return [slice(row * size, row * size + length) for row, length in enumerate(lengths)]


def tokens(tensor: Tensor) -> Tensor:
    """`[B,S,N,D]` or `[T,N,D]` as `[T,N,D]`."""
    return tensor.flatten(0, -3)


def table_of(key: Tensor, query: Tensor) -> Tensor:
    """The rows of one KV head at the query's working precision, then a row of zeros for unread entries."""
    return torch.nn.functional.pad(tokens(key)[:, 0].to(compute_dtype(query)), (0, 0, 0, 1))


def from_table(table: Tensor, key: Tensor) -> Tensor:
    return table[:-1].reshape(key.shape).to(key.dtype).contiguous()


class Tile(NamedTuple):
    queries: slice
    rows: Tensor  # [t,K], into a table of keys
    unread: Tensor  # [t,1,K]

    def gather(self, table: Tensor) -> Tensor:
        return table[self.rows]

    def add_to(self, table: Tensor, values: Tensor) -> None:
        """Add the `[t,K,D]` values to the rows that `gather` reads."""
        table.index_add_(0, self.rows.flatten(), values.flatten(0, 1))


def tiles(sequences: list[Sample], query: Tensor, key: Tensor, indices: Tensor, block_size: int) -> Iterator[Tile]:
    """A few queries at a time, with the keys that the kernel would read for them."""
    check_dtype("sparse_indices", indices, _INDEX_DTYPES)
    check_shape("sparse_indices", indices, [*query.shape[:-2], 1, "K"])
    check_integer("sparse_block_size", block_size, at_least=1)
    (heads, width), zero_row, device = query.shape[-2:], key.shape[:-2].numel(), query.device
    for sample in sequences:
        blocks = math.ceil((sample.keys.stop - sample.keys.start) / block_size)
        listed, visible = tokens(indices)[sample.queries, 0, :blocks], sample.visible(device)[:, None]
        if listed.numel() == 0:
            continue
        entries = listed.shape[1] * block_size
        for span in row_spans(listed, max(entries * width, entries * heads, heads * width)):
            # The scan ends at the first -1, or after as many entries as the query has visible keys.
            skipped = (listed[span] < 0).cumsum(1) > 0
            skipped |= torch.arange(listed.shape[1], device=device) * block_size >= visible[span]
            starts = listed[span].long().masked_fill(skipped, -1)
            check_indices("sparse_indices", starts, blocks)
            positions = (starts[..., None] * block_size + torch.arange(block_size, device=device)).flatten(1)
            unread = (positions < 0) | (positions >= visible[span])
            queries = slice(sample.queries.start + span.start, sample.queries.start + span.stop)
            yield Tile(queries, (positions + sample.keys.start).masked_fill(unread, zero_row), unread[:, None])
