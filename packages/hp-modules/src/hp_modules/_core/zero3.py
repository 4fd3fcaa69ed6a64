"""Recognising what DeepSpeed's ZeRO-3 adds to a model, whose parameters are empty until a hook gathers them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn


def is_zero3_hook(hook: Any) -> bool:
    # DeepSpeed's profiling decorator closes over the hook alone.
    if getattr(hook, "__module__", "") == "deepspeed.utils.nvtx":
        hook = hook.__closure__[0].cell_contents
    return getattr(hook, "__module__", "") == "deepspeed.runtime.zero.parameter_offload"


def is_zero3_linear(function: object) -> bool:
    return getattr(function, "__module__", "") == "deepspeed.runtime.zero.linear"


@contextmanager
def with_torch_linear() -> Iterator[None]:
    """ZeRO-3 replaces `F.linear` with an equal function that a trial cannot follow, so recognition gets torch's."""
    linear = nn.functional.linear
    try:
        if is_zero3_linear(linear):
            nn.functional.linear = torch._C._nn.linear
        yield
    finally:
        nn.functional.linear = linear
