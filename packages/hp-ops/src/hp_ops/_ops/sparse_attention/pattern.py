"""Which rows of the table each query attends to: as a list of its own, or as counts over rows that a tile shares."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from hp_ops._core.key_table import check_in_range


@dataclass(frozen=True)
class Pattern:
    """The arguments of the custom ops. `samples` and `tokens` are slices of the first and third axes of `query`."""

    query: Tensor  # [B,N,S,D]
    key_value: Tensor  # [B,1,L,D]: the `entries` rows that can be listed, and then the window's
    indices: Tensor | None
    window_mask: Tensor | None
    entries: int
    window_size: int
    compress_ratio: int
    query_offset: int

    @property
    def is_plain(self) -> bool:
        """Whether the indices are all that is known."""
        return self.indices is not None and self.window_size == 0 and self.compress_ratio == 0

    @property
    def window(self) -> int:
        """The window's size, less the places that no query has a row for."""
        return min(self.window_size, self.key_value.shape[2] - self.entries)

    def check(self) -> None:
        if self.indices is not None:
            check_in_range("sparse_indices", self.indices, self.entries)

    def reach(self, queries: int) -> int:
        """How many entries the first `queries` queries may take."""
        if self.compress_ratio == 0:
            return self.entries
        return min((self.query_offset + queries) // self.compress_ratio, self.entries)

    def listed(self, queries: int) -> int:
        """The length of the lists of the first `queries` queries."""
        return self.window + (self.reach(queries) if self.indices is None else self.indices.shape[2])

    def band(self, tile: int) -> int:
        """How many rows the windows of `tile` consecutive queries cover."""
        return self.window + tile - 1 if self.window else 0

    def whole_lists(self) -> Tensor:
        """`[B,S,K]`. Plain indices come back as they were given."""
        if self.is_plain and self.indices is not None:
            return self.indices
        return self.lists(slice(0, self.query.shape[0]), slice(0, self.query.shape[2]))

    def lists(self, samples: slice, tokens: slice) -> Tensor:
        """int32 `[samples, tokens, listed]`: each query's rows, with -1 for padding."""
        shape = (samples.stop - samples.start, tokens.stop - tokens.start, -1)
        rows = self._numbers(0, self.reach(tokens.stop)) if self.indices is None else self.indices[samples, tokens]
        rows = torch.where((rows >= 0) & (rows < self._limits(tokens)), rows, -1).int().expand(shape)
        if self.window == 0:
            return rows
        window = self._window_starts(tokens, 1) + self._numbers(0, self.window)
        shown = window >= self.entries
        if self.window_mask is not None:
            shown = shown & self.window_mask.expand(len(self.query), -1, -1)[samples, tokens, -self.window :]
        return torch.cat((torch.where(shown, window, -1).expand(shape), rows), 2)

    def tiles(self, samples: slice, tokens: slice, tile: int, columns: int) -> tuple[Tensor, Tensor]:
        """The rows that each `tile` consecutive queries can reach, and how often each query lists each of them.

        The rows are int32 `[tiles, columns]`: the band of the windows, then the entries, with -1 for a row that does
        not exist. The counts are fp32 `[samples, tokens, columns]`.
        """
        band, starts = self.band(tile), self._window_starts(tokens, tile)
        windows = starts + self._numbers(0, band)
        entries = functional.pad(self._numbers(0, self.reach(tokens.stop)), (0, columns), value=-1)[: columns - band]
        rows = torch.cat((torch.where(windows >= self.entries, windows, -1), entries.expand(len(starts), -1)), 1)
        lists = self.lists(samples, tokens).unflatten(1, (-1, tile))
        # Padding adds 0 to a column that exists.
        places = torch.where(lists >= self.entries, lists - starts[:, None], lists + band).clamp_min_(0)
        counts = lists.new_zeros(*lists.shape[:3], columns, dtype=torch.float32)
        return rows, counts.scatter_add_(3, places.long(), (lists >= 0).float()).flatten(1, 2)

    def _numbers(self, start: int, stop: int, step: int = 1) -> Tensor:
        # Ascend divides, fills and pads int64 on its slow AI CPU.
        return torch.arange(start, stop, step, dtype=torch.int32, device=self.query.device)

    def _limits(self, tokens: slice) -> Tensor | int:
        """`[tokens, 1]`, or one number for all: the first entry that a query may not take."""
        if self.compress_ratio == 0:
            return self.entries
        first = min(self.query_offset, self.entries * self.compress_ratio) + 1
        ends = self._numbers(first + tokens.start, first + tokens.stop)
        return (ends // self.compress_ratio).clamp_max_(self.entries)[:, None]

    def _window_starts(self, tokens: slice, step: int) -> Tensor:
        """`[tokens / step, 1]`: where every `step`th query's window begins, which may be before the window's rows."""
        first = self.key_value.shape[2] - self.query.shape[2] - self.window + 1
        return self._numbers(first + tokens.start, first + tokens.stop, step)[:, None]
