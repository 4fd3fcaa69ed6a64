"""The forward of a head with labels, which the loss shares: each label's log-probability, by chunks of tokens."""

from collections.abc import Iterator

import torch
from torch import Tensor

from hp_ops._core.simulation import host_integers
from hp_ops._ops.linear_log_probs.chunks import Head
from hp_ops._ops.linear_log_probs.softmax import Incoming, Softmax, Sums, scale_and_cap_
from hp_ops._ops.linear_log_probs.vocabulary import Share
from hp_ops._ops.moe_routing.slots import inverted


def _count_labels(labels: Tensor, ignore_index: int, classes: int) -> int:
    """The number of labels that are not ignored. This is the one wait for the device, so it checks them too."""
    counted = labels != ignore_index
    wrong = ((labels < 0) | (labels >= classes)) & counted
    count, faults = host_integers(torch.stack((counted, wrong)).sum(1), assumed=[labels.numel(), 0])
    if faults:
        raise IndexError(f"labels holds {int(labels[wrong][0])}, which is neither ignore_index nor in [0, {classes})")
    return count


class Scores:
    """`order` lists the tokens with the ignored ones last, and `sums` is filled in that order.

    Go through `chunks` first, and then ask for the results.
    """

    def __init__(
        self, softmax: Softmax, head: Head, labels: Tensor, order: Tensor, ignore_index: int, share: Share | None,
        sums: Sums, *, predicts: bool,
    ) -> None:  # fmt: skip
        count = _count_labels(labels, ignore_index, len(head.weight) if share is None else share.classes)
        self.tokens, self.sums = order[:count], sums.of(slice(count))
        self._softmax, self._head, self._order, self._share = softmax, head, order, share
        self._columns = labels.index_select(0, self.tokens).long()
        self._nearest = self._columns
        if share is not None:
            self._columns = self._columns - share.first
            self._nearest = self._columns.clamp(0, share.size - 1)
        self._picked = head.hidden.new_empty(count, dtype=head.dtype)
        self._largest = head.hidden.new_zeros(len(order), dtype=head.dtype) if predicts else None
        self._likeliest = torch.zeros_like(order) if predicts else None

    def chunks(self, buffer: Tensor, trains: bool, gain: Tensor | None) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """As `Head.token_chunks`. If it `trains`, the logits come as the summed loss's gradient, times any `gain`."""
        if trains:
            columns = self._columns.to(self.sums.peak.dtype)
            d_log_probs = torch.full_like(columns, -1) if gain is None else gain.neg().repeat(len(columns))
        for chunk, states, logits in self._head.token_chunks(self.tokens, buffer):
            torch.gather(logits, 1, self._nearest[chunk, None], out=self._picked[chunk, None])
            self._note_likeliest(logits, chunk)
            sums = self.sums.of(chunk)
            incoming = Incoming(columns[chunk], d_log_probs[chunk], is_plain_loss=gain is None) if trains else None
            if self._share is None:
                self._softmax(self._head, logits, sums, incoming, add_up=True)
            else:
                self._softmax(self._head, logits, sums, None, add_up=True)
                self._share.merge(sums)
                if incoming is not None:
                    self._softmax(self._head, logits, sums, incoming, add_up=False)
            yield chunk, states, logits

    def predict_ignored(self, buffer: Tensor) -> None:
        count = len(self.tokens)
        for chunk, _, logits in self._head.token_chunks(self._order[count:], buffer):
            self._note_likeliest(logits, slice(count + chunk.start, count + chunk.stop))

    def _note_likeliest(self, logits: Tensor, rows: slice) -> None:
        if self._largest is not None and self._likeliest is not None:
            torch.max(logits, 1, out=(self._largest[rows], self._likeliest[rows]))

    def log_probs(self) -> Tensor:
        """One for each of `tokens`."""
        picked = self._picked.to(self.sums.peak.dtype, copy=True)
        if self._share is not None:
            self._share.add(picked.masked_fill_(self._nearest != self._columns, 0))
        return scale_and_cap_(self._head, picked).sub_(self.sums.peak).sub_(self.sums.total.log())

    def write_predictions(self, out: Tensor) -> None:
        """Each token's likeliest class, at the token's own place. A token that was skipped gets 0."""
        assert self._largest is not None
        assert self._likeliest is not None
        likeliest = self._likeliest
        if self._share is not None:
            likeliest = self._share.likeliest(self._largest.to(self.sums.peak.dtype), likeliest)
        # Ascend scatters int64 on its slow AI CPU.
        torch.index_select(likeliest, 0, inverted(self._order, torch.int32), out=out)
