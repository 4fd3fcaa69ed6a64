"""Trying code in the mixes of dtypes that training uses, since it may cast or branch by them."""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from hp_modules._recognition.probe import Watch, is_close

Mix = tuple[torch.dtype, ...]
HALVES = (torch.float16, torch.bfloat16)


def mixes(count: int) -> list[Mix]:
    """Each way to give so many tensors fp32 or one kind of half precision, and float64 for them all."""
    found = (mix for half in HALVES for mix in product((half, torch.float32), repeat=count))
    return [*dict.fromkeys(found), (torch.float64,) * count]


def is_all_half(mix: Mix) -> bool:
    return all(dtype in HALVES for dtype in mix)


def each_mix(trial: nn.Module, count: int) -> Iterator[Mix]:
    """The `mixes`. While each is tried, the trial's weights have its last dtype."""
    weights = [(weight, weight.data) for weight in trial.parameters()]
    try:
        for mix in mixes(count):
            for weight, values in weights:
                weight.data = values.to(mix[-1])
            yield mix
    finally:
        for weight, values in weights:
            weight.data = values


def result_dtypes(
    watch: Watch, run: Callable[..., Any], reference: Callable[..., Any], inputs: Sequence[Tensor], mix: Mix
) -> Mix | None:
    """The dtypes of `run(*inputs)`, or None if it writes to an input, or differs from the reference beyond rounding."""
    versions = [each._version for each in inputs]
    with torch.no_grad():
        expected, results = tree_leaves(reference(*inputs)), tree_leaves(watch.run(run, *inputs))
    tolerance = 5e-2 if any(dtype in HALVES for dtype in mix) else 1e-4
    if len(results) != len(expected) or versions != [each._version for each in inputs]:
        return None
    is_same = all(is_close(result, value, tolerance) for result, value in zip(results, expected, strict=True))
    return tuple(result.dtype for result in results) if is_same else None
