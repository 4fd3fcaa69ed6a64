"""The head's work on this rank's tokens, when a model's tokens are split among ranks."""

import torch
from torch import Tensor

from hp_modules._parallel.split import Split


def own_targets(targets: Tensor, split: Split, ignore_index: int) -> Tensor:
    """From the whole batch's targets, in any shape, to `[rows, stretch]`. The filler's are ignored."""
    filler = targets.new_full((split.rows, split.total - split.length), ignore_index)
    return split.take(torch.cat((targets.view(split.rows, split.length), filler), 1))
