"""Work that a trainer wants done on the head's operands, in a call of the model that has no labels.

It runs inside the head's call, and its results leave the model as the output's `scores`. So they pass through every
hook of FSDP, ZeRO and DDP, as logits would.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor


class Head(NamedTuple):
    """The logits are `linear(hidden, weight, bias)`, scaled and capped by `options` as our operators take them."""

    hidden: Tensor  # [B, T, H]
    weight: Tensor
    bias: Tensor | None
    options: dict[str, Any]
    logits_to_keep: Any  # the call's argument, by which the model has chosen the T positions
    may_be_freed: bool  # whether FSDP may take the weight's memory when the forward ends


Score = Callable[[Head], tuple[Tensor, ...] | None]  # None declines, and the call then returns real logits.


class Request(NamedTuple):
    score: Score
    keeps_logits: bool  # whether lazy logits come back beside the scores
