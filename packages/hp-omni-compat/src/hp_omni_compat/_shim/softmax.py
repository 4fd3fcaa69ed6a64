"""The softmax of Omni's sparse attention, which its backward and the indexer's loss compute again."""

import torch
from torch import Tensor

from hp_eager.checks import check_number, check_shape
from hp_omni_compat._shim.selection import Tile, table_of, tokens


class Logits:
    """`scale * (query . key + query_rope . key_rope)`, as one product of the joined features."""

    def __init__(
        self, query: Tensor, key: Tensor, query_rope: Tensor | None, key_rope: Tensor | None, scale: float
    ) -> None:
        if query_rope is None and key_rope is None:
            query_rope, key_rope = query[..., :0], key[..., :0]
        query_rope, key_rope = both_ropes(query_rope, key_rope)
        check_shape("query_rope", query_rope, [*query.shape[:-1], "R"])
        check_shape("key_rope", key_rope, [*key.shape[:-1], query_rope.shape[-1]])
        check_number("scale_value", scale)
        self.table = table_of(torch.cat((key, key_rope), -1), query)
        self._query, self._query_rope, self._scale = tokens(query), tokens(query_rope), scale

    def operands(self, tile: Tile) -> tuple[Tensor, Tensor]:
        """The `[t,N,D+R]` queries and their `[t,K,D+R]` keys."""
        queries = torch.cat((self._query[tile.queries], self._query_rope[tile.queries]), -1)
        return queries.to(self.table.dtype), tile.gather(self.table)

    def of(self, tile: Tile, queries: Tensor, keys: Tensor) -> Tensor:
        """`[t,N,K]`, with -inf for the entries that are not read."""
        return (queries @ keys.mT).mul_(self._scale).masked_fill_(tile.unread, -torch.inf)


def both_ropes(query_rope: Tensor | None, key_rope: Tensor | None) -> tuple[Tensor, Tensor]:
    if query_rope is None or key_rope is None:
        raise ValueError(f"{'query_rope' if query_rope is None else 'key_rope'} is required")
    return query_rope, key_rope


class Statistics:
    """A forward's softmax maximum and sum. Callers may have merged a sink into them, so they are never recomputed."""

    def __init__(self, query: Tensor, softmax_max: Tensor, softmax_sum: Tensor) -> None:
        for name, statistic in (("softmax_max", softmax_max), ("softmax_sum", softmax_sum)):
            if statistic.numel() == 0 and query.numel() > 0:
                raise ValueError(f"{name} is empty: the forward fills it only with return_softmax_lse=True")
            check_shape(name, statistic, [*query.shape[:-3], 1, *query.shape[-3:-1]])
        self._maximum, self._total = (statistic.flatten(0, -2)[..., None] for statistic in (softmax_max, softmax_sum))

    def probabilities(self, tile: Tile, logits: Tensor) -> Tensor:
        return ((logits - self._maximum[tile.queries]).exp_() / self._total[tile.queries]).masked_fill_(tile.unread, 0)
