"""The head's work on this rank's tokens, when a model's tokens are split among ranks."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from hp_modules._core.forwards import by_name
from hp_modules._layers.loss.lazy import demand_on
from hp_modules._parallel.hooks import hooks_see_states
from hp_modules._parallel.split import Split
from hp_modules._parallel.state import OuterCall, parallel_of
from hp_modules._parallel.stretch import Stretch, gathered, whole_states
from hp_modules._recognition.attention import positional_names
from hp_ops.parallel import all_reduce


def call_model(
    forward: Callable[..., Any], model: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any],
    options: Mapping[str, Any], is_fused: bool,
) -> Any:  # fmt: skip
    """`forward(model, *args, **kwargs)`. A split decoder is told of the call, and whether its loss `is_fused`.

    `options` are the caller's keywords that only our loss reads, and so `forward` does not get.
    """
    if parallel_of(model) is None:
        return forward(model, *args, **kwargs)
    return torch.compiler.disable(_call_split)(forward, model, args, kwargs, options, is_fused)


def _call_split(
    forward: Callable[..., Any], model: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any],
    options: Mapping[str, Any], is_fused: bool,
) -> Any:  # fmt: skip
    parallel, demand = parallel_of(model), demand_on(model)
    assert parallel is not None
    arguments = {**by_name(positional_names(model), args), **kwargs, **options}
    # One rank alone may have read the last call's lazy logits, and all must change course together.
    agree = None if demand is None else functools.partial(demand.agree, model.training)
    with parallel.called_from(OuterCall(arguments, is_fused and not hooks_see_states(model), agree)):
        output = forward(model, *args, **kwargs)
    return gathered(output) if is_fused else output


def own_states(hidden: Tensor) -> tuple[Tensor, Split | None]:
    """This rank's hidden states and their split, or else the whole ones and None."""
    if isinstance(hidden, Stretch) and not hidden.is_gathered:
        return hidden.own(), hidden.token_split
    return whole_states(hidden), None


def own_targets(targets: Tensor, split: Split | None, ignore_index: int) -> Tensor:
    """From the whole batch's targets, in any shape, to `[rows, stretch]`. The filler's are ignored."""
    if split is None:
        return targets
    filler = targets.new_full((split.rows, split.total - split.length), ignore_index)
    return split.take(torch.cat((targets.reshape(split.rows, split.length), filler), 1))


def whole_of(own: Tensor, split: Split | None) -> Tensor:
    """`own` is `[rows, stretch, ...]`."""
    return own if split is None else split.gather(own)


def whole_loss(own_sum: Tensor, split: Split, counted: Tensor | None) -> Tensor:
    """The sum over all tokens, or with the whole batch's `counted`, their mean."""
    total = all_reduce(own_sum, split.group)
    if counted is None:
        return total
    count = counted.sum()
    # As on one rank, the mean of no tokens is NaN and its gradient is zero.
    return torch.where(count > 0, total / count.clamp_min(1), torch.nan)
