"""Functions of `cu_seqlens`, whose layout `hp_eager.packing` describes."""

import torch
from torch import Tensor

from hp_eager._checks import INDEX_DTYPES, check_dtype, check_same_device, check_shape


def check_cu_seqlens(cu_seqlens: Tensor | None, name: str, packed: Tensor, *, may_be_on_host: bool = False) -> None:
    """`packed` is the argument `name`, with the batch on its first axis. No value is read."""
    if cu_seqlens is None:
        return
    check_dtype("cu_seqlens", cu_seqlens, INDEX_DTYPES)
    check_shape("cu_seqlens", cu_seqlens, ["n + 1"])
    if cu_seqlens.shape[0] == 0:
        raise ValueError("cu_seqlens must start with 0, but it is empty")
    if packed.shape[0] != 1:
        raise ValueError(
            f"with cu_seqlens, {name} must have a batch of 1, not {packed.shape[0]}: join its rows into one"
        )
    if not (may_be_on_host and cu_seqlens.is_cpu):
        check_same_device(**{name: packed, "cu_seqlens": cu_seqlens})


def sequence_numbers(cu_seqlens: Tensor, length: int) -> Tensor:
    """`[length]`, int64: which sequence each token is in, from 0."""
    tokens = torch.arange(length, dtype=cu_seqlens.dtype, device=cu_seqlens.device)
    return torch.searchsorted(cu_seqlens[1:].contiguous(), tokens, right=True)
