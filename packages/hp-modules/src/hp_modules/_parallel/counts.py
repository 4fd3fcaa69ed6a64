"""What a split decoder hands sparse attention in place of Transformers' running counts of real tokens.

All of it is worked out once a step, on the host, because these small integer operations are slow on an NPU.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from hp_modules._layers.packing.samples import Samples
from hp_modules._parallel.split import Split


class Groups(NamedTuple):
    """Which tokens make which compressed entry. A group is so many real tokens of one sample, and makes one entry.

    The rank that holds a group's last token pools it. Every rank pools `E` groups a row, of which the spare ones hold
    any tokens and are never read. A row's entries are numbered through its samples, and incomplete groups have none.
    """

    halo: int  # how many tokens before its stretch any rank needs
    tokens: Tensor  # [B*E, 2, rate]: the group before and the group itself, among the `[B * (halo + stretch)]` tokens
    counts: Tensor  # [B*E, rate + 1]: the sample's running count of tokens, through the group
    order: Tensor  # [B, C]: each entry's place among the `[B * ranks * E]`, up to the last that this rank can see
    # These two are int32 `[B, stretch]`, or None in a plain batch. A query sees the entries from `first` to `end`.
    first: Tensor | None
    end: Tensor | None


class SplitCounts(NamedTuple):
    split: Split
    counts: Tensor  # int32 [B, 1 + stop]: as for a step whose cache holds the tokens of the earlier ranks
    groups: dict[int, Groups]  # by the rate of compression

    def is_plain(self) -> bool:
        """Whether each row of the whole batch is one sample with no padding."""
        return self.split.real is None and self.split.samples is None


def split_counts(split: Split, config: Any) -> SplitCounts:
    real = split.real if split.host_real is None else split.host_real
    if real is None:
        real = torch.ones(split.rows, split.total, dtype=torch.bool, device="cpu")
    counts = functional.pad(real.cumsum(1), (1, 0))
    numbers = counts[:, :-1] if split.host_starts is None else Samples(split.host_starts).positions(real)
    rates = getattr(config, "compress_rates", {}).values()
    groups = {rate: _groups(split, real, counts[:, 1:].contiguous(), numbers, rate) for rate in rates}
    return SplitCounts(split, counts[:, : 1 + split.stop].int().to(split.device), groups)


def _groups(split: Split, real: Tensor, through: Tensor, numbers: Tensor, rate: int) -> Groups:
    """The tensors are `[B, total]`. They count the row's real tokens through each, and its sample's before each."""
    places, rows = (torch.arange(size, device=real.device) for size in (split.total, split.rows))
    ends_group = real & (numbers % rate == rate - 1)
    complete = ends_group.cumsum(1)
    halo = 2 * rate - 1
    if split.host_real is not None:  # Padding within a sample spreads a group out.
        earliest = torch.searchsorted(through, through - numbers.clamp_max(halo))
        halo = max(halo, int(torch.where(ends_group, places - earliest, 0).max()))

    share = -(-split.stretch // rate)
    before_rank = functional.pad(complete, (1, 0))[:, : split.total : split.stretch]
    last = _first_reaching(complete, before_rank[:, split.rank, None] + places[:share] + 1)
    wanted = through.gather(1, last)[..., None] + torch.arange(1 - 2 * rate, 1, device=real.device)
    tokens = _first_reaching(through, wanted.flatten(1)) - (split.start - halo)
    tokens = tokens.clamp(0, halo + split.stretch - 1) + rows[:, None] * (halo + split.stretch)
    counts = (numbers.gather(1, last) // rate * rate).view(-1, 1) + torch.arange(rate + 1, device=real.device)

    entries = places[: -(-split.stop // rate)].expand(split.rows, -1)
    owner = _first_reaching(complete, entries + 1) // split.stretch
    order = (rows[:, None] * split.ranks + owner) * share + (entries - before_rank.gather(1, owner)).clamp_max(
        share - 1
    )

    first = end = None
    if split.real is not None or split.samples is not None:
        first = split.take(complete - (numbers + real) // rate).int().to(split.device)
        end = split.take(torch.where(real, complete, 0)).int().to(split.device)
    tokens, counts, order = (each.to(split.device) for each in (tokens.view(-1, 2, rate), counts, order))
    return Groups(halo, tokens, counts, order, first, end)


def _first_reaching(counts: Tensor, wanted: Tensor) -> Tensor:
    """The first place in its row at which a running count has each wanted value, or else the row's last place."""
    return torch.searchsorted(counts, wanted).clamp_max(counts.shape[1] - 1)
