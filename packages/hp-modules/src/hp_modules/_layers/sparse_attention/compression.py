"""The compressor and the indexer keep Transformers' pooling and caching. Scoring and selection are ours."""

import functools
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

import hp_ops
from hp_modules._core.forwards import call_stock, runs_fused_forward
from hp_modules._core.fusion import fusion_of
from hp_modules._core.guards import can_skip_call, has_hooks


def compress(compressor: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    """Call a compressor for its `[B,1,C,D]` entries, and the int32 `[B,S,K]` list of those that each query takes."""
    if runs_fused_forward(compressor) and not has_hooks(compressor):  # A hook would expect the stock mask.
        kwargs["keep_indices"] = True
    entries, chosen = compressor(*args, **kwargs)
    if chosen.dtype == torch.bool:  # A compressor with no indexer always returns a mask.
        chosen = torch.where(chosen, torch.arange(chosen.shape[2], dtype=torch.int32, device=chosen.device), -1)
    return entries, chosen.int()


def compress_each_sample(
    compressor: Any,
    hidden: Tensor,
    latent: Tensor,
    positions: Tensor,
    counts: Tensor,
    boundaries: Sequence[int],
    /,
    **kwargs: Any,
) -> tuple[Tensor, Tensor]:
    """`compress` for packed samples, none of whose entries may pool, or be offered to, another's tokens.

    hidden is `[B,S,H]`, latent `[B,S,R]` and positions `[B or 1,S]`. `counts`, `[B,S+1]`, is the running number of
    real tokens. `boundaries` count through the rows joined end to end.
    """
    rows, length = hidden.shape[:2]
    lengths = [end - start for start, end in pairwise(boundaries)]
    parts = [tensor.flatten(0, 1)[None].split(lengths, 1) for tensor in (hidden, latent, positions.expand(rows, -1))]
    entries: list[list[Tensor]] = [[] for _ in range(rows)]
    lists, entries_before = [], [0] * rows
    for start, size, *sample in zip(boundaries[:-1], lengths, *parts, strict=True):
        row, first = divmod(start, length)
        own_counts = counts[row : row + 1, first : first + size + 1]
        own_entries, chosen = compress(compressor, *sample, own_counts - own_counts[:, :1], None, **kwargs)
        lists.append(torch.where(chosen[0] < 0, -1, chosen[0] + entries_before[row]))
        entries[row].append(own_entries[0, 0])
        entries_before[row] += own_entries.shape[2]
    width = max(chosen.shape[1] for chosen in lists)
    chosen = torch.cat([functional.pad(chosen, (0, width - chosen.shape[1]), value=-1) for chosen in lists])
    return pad_sequence([torch.cat(row) for row in entries], batch_first=True)[:, None], chosen.view(rows, length, -1)


def compressor_forward(
    with_indices: Callable[..., Any], compressor: Any, *args: Any, keep_indices: bool = False, **kwargs: Any
) -> Any:
    """Only `compress` asks for a list of indices. Any other caller gets the stock mask."""
    return (with_indices if keep_indices else call_stock)(compressor, *args, **kwargs)


def compressor_globals(backends: Mapping[str, str]) -> dict[str, object]:
    return {"build_selection_mask": lambda indices, length: indices}


class _WithoutScoring:
    """An indexer as its stock forward should see it: the scorer hands on its operands, for `_select` to score."""

    def __init__(self, indexer: Any) -> None:
        self._indexer = indexer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._indexer, name)

    def scorer(self, query: Tensor, key: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        scorer = self._indexer.scorer
        return query, key, scorer.weights_proj(hidden).float() * (scorer.softmax_scale * scorer.weights_scaling)


def indexer_forward(with_selection: Callable[..., Any], indexer: Any, *args: Any, **kwargs: Any) -> Any:
    if not can_skip_call(indexer.scorer, fusion_of(indexer).settings["scorer_type"]):
        return call_stock(indexer, *args, **kwargs)
    with torch.no_grad():  # Only indices come out, and they have no gradient.
        return with_selection(_WithoutScoring(indexer), *args, **kwargs)


def indexer_globals(backends: Mapping[str, str]) -> dict[str, object]:
    return {"select_compression_indices": functools.partial(_select, backends["compressed_causal_topk"])}


def _select(
    backend: str, operands: tuple[Tensor, Tensor, Tensor], counts: Tensor, budget: int, group_size: int, **_: Any
) -> Tensor:
    """int64 `[B,S,K]`: each query's best entries. `counts` is Transformers' running count of real tokens."""
    sequence = operands[0].shape[1]
    # Ascend divides int64 on its slow AI CPU.
    before, through = counts[:, -sequence - 1 : -1], counts[:, -sequence:].int()
    indices: Tensor = hp_ops.compressed_causal_topk(
        *operands,
        compress_ratio=group_size,
        sparse_count=budget,
        query_offset=counts.shape[1] - 1 - sequence,  # This upper bound needs no value from the device.
        visible_key_counts=torch.where(through > before, through // group_size, 0),
        backend=backend,
    )
    return indices.long()
