"""Each tile of routes goes through the whole layer while it is in the cache. A CPU's `index_add_` is deterministic."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator

import torch
from torch import Tensor

from hp_ops._core.tiling import rows_per_span, spans
from hp_ops._ops.grouped_matmul.torch_backend import group_boundaries
from hp_ops._ops.swiglu.gating import Gating
from hp_ops._ops.swiglu.torch_backend import gate_rows, gate_rows_backward

# An expert whose rows lie in two tiles has its weights read twice, so tiles are not made too short.
_MIN_TILE_ROWS = 1024


class _Tile:
    """Consecutive routes, and the experts that they go to."""

    def __init__(self, rows: slice, boundaries: list[int]) -> None:
        self.rows = rows
        first, stop = bisect_right(boundaries, rows.start) - 1, bisect_left(boundaries, rows.stop)
        self._experts = [expert for expert in range(first, stop) if boundaries[expert] < boundaries[expert + 1]]
        self._counts = [min(boundaries[e + 1], rows.stop) - max(boundaries[e], rows.start) for e in self._experts]
        self._resumed = first if boundaries[first] < rows.start else None

    def _by_expert(self, left: Tensor, right: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
        return zip(self._experts, left.split(self._counts), right.split(self._counts), strict=True)

    def multiply(self, x: Tensor, weight: Tensor, out: Tensor) -> Tensor:
        for expert, x_rows, out_rows in self._by_expert(x, out):
            torch.mm(x_rows, weight[expert], out=out_rows)
        return out

    def add_weight_gradient(self, d_out: Tensor, x: Tensor, d_weight: Tensor) -> None:
        for expert, d_rows, x_rows in self._by_expert(d_out, x):
            d_weight[expert].addmm_(d_rows.T, x_rows, beta=int(expert == self._resumed))


def _tiles(boundaries: list[int], tokens: Tensor, gate_up: Tensor) -> list[_Tile]:
    size = max(rows_per_span(tokens, max(tokens.shape[1], gate_up.shape[1])), _MIN_TILE_ROWS)
    return [_Tile(rows, boundaries) for rows in spans(boundaries[-1], size)]


def _owners_and_probs(routes: Tensor, probs: Tensor) -> tuple[Tensor, Tensor]:
    return routes.long() // probs.shape[1], probs.flatten().index_select(0, routes)[:, None]


def experts_forward(
    tokens: Tensor, probs: Tensor, gate_up_weight: Tensor, down_weight: Tensor, routes: Tensor, ends: Tensor,
    limit: float | None, activation: str, out: Tensor, gate_up: Tensor,
) -> None:  # fmt: skip
    boundaries, (owners, row_probs) = group_boundaries(ends, len(routes)), _owners_and_probs(routes, probs)
    out.zero_()
    gate_up[boundaries[-1] :].zero_()
    for tile in _tiles(boundaries, tokens, gate_up):
        rows = tokens.index_select(0, owners[tile.rows])
        gate, up = tile.multiply(rows, gate_up_weight.mT, gate_up[tile.rows]).chunk(2, 1)
        product = gate.new_empty(gate.shape)
        gate_rows(gate, up, Gating(limit, activation), product)
        out.index_add_(0, owners[tile.rows], tile.multiply(product.mul_(row_probs[tile.rows]), down_weight.mT, rows))


def experts_backward(
    d_out: Tensor, tokens: Tensor | None, probs: Tensor, gate_up_weight: Tensor, down_weight: Tensor, routes: Tensor,
    ends: Tensor, gate_up: Tensor, limit: float | None, activation: str, trains: list[bool],
    d_tokens: Tensor | None, d_probs: Tensor | None, d_gate_up_weight: Tensor | None, d_down_weight: Tensor | None,
) -> None:  # fmt: skip
    boundaries, (owners, row_probs) = group_boundaries(ends, len(routes)), _owners_and_probs(routes, probs)
    unused = [expert for expert in range(len(ends)) if boundaries[expert] == boundaries[expert + 1]]
    for d_weight in (d_gate_up_weight, d_down_weight):
        if d_weight is not None and unused:
            d_weight[unused] = 0
    if d_tokens is not None:
        d_tokens.zero_()
    dots = probs.new_zeros(len(routes))
    for tile in _tiles(boundaries, d_out, gate_up):
        d_rows, (gate, up) = d_out.index_select(0, owners[tile.rows]), gate_up[tile.rows].chunk(2, 1)
        d_product = tile.multiply(d_rows, down_weight, gate.new_empty(gate.shape))
        d_gate_up, product = torch.empty_like(gate_up[tile.rows]), torch.empty_like(d_product)
        d_gate, d_up = d_gate_up.chunk(2, 1)
        gate_rows_backward(d_product, gate, up, Gating(limit, activation), d_gate, d_up, product)
        torch.sum(d_product.mul_(product), 1, out=dots[tile.rows])
        d_gate_up.mul_(row_probs[tile.rows])
        if d_down_weight is not None:
            tile.add_weight_gradient(d_rows, product.mul_(row_probs[tile.rows]), d_down_weight)
        if d_gate_up_weight is not None and tokens is not None:
            rows = torch.index_select(tokens, 0, owners[tile.rows], out=d_rows)
            tile.add_weight_gradient(d_gate_up, rows, d_gate_up_weight)
        if d_tokens is not None:
            d_tokens.index_add_(0, owners[tile.rows], tile.multiply(d_gate_up, gate_up_weight, d_rows))
    if d_probs is not None:
        d_probs.view(-1).scatter_(0, routes.long(), dots)
