"""The chunked form of the scan, for a window of several chunks at once.

Take one head, one chunk of L tokens, and S, the state before it. Tokens are columns, so X is `[P, L]`.

    gates   = cumsum(g)                       read = exp(gates), write = exp(gates[-1] - gates), keep = exp(gates[-1])
    decay   = exp(gates[i] - gates[j])        in row j and column i
    scores  = B^T C                           for j <= i, else 0
    values  = dt * X
    out     = values (decay * scores) + read * S C
    S'      = keep S + (write * values) B^T

The heads of a group share B and C. So they share the scores, and are stacked into one product with a state.

`g[t]` gets the terms whose decay spans token t: the pairs with j < t <= i, the reads from t on, the writes before t,
and keep. The diagonal and the last token's write span no token. They are left out, not added and cancelled, because
under strong decay their rounding error alone would exceed the gradient.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from hp_ops._ops.gated_delta_rule.chunks import MIN_LOG_DECAY


class Window:
    """Moves a span of tokens between `[B, T, heads, features]` and `[chunks, B, G, heads / G, features, L]`."""

    def __init__(self, span: slice, chunk: int, groups: int) -> None:
        self._span, self._chunk, self._groups = span, chunk, groups
        self._length = span.stop - span.start

    def take(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """A copy, with zeros after the last token. Those neither change the state nor decay it."""
        part = tensor[:, self._span]
        if self._length % self._chunk:
            part = pad(part, (0, 0, 0, 0, 0, -self._length % self._chunk))
        tiles = self._as_tiles(part)
        return tiles.new_empty(tiles.shape, dtype=dtype).copy_(tiles)

    def put(self, target: Tensor, tiles: Tensor) -> None:
        if self._length % self._chunk:
            tokens = tiles.permute(1, 0, 5, 2, 3, 4).flatten(3, 4).flatten(1, 2)
            target[:, self._span] = tokens[:, : self._length]
        else:
            self._as_tiles(target[:, self._span]).copy_(tiles)

    def _as_tiles(self, part: Tensor) -> Tensor:
        by_group = torch.unflatten(part, 2, (self._groups, -1))
        return torch.unflatten(by_group, 1, (-1, self._chunk)).permute(1, 0, 3, 4, 5, 2)


def _stacked(tiles: Tensor) -> Tensor:
    """With the heads of each group as the rows of one matrix."""
    return tiles.flatten(3, 4).unsqueeze(3)


class Chunks:
    """The operands of products have the dtype `matrix`. Gates and the running state have the dtype `wide`."""

    def __init__(
        self, window: Window, x: Tensor, dt: Tensor, g: Tensor, b: Tensor, matrix: torch.dtype, wide: torch.dtype
    ) -> None:
        self._wide, self.x, self._b = wide, window.take(x, matrix), window.take(b, matrix)
        self._dt = window.take(dt.unsqueeze(-1), matrix)
        steps = window.take(g.unsqueeze(-1), wide).clamp_(min=MIN_LOG_DECAY)
        self._gates = steps.cumsum(-1)
        self._terms = [self._gates]
        if matrix == wide:
            # After a strong decay, as at a sample's start, differences of the gates would lose several digits. Whole
            # numbers add up exactly, and what is left of each step stays small.
            whole = steps.round()
            self._terms = [whole.cumsum(-1), (steps - whole).cumsum(-1)]
        self._write = self._between(lambda gates: gates[..., -1:] - gates).exp_().to(matrix)
        self._keep = self._gates[..., -1:].exp()
        self._values = self.x * self._dt
        self._written = self._values * self._write

    def _between(self, difference: Callable[[Tensor], Tensor]) -> Tensor:
        total = difference(self._terms[0])
        for term in self._terms[1:]:
            total += difference(term)
        return total

    def scan(self, state: Tensor) -> Tensor:
        """The state before each chunk. `state`, `[B, G, H / G, P, N]`, becomes that after the last."""
        return self._carry(state, self._written, self._b, backwards=False)

    def _carry(self, state: Tensor, left: Tensor, right: Tensor, backwards: bool) -> Tensor:
        added = (_stacked(left) @ right.mT).view(len(left), *state.shape)
        states = torch.empty_like(added)
        for index in reversed(range(len(added))) if backwards else range(len(added)):
            states[index] = state
            torch.addcmul(added[index], state, self._keep[index], out=state)
        return states

    def _decay(self) -> Tensor:
        """It is 1 where j > i, which the scores mask."""
        return self._between(lambda gates: gates - gates.mT).clamp_(max=0).exp_().to(self.x.dtype)

    def _recall(self, states: Tensor, keys: Tensor) -> Tensor:
        return (_stacked(states) @ keys).view(self.x.shape)

    def output(self, c: Tensor, states: Tensor) -> Tensor:
        out = self._values @ self._decay().mul_((self._b.mT @ c).triu_())
        return out.addcmul_(self._recall(states, c), self._gates.exp().to(out.dtype))

    def gradients(self, c: Tensor, states: Tensor, d_out: Tensor, d_state: Tensor) -> tuple[Tensor, ...]:
        """Those of x, dt, g, b and c. `d_state` comes for the state after the window, and is left for that before."""
        wide, b = self._wide, self._b
        d_read = d_out * self._gates.exp().to(d_out.dtype)
        d_states = self._carry(d_state, d_read, c, backwards=True)
        decay, scores = self._decay(), (b.mT @ c).triu_()
        d_pairs = (self._values.mT @ d_out).mul_(decay)
        d_scores = d_pairs.sum(3, keepdim=True).triu_()
        d_written = self._recall(d_states, b)
        d_values = (d_out @ decay.mul_(scores).mT).addcmul_(d_written, self._write)
        d_b = (c @ d_scores.mT).add_(_stacked(d_states).mT @ _stacked(self._written))
        d_c = (b @ d_scores).add_(_stacked(states).mT @ _stacked(d_read))

        pairs = d_pairs.mul_(scores.triu_(1))
        onwards = pairs.sum(-2, keepdim=True, dtype=wide) - pairs.sum(-1, keepdim=True, dtype=wide).mT
        onwards += self._recall(states, c).mul_(d_read).sum(-2, keepdim=True, dtype=wide)
        writes = d_written.mul_(self._written).sum(-2, keepdim=True, dtype=wide)
        kept = d_states.mul_(states).sum((-2, -1), keepdim=True, dtype=wide).mul_(self._keep)
        d_g = onwards.flip(-1).cumsum_(-1).flip(-1).add_(pad(writes[..., :-1].cumsum(-1), (1, 0))).add_(kept)
        d_dt = (d_values * self.x).sum(-2, keepdim=True, dtype=wide)
        return d_values.mul_(self._dt), d_dt, d_g, d_b, d_c
