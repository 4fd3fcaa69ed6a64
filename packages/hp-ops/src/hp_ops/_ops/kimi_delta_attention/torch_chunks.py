"""The algebra of `chunks.py` on the tiles of `gated_delta_rule/torch_chunks.py`."""

from collections.abc import Iterator

import torch
from torch import Tensor

from hp_ops._ops.gated_delta_rule.chunks import CHUNK
from hp_ops._ops.gated_delta_rule.torch_chunks import Scans, decay_of, row_dots
from hp_ops._ops.kimi_delta_attention.chunks import LEVELS


def _halves(tile: Tensor, size: int) -> tuple[Tensor, ...]:
    """The earlier and the later half of each block of a contiguous tile, as views `[blocks, size, features]`."""
    return tile.view(-1, 2, size, tile.shape[-1]).unbind(1)


def _parted(matrices: Tensor, size: int) -> Tensor:
    """The later rows and earlier columns of `[..., CHUNK, 2 * CHUNK]`, as a view `[n, blocks, size, 2, size]`."""
    blocks = CHUNK // (2 * size)
    split = matrices.view(-1, blocks, 2, size, 2, blocks, 2, size)[:, :, 1, :, :, :, 0]
    return split.diagonal(dim1=1, dim2=4).movedim(-1, 1)


def _by_level(g: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
    """The size of a half, and the factors of the earlier halves and of the later ones."""
    up_to, after = g.clone(), torch.zeros_like(g)  # Sums within a half, which double with it.
    for level in range(LEVELS):
        size = 1 << level
        (up_to_earlier, up_to_later), after_earlier = _halves(up_to, size), _halves(after, size)[0]
        yield size, decay_of(after_earlier.clone()), decay_of(up_to_later.clone())
        after_earlier.add_(up_to_later[:, -1:])
        up_to_later.add_(up_to_earlier[:, -1:])


class Chunks(Scans):
    """A decay for each key feature. g is finite, and zero past the end of a sequence."""

    def __init__(self, k: Tensor, v: Tensor, beta: Tensor, g: Tensor) -> None:
        ones = g.new_ones(CHUNK, CHUNK)
        self.g, self.up_to, self.after = g, ones.tril(), ones.triu(1)
        super().__init__(k, v, beta, decay_of(self.up_to @ g), decay_of(self.after @ g))

    def _operands(self, q: Tensor) -> Iterator[tuple[int, Tensor, Tensor, Tensor, Tensor]]:
        """What `_by_level` gives, then the decayed earlier keys, and the decayed later queries and keys in turns."""
        keys = self.k.expand_as(self.g).contiguous()
        both = torch.cat([q.expand_as(keys), keys], -1)
        for size, earlier, later in _by_level(self.g):
            rows = torch.unflatten(_halves(both, size)[1], -1, (2, -1)) * later.unsqueeze(2)
            yield size, earlier, later, _halves(keys, size)[0] * earlier, rows.flatten(1, 2)

    def scores_and_overlap(self, q: Tensor) -> tuple[Tensor, Tensor]:
        both = self.g.new_zeros(*self.g.shape[:-1], 2 * CHUNK)
        for size, _, _, columns, rows in self._operands(q):
            parted = _parted(both, size)
            parted.copy_((rows @ columns.mT).view(parted.shape))
        scores, overlap = both.chunk(2, -1)
        scores.diagonal(dim1=-2, dim2=-1).copy_(row_dots(q, self.k).squeeze(-1))
        return scores, overlap

    def output(self, q: Tensor, scores: Tensor, states: Tensor, updates: Tensor) -> Tensor:
        return (scores @ updates).add_((q * self.read) @ states[:-1])

    def _through_pairs(self, q: Tensor, d_scores: Tensor, d_overlap: Tensor) -> tuple[Tensor, ...]:
        """`d_later_q`, `d_later_k` and `d_earlier_k`, from the entries below the diagonals."""
        d_both, d_earlier = torch.cat([d_scores, d_overlap], -1), torch.zeros_like(self.g)
        d_later = self.g.new_zeros(*self.g.shape[:-1], 2 * self.g.shape[-1])
        for size, earlier, later, columns, rows in self._operands(q):
            d_parted = _parted(d_both, size).reshape(-1, 2 * size, size)
            d_rows = torch.unflatten(_halves(d_later, size)[1], -1, (2, -1))
            d_rows.addcmul_((d_parted @ columns).view(d_rows.shape), later.unsqueeze(2))
            _halves(d_earlier, size)[0].addcmul_(d_parted.mT @ rows, earlier)
        return *d_later.chunk(2, -1), d_earlier

    def gradients(
        self, q: Tensor, pairs: Tensor, inverse: Tensor, state: Tensor, d_out: Tensor, d_state: Tensor
    ) -> list[Tensor]:
        """For q, k, v, g, beta and `state`, given those of the output and of the state after the last chunk."""
        states, updates = self.scan(inverse, state)
        d_states, d_errors = self.scan_back(q, pairs.tril(), inverse, d_out, d_state)
        before, d_after = states[:-1], d_states[1:]

        # Through the pairs of tokens.
        d_scores, d_system = d_out @ updates.mT, (d_errors @ updates.mT).neg_()
        d_beta = row_dots(d_errors, self.v).add_(row_dots(pairs.mT.tril(-1), d_system))
        d_q, d_later, d_earlier = self._through_pairs(q, d_scores, d_system.mul_(self.beta))

        # Through the state.
        d_q.addcmul_(d_out @ before.mT, self.read)
        d_recall = (d_errors @ before.mT).mul_(self.read)
        d_beta -= row_dots(d_recall, self.k)
        d_later.addcmul_(d_recall, self.beta, value=-1)
        d_written = (updates @ d_after.mT).mul_(self.write)

        d_g = self.up_to.mT @ (d_later - d_earlier).mul_(self.k).addcmul_(d_q, q)
        d_g += self.after.mT @ (d_written * self.k)
        d_g += row_dots(before, d_after).mul_(self.keep).mT
        # A token's score with itself spans no decay.
        d_own = d_scores.diagonal(dim1=-2, dim2=-1).unsqueeze(-1)
        d_q.addcmul_(d_own, self.k)
        d_k = d_earlier.add_(d_later).add_(d_written).addcmul_(d_own, q)
        d_q, d_k = d_q.sum(3, keepdim=True), d_k.sum(3, keepdim=True)
        return [d_q, d_k, d_errors.mul_(self.beta), d_g, d_beta, d_states[0].clone()]
