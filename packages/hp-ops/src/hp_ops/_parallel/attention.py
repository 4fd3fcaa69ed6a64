"""Causal attention over rows whose tokens are split among ranks, in contiguous and equal stretches."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import hp_ops
from hp_eager.packing import check_boundaries
from hp_eager.precision import autocast_operand
from hp_ops._ops.attention.operands import attention_dtype
from hp_ops._parallel.attention_calls import packed_calls, padded_calls
from hp_ops._parallel.exchanges import all_gather, all_to_all, exchange, halo

SCHEMES = ("auto", "ulysses", "gather")
Fetch = Callable[[Callable[[Tensor], Tensor], Tensor], Tensor]


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    group: Any,
    *,
    scheme: str = "auto",
    scale: float | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
    mask: Tensor | None = None,
    boundaries: Sequence[int] | None = None,
    unmasked: Sequence[tuple[int, int]] | None = None,
    fetch: Fetch | None = None,
    backend: str = "auto",
) -> Tensor:
    """This rank's stretch of `hp_ops.attention(..., causal=True)` on the whole rows.

    query is `[B, N, L, D]`, key `[B, Nkv, L, D]` and value `[B, Nkv, L, Dv]`; returns `[B, N, L, Dv]`. Rank r holds
    tokens `r L` to `(r + 1) L` of `S = ranks L`. `mask`, bool `[B, 1, 1, S]`, hides keys. `boundaries` are those of
    packed samples, from 0 to `B S`, with one at the start of every row. If the rows are not packed, and `mask` shows
    one run of keys in each, `unmasked` may give their starts and stops, so that no kernel needs a square mask.

    "ulysses" gives each rank every token of some heads, so the ranks must divide N. "gather" gives it every key,
    or only the window's if that fits in a stretch. "auto" takes such a window, and else Ulysses if it can.

    An exchange that brings a rank more keys or values than it holds is made through `fetch(exchange, own)`, by which
    a caller can arrange to repeat it in backward instead of saving its result.
    """
    ranks, (rows, heads, length, _) = group.size(), query.shape
    if scheme not in SCHEMES:
        raise ValueError(f"unknown scheme {scheme!r}: expected {', '.join(SCHEMES)}")
    if scheme == "ulysses" and heads % ranks:
        raise ValueError(f"Ulysses needs heads that the {ranks} ranks divide, not {heads}")
    if key.shape[2] != length or value.shape[2] != length:
        raise ValueError(f"key and value must have the query's {length} tokens, not {key.shape[2]}, {value.shape[2]}")
    total = ranks * length
    if mask is not None and mask.shape != (rows, 1, 1, total):
        raise ValueError(f"mask must be {[rows, 1, 1, total]}, over the whole rows, not {list(mask.shape)}")
    if boundaries is not None:
        check_boundaries(list(boundaries), rows * total)
        if not set(range(0, rows * total, total)) <= set(boundaries):
            raise ValueError(f"boundaries must include the start of every row of {total} tokens")
    if unmasked is not None and (mask is None or boundaries is not None or len(unmasked) != rows):
        raise ValueError(f"unmasked goes with a mask and no boundaries, and has a pair for each of the {rows} rows")
    attend = functools.partial(hp_ops.attention, scale=scale, window=window, backend=backend)
    rule = _Rule(attend, total, window, sinks, mask, boundaries, unmasked)
    query, key, value = (each.transpose(1, 2) for each in (query, key, value))
    fetch = fetch or _apply
    if scheme != "ulysses" and window is not None and window <= length:
        out = _with_halo(rule, query, key, value, group)
    elif scheme != "gather" and heads % ranks == 0:
        out = _by_heads(rule, query, key, value, group, fetch)
    else:
        gather = functools.partial(all_gather, dim=1, group=group)
        out = _balanced(rule, query, fetch(gather, key), fetch(gather, value), group)
    return out.transpose(1, 2)


def _apply(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return function(x)


class _Rule(NamedTuple):
    """Which keys of the whole rows a query sees. From here on, tensors are `[B, S, N, D]`."""

    attend: Callable[..., Tensor]
    total: int
    window: int | None
    sinks: Tensor | None
    mask: Tensor | None
    boundaries: Sequence[int] | None
    unmasked: Sequence[tuple[int, int]] | None

    def run(
        self, *operands: Tensor, mask: Tensor | None, boundaries: Sequence[int] | None = None, causal: bool = True
    ) -> Tensor:
        cu_seqlens = None if boundaries is None else torch.tensor(boundaries, dtype=torch.int32, device="cpu")
        heads_first = (each.transpose(1, 2) for each in operands)
        return self.attend(*heads_first, causal=causal, sinks=self.sinks, mask=mask, cu_seqlens=cu_seqlens).transpose(
            1, 2
        )


def _by_heads(rule: _Rule, query: Tensor, key: Tensor, value: Tensor, group: Any, fetch: Fetch) -> Tensor:
    ranks = group.size()
    # Where the ranks do not divide the keys' heads, several ranks get a copy of one.
    copies = ranks // math.gcd(ranks, key.shape[2])

    def share(heads: Tensor) -> Tensor:
        return all_to_all(heads.unsqueeze(3).expand(-1, -1, -1, copies, -1).flatten(2, 3), 2, 1, group)

    operands = [all_to_all(query, 2, 1, group)]
    operands += [fetch(share, each) if copies > 1 else share(each) for each in (key, value)]
    if rule.sinks is not None:
        rule = rule._replace(sinks=rule.sinks.chunk(ranks)[group.rank()])
    if rule.unmasked is not None:
        out = _attend_from(rule, operands[0], 0, operands[1], operands[2], 0)
    elif rule.boundaries is None:
        out = rule.run(*operands, mask=rule.mask)
    else:
        mask = None if rule.mask is None else rule.mask.reshape(1, 1, 1, -1)
        out = rule.run(*(each.flatten(0, 1)[None] for each in operands), mask=mask, boundaries=rule.boundaries)
        out = out[0].unflatten(0, (len(query), -1))
    return all_to_all(out, 1, 2, group)


def _with_halo(rule: _Rule, query: Tensor, key: Tensor, value: Tensor, group: Any) -> Tensor:
    assert rule.window is not None
    start, reach = group.rank() * query.shape[1], rule.window - 1
    key, value = (torch.cat((halo(each, 1, reach, group), each), 1) for each in (key, value))
    return _attend_from(rule, query, start, key, value, start - reach)


def _balanced(rule: _Rule, query: Tensor, key: Tensor, value: Tensor, group: Any) -> Tensor:
    """A later query sees more keys. So of the rows' 2 * ranks chunks, rank r computes the r-th from each end."""
    rank, ranks, length = group.rank(), group.size(), query.shape[1]
    if length % 2:  # An odd stretch has no halves.
        return _attend_from(rule, query, rank * length, key, value, 0)

    def worker(chunk: int) -> int:
        return min(chunk, 2 * ranks - 1 - chunk)

    held, worked = (2 * rank, 2 * rank + 1), (rank, 2 * ranks - 1 - rank)
    sent = [sum(worker(chunk) == peer for chunk in held) for peer in range(ranks)]
    received = [sum(chunk // 2 == peer for chunk in worked) for peer in range(ranks)]
    halves = query.chunk(2, 1)
    # An exchange sends in the order of the ranks.
    order = slice(None, None, -1 if worker(held[0]) > worker(held[1]) else 1)
    queries = exchange(torch.stack(halves[order]), sent, received, group)
    results = [
        _attend_from(rule, part, chunk * (length // 2), key, value, 0)
        for part, chunk in zip(queries.unbind(), worked, strict=True)
    ]
    return torch.cat(exchange(torch.stack(results), received, sent, group).unbind()[order], 1)


def _attend_from(rule: _Rule, query: Tensor, start: int, key: Tensor, value: Tensor, first_key: int) -> Tensor:
    """For the queries that begin at token `start` of their rows, and keys that begin at token `first_key`.

    Each row has calls of its own, whose keys are contiguous, so that no kernel copies them.
    """
    rows, stop = [], start + query.shape[1]
    for row, (queries, keys, values) in enumerate(zip(query.split(1), key.split(1), value.split(1), strict=True)):
        if rule.unmasked is not None:
            calls = padded_calls(start, stop, *rule.unmasked[row], rule.window)
        else:
            calls = packed_calls(start, stop, rule.boundaries, row * rule.total, rule.window)
        parts = []
        for call in calls:
            own, held = _shifted(call.queries, start), _shifted(call.keys, first_key)
            operands = queries[:, own], keys[:, held], values[:, held]
            mask = rule.mask[row : row + 1, ..., call.keys] if rule.mask is not None and call.is_masked else None
            if call.keys.start == call.keys.stop:
                parts.append(_zeros(rule, *operands))
            else:
                parts.append(rule.run(*operands, mask=mask, boundaries=call.boundaries, causal=call.is_causal))
        rows.append(_joined(parts, 1))
    return _joined(rows, 0)


def _zeros(rule: _Rule, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """The result of queries that see no key. It depends on every operand, so that backward reaches their exchanges."""
    operands = [each for each in (query, key, value, rule.sinks) if each is not None]
    zero = torch.stack([each[:0].sum().float() for each in operands]).sum()
    return zero.to(attention_dtype(*map(autocast_operand, operands[:3]))).expand(*query.shape[:3], value.shape[3])


def _shifted(span: slice, origin: int) -> slice:
    return slice(span.start - origin, span.stop - origin)


def _joined(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)
