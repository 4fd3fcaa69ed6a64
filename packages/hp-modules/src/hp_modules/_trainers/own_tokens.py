"""A trainer's head on this rank's share of the tokens. A split decoder gives every rank all of them."""

from typing import Any

from torch import Tensor
from torch.nn import functional

import hp_ops
from hp_modules._layers.loss.targets import IGNORED
from hp_modules._parallel.state import parallel_of
from hp_modules._trainers.service import model_at_work
from hp_ops.parallel import all_gather


def group_for(weight: Tensor) -> Any:
    """The ranks that may share the work of the head with this weight, or None if each must do all of it."""
    model = model_at_work(None)
    parallel = None if model is None else parallel_of(model)
    # A weight from `full_tensor` takes its gradient to be the same on all ranks, and does not reduce it.
    return parallel.group if parallel is not None and weight.is_leaf else None


def shared_log_probs(group: Any, hidden: Tensor, weight: Tensor, labels: Tensor, **options: Any) -> list[Tensor]:
    """The results of `linear_log_probs`. hidden is `[N, H]` and labels `[N]`, the same on all ranks of the group."""
    count = len(labels)
    if group is not None:
        share = max(-(-count // group.size()), 1)
        own = slice(group.rank() * share, (group.rank() + 1) * share)
        filler = share - len(labels[own])
        # Padding also copies, so backward does not keep the whole of the hidden states.
        hidden = functional.pad(hidden[own], (0, 0, 0, filler))
        labels = functional.pad(labels[own], (0, filler), value=IGNORED)
    found = hp_ops.linear_log_probs(hidden, weight, labels, **options)
    results = [found] if isinstance(found, Tensor) else list(found)
    return results if group is None else [all_gather(each, 0, group)[:count] for each in results]
