"""The algebra of `chunks.py` on a few consecutive chunks at once.

A tile is `[chunks, rows, H, Hv / H, CHUNK, features]`. Those of q and k have 1 for the group, and broadcast.
"""

import math
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from hp_ops._core.simulation import chip_of
from hp_ops._core.tiling import spans
from hp_ops._ops.gated_delta_rule.chunks import CHUNK, MIN_LOG_DECAY

_NEGLIGIBLE = math.exp(MIN_LOG_DECAY)


def decay_of(exponents: Tensor) -> Tensor:
    """In place. Negligible results become zero: their products would be subnormal, which CPUs handle very slowly."""
    return torch.threshold_(exponents.clamp_(min=MIN_LOG_DECAY - 1).exp_(), _NEGLIGIBLE, 0.0)


def row_dots(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(-1, keepdim=True)


def _invert_by_doubling(system: Tensor, identity: Tensor) -> Tensor:
    """`(I + system)^-1` of strictly lower matrices in ten products, by the method of the Triton kernel's `_invert`."""

    def joining(size: int) -> Tensor:
        """The entries that join two neighbouring diagonal blocks of `size` rows into one."""
        pairs = CHUNK // (2 * size)
        chosen = torch.zeros_like(identity).view(pairs, 2, size, pairs, 2, size)
        chosen[:, 1, :, :, 0].diagonal(dim1=0, dim2=2).fill_(1)
        return system * chosen.view(CHUNK, CHUNK)

    inverse = identity - joining(1)
    for level in range(1, CHUNK.bit_length() - 1):
        inverse = inverse @ (identity - joining(1 << level) @ inverse)
    return inverse


def _by_chunk(*tiles: Tensor) -> list[tuple[Tensor, ...]]:
    """Each chunk's part of the tiles, as batches of matrices."""
    batches = [tile.flatten(1, 3) for tile in tiles]
    return [tuple(batch[span.start] for batch in batches) for span in spans(len(tiles[0]), 1)]


class Scans:
    """What does not depend on whether a head has one decay or one for each key feature.

    `read` and `write` have one column or K. Past the end of a sequence k, v and beta are zero, and nothing decays.
    """

    def __init__(self, k: Tensor, v: Tensor, beta: Tensor, read: Tensor, write: Tensor) -> None:
        self.k, self.v, self.beta, self.read, self.write = k, v, beta, read, write
        self.keep = read[..., -1:, :].mT
        self.reading_keys = k * (read * beta)
        self.writing_keys = k * write

    def invert(self, overlap: Tensor) -> Tensor:
        """`overlap` is overwritten."""
        identity = torch.eye(CHUNK, dtype=self.k.dtype, device=self.k.device)
        system = overlap.mul_(self.beta)
        if chip_of(system).device_type == "npu":  # Ascend solves triangular systems on its slow AI CPU
            inverse = _invert_by_doubling(system, identity)
        else:
            inverse = torch.linalg.solve_triangular(system, identity, upper=False, unitriangular=True)
        return functional.hardshrink(inverse, _NEGLIGIBLE)

    def scan(self, inverse: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """The state before each chunk and after the last, and the updates."""
        states, updates = state.new_empty(len(self.v) + 1, *state.shape), torch.empty_like(self.v)
        states[0] = state
        steps = _by_chunk(
            self.v * self.beta,
            self.reading_keys,
            self.writing_keys,
            self.keep,
            inverse,
            updates,
            states[:-1],
            states[1:],
        )
        for errors, reading, writing, keep, solve, update, before, after in steps:
            torch.bmm(solve, errors.baddbmm_(reading, before, alpha=-1), out=update)
            torch.mul(before, keep, out=after).baddbmm_(writing.mT, update)
        return states, updates

    def scan_back(
        self, q: Tensor, scores: Tensor, inverse: Tensor, d_out: Tensor, d_state: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The gradients of `scan`'s states, and of the errors."""
        d_states, d_errors = d_state.new_empty(len(self.v) + 1, *d_state.shape), torch.empty_like(self.v)
        d_states[-1] = d_state
        torch.matmul((q * self.read).mT, d_out, out=d_states[:-1])
        steps = _by_chunk(
            scores.mT @ d_out, self.reading_keys, self.writing_keys, self.keep, inverse, d_errors,
            d_states[:-1], d_states[1:],
        )  # fmt: skip
        for d_update, reading, writing, keep, solve, d_error, d_before, d_after in reversed(steps):
            torch.bmm(solve.mT, d_update.baddbmm_(writing, d_after), out=d_error)
            d_before.addcmul_(d_after, keep).baddbmm_(reading.mT, d_error, alpha=-1)
        return d_states, d_errors


class Chunks(Scans):
    """One decay a head. Past the end of a sequence the cumulated gates stay level."""

    def __init__(self, k: Tensor, v: Tensor, beta: Tensor, gates: Tensor) -> None:
        super().__init__(k, v, beta, decay_of(gates.clone()), decay_of(gates[..., -1:, :] - gates))
        self.gates = gates

    @cached_property
    def decay(self) -> Tensor:
        return decay_of((self.gates - self.gates.mT).tril_()).tril_()

    def overlap(self) -> Tensor:
        return (self.decay * (self.k @ self.k.mT)).tril_(-1)

    def output(self, q: Tensor, states: Tensor, updates: Tensor) -> Tensor:
        return ((self.decay * (q @ self.k.mT)) @ updates).addcmul_(q @ states[:-1], self.read)

    def gradients(self, q: Tensor, inverse: Tensor, state: Tensor, d_out: Tensor, d_state: Tensor) -> list[Tensor]:
        """For q, k, v, g, beta and `state`, given those of the output and of the state after the last chunk."""
        scores, overlap = self.decay * (q @ self.k.mT), self.overlap()
        states, updates = self.scan(inverse, state)
        d_states, d_errors = self.scan_back(q, scores, inverse, d_out, d_state)
        before, d_after = states[:-1], d_states[1:]

        # Through the state.
        d_q = (d_out @ before.mT).mul_(self.read)
        d_recall = (d_errors @ before.mT).mul_(-self.read)
        d_k = (updates @ d_after.mT).mul_(self.write)
        recalled, written = row_dots(d_recall, self.k), row_dots(d_k, self.k)
        d_beta = row_dots(d_errors, self.v).add_(recalled)
        d_gates = row_dots(d_q, q).addcmul_(recalled, self.beta)
        d_g = (before * d_after).sum((-2, -1), keepdim=True).mul_(self.keep) + functional.pad(
            written[..., :-1, :].cumsum(-2), (0, 0, 1, 0)
        )
        d_q, d_k = d_q.sum(3, keepdim=True), d_k.addcmul_(d_recall, self.beta).sum(3, keepdim=True)

        # Through the pairs of tokens.
        d_scores, d_system = d_out @ updates.mT, (d_errors @ updates.mT).neg_().tril_(-1)
        d_beta += overlap.mul_(d_system).sum(-1, keepdim=True)
        pairs = scores.mul_(d_scores).tril_(-1).addcmul_(overlap, self.beta)
        d_gates += pairs.sum(-1, keepdim=True) - pairs.sum(-2).unsqueeze(-1)
        d_g += d_gates.flip(-2).cumsum(-2).flip(-2)
        d_qk = d_scores.mul_(self.decay).sum(3, keepdim=True)
        d_kk = d_system.mul_(self.decay).mul_(self.beta).sum(3, keepdim=True)
        d_q += d_qk @ self.k
        d_k += (d_qk.mT @ q).add_((d_kk + d_kk.mT) @ self.k)
        return [d_q, d_k, d_errors.mul_(self.beta), d_g, d_beta, d_states[0].clone()]
