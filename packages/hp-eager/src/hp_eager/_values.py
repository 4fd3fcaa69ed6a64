"""Checks that read a tensor's values. References and back ends make them; `check_<operator>` functions never do."""

from itertools import pairwise

import torch
from torch import Tensor


def is_readable(tensor: Tensor) -> bool:
    """Whether it has values that can be read without stalling a device or breaking a trace."""
    return (
        not torch.compiler.is_compiling()
        and type(tensor) is Tensor
        and tensor.device.type == "cpu"
        and torch._C._len_torch_dispatch_stack() == 0  # fake mode, for one, has no value for what real tensors give
        and not torch._C._are_functorch_transforms_active()
    )


def check_boundaries(boundaries: list[int], length: int) -> None:
    """The values of `cu_seqlens` must start at 0, never decrease, and end at the token count, `length`."""
    if boundaries[0] != 0:
        raise ValueError(f"cu_seqlens must start with 0, not {boundaries[0]}")
    for start, end in pairwise(boundaries):
        if end < start:
            raise ValueError(f"cu_seqlens must not decrease, but {end} follows {start}")
    if boundaries[-1] != length:
        raise ValueError(f"cu_seqlens must end with the token count, {length}, not {boundaries[-1]}")


def check_group_sizes(sizes: list[int], rows: int) -> None:
    """The values of `grouped_matmul`'s group_sizes must be counts that add up to at most `rows`."""
    if min(sizes, default=0) < 0:
        raise ValueError(f"group_sizes must not be negative, but one is {min(sizes)}")
    if sum(sizes) > rows:
        raise ValueError(f"group_sizes add up to {sum(sizes)}, but x has {rows} rows: give counts, not running totals")


def check_permutation(sorted_indices: Tensor) -> None:
    """`moe_token_unpermute`'s sorted_indices must hold each row number once. This waits for the device."""
    count = sorted_indices.numel()
    if (sorted_indices.flatten().sort().values != torch.arange(count, device=sorted_indices.device)).any():
        raise ValueError(f"sorted_indices must hold each of 0 to {count - 1} once, as moe_token_permute returns it")


def check_boundaries_if_readable(cu_seqlens: Tensor | None, length: int) -> None:
    if cu_seqlens is not None and is_readable(cu_seqlens) and length > 0:
        check_boundaries(cu_seqlens.tolist(), length)


def check_indices(name: str, indices: Tensor, keys: int) -> None:
    """Indices must be below `keys`. Only plain CPU tensors are checked, so that no device or trace is held up."""
    if is_readable(indices) and indices.numel() > 0 and (largest := int(indices.max())) >= keys:
        raise ValueError(f"{name} holds {largest}, but there are only {keys} keys")
