"""Gathering the keys that each query lists, and adding up their gradients."""

import torch
from torch import Tensor

from hp_ops._core.simulation import chip_of, host_integers


def key_table(keys: Tensor, dtype: torch.dtype) -> Tensor:
    """Copy `[B,L,D]` keys to a `[B*L + 1, D]` table. Padding indices read its last row, which is all zeros."""
    table = keys.new_zeros(keys.shape[0] * keys.shape[1] + 1, keys.shape[2], dtype=dtype)
    without_padding_row(table, keys).copy_(keys)
    return table


def without_padding_row(table: Tensor, keys: Tensor) -> Tensor:
    return table[:-1].view(keys.shape)


def check_in_range(name: str, indices: Tensor, length: int) -> None:
    """Refuse an index of `length` or more, on a CPU only. An accelerator would stall, so it takes one for padding."""
    if chip_of(indices).device_type == "cpu" and indices.numel():
        (largest,) = host_integers(indices.max().view(1), assumed=[-1])
        if largest >= length:
            raise ValueError(f"{name} holds {largest}, but there are only {length} keys")


def table_rows(indices: Tensor, tokens: slice, keys: Tensor, sequence: int) -> tuple[Tensor, Tensor]:
    """For a span of the `[B*S, K]` indices, return their rows in `key_table(keys)` and a mask of the padding."""
    batch, length = keys.shape[:2]
    listed = indices[tokens]
    padding = (listed < 0) | (listed >= length)
    # Ascend runs both a division and a `masked_fill` of int64 on its slow AI CPU.
    samples = torch.arange(tokens.start, tokens.stop, dtype=torch.int32, device=indices.device) // sequence
    first_rows = samples.long() * length
    return torch.where(padding, batch * length, listed + first_rows[:, None]), padding


def gather_rows(table: Tensor, rows: Tensor) -> Tensor:
    return table.index_select(0, rows.flatten()).view(*rows.shape, table.shape[1])


def add_to_rows(table: Tensor, rows: Tensor, values: Tensor) -> None:
    table.index_add_(0, rows.flatten(), values.flatten(0, 1))


def listed_gradient_dtype(operands: torch.dtype) -> torch.dtype:
    """The dtype in which kernels hold one query's gradients for its keys, before they add them up in fp32.

    fp16 lacks the range for a sum over the heads.
    """
    return torch.float32 if operands == torch.float16 else operands


def softmax_beside_sink(logits: Tensor, padding: Tensor, sinks: Tensor) -> Tensor:
    """The softmax over `[T,N,K]` logits and each head's sink: `[T,N,K+1]`, the sink last. It overwrites the logits."""
    # Adding a bias that the heads share is several times faster than filling through a mask.
    logits += logits.new_zeros(padding.shape).masked_fill_(padding, -torch.inf)[:, None]
    sink = sinks.to(logits.dtype).clamp_min(torch.finfo(logits.dtype).min)
    return torch.cat((logits, sink[:, None].expand(len(logits), -1, 1)), -1).softmax(-1)
