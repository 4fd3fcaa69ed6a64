"""How the tokens of one call are split among the ranks. The decoder works this out, and hands it to every layer."""

from bisect import bisect_right
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hp_modules._layers.packing.samples import Samples, read_samples
from hp_ops.parallel import all_gather

# The keyword that carries the `Split` to the layers. A checkpoint keeps a call's keywords, and so recomputes with it.
SPLIT = "hp_split"


class Split:
    """Rank r holds tokens `r * stretch` to `(r + 1) * stretch` of every row.

    Filler makes each row `total` tokens long: copies of its last token, in its last sample. No token of the caller's
    comes after the filler, so a causal layer need not know of it.
    """

    def __init__(
        self, group: Any, scheme: str, rows: int, length: int, multiple: int, device: torch.device,
    ) -> None:  # fmt: skip
        self.group, self.scheme, self.rows, self.length, self.device = group, scheme, rows, length, device
        self.rank: int = group.rank()
        self.ranks: int = group.size()
        self.stretch: int = -(-length // (self.ranks * multiple)) * multiple
        self.start, self.stop = self.rank * self.stretch, (self.rank + 1) * self.stretch
        self.total: int = self.ranks * self.stretch
        # These describe the whole batch with its filler, `[rows, total]`.
        self.samples: Samples | None = None  # Its boundaries are always known.
        self.host_starts: Tensor | None = None  # `samples.starts`
        self.real: Tensor | None = None  # False for padding, or None if there is none
        self.host_real: Tensor | None = None
        # Where each row's real tokens start and stop, if there is padding, and only at the rows' ends.
        self.unpadded: list[tuple[int, int]] | None = None
        self.positions: Tensor  # `position_ids`, which may have one row, or further axes in front

    def filled(self, whole: Tensor, dim: int = 1) -> Tensor:
        """From `length` tokens to `total`."""
        return _span(whole, dim, 0, self.total)

    def take(self, whole: Tensor, dim: int = 1) -> Tensor:
        """A copy of this rank's stretch of a tensor with `length` or `total` tokens."""
        return _span(whole, dim, self.start, self.stop)

    def gather(self, stretch: Tensor, dim: int = 1) -> Tensor:
        """The ranks' stretches joined, with no filler."""
        whole = all_gather(stretch, dim, self.group).narrow(dim, 0, self.length)
        # A view would lose FSDP's hook if the caller changed it in place.
        return whole.clone(memory_format=torch.contiguous_format)

    def sample_start(self, row: int, token: int) -> int:
        """Where in its row the sample that holds this token begins."""
        if self.samples is None or self.samples.boundaries is None:
            return 0
        boundaries, offset = self.samples.boundaries, row * self.total
        return boundaries[bisect_right(boundaries, offset + token) - 1] - offset

    @cached_property
    def key_mask(self) -> Tensor | None:
        """`real` as `[rows, 1, 1, total]`. Layers share this one tensor, and so what a kernel makes of it."""
        return None if self.real is None else self.real[:, None, None]

    @cached_property
    def local_samples(self) -> Samples | None:
        """Those of this rank's `[rows, stretch]` alone, or None if no sample begins after its first token."""
        if self.samples is None or self.host_starts is None:
            return None
        starts = self.take(self.host_starts)
        starts[:, 0] = False
        if not starts.any():
            return None
        return read_samples(starts, None, self.device)._replace(isolates_padding=self.samples.isolates_padding)


class SplitMask(NamedTuple):
    """What a split decoder hands its layers in place of a causal mask. No stock code can take it for one."""

    split: Split
    window: int | None


def _span(whole: Tensor, dim: int, start: int, stop: int) -> Tensor:
    """Tokens `start` to `stop`, where those past the end repeat the last."""
    length = whole.shape[dim]
    own = whole.narrow(dim, min(start, length), min(stop, length) - min(start, length))
    shape = list(whole.shape)
    shape[dim] = stop - start - own.shape[dim]
    return torch.cat((own, whole.detach().narrow(dim, length - 1, 1).expand(shape)), dim)
