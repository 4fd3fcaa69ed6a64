"""Bookkeeping for the routes, which are numbered `t * K + k` and sorted by expert into rows.

Routes to another rank's experts sort last, into rows past the last group, where the grouped products leave garbage.
Zeroing those rows would take a pass over all of them, so the functions here never read them instead.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from hp_ops._core.backends import OWN_BACKENDS
from hp_ops._core.device_kind import chip_generation, device_kind
from hp_ops._core.scaling import multiply_into
from hp_ops._ops.grouped_matmul.platform import zero_tail_rows
from hp_ops._ops.moe_routing.op import PERMUTE, UNPERMUTE, moe_token_permute_forward, moe_token_unpermute_forward


class Backends(NamedTuple):
    matmul: str  # This one is already chosen, where the others may be "auto".
    permute: str
    swiglu: str
    weighted_swiglu: str
    unpermute: str


def group_ends(indices: Tensor, experts: int, dtype: torch.dtype) -> Tensor:
    """The running totals of the experts' rows. Unlike `bincount`, this has a known shape and waits for no device."""
    if device_kind(indices.device) == "npu":  # There an integer scatter runs on the slow auxiliary CPU.
        return torch.histc(indices.float(), experts, -0.5, experts - 0.5).cumsum(0).to(dtype)
    bins = indices.flatten().long().clamp(max=experts)
    ones = torch.ones_like(bins, dtype=torch.int32)
    return ones.new_zeros(experts + 1).scatter_add_(0, bins, ones)[:experts].cumsum(0, dtype=dtype)


def rows_of(tokens: Tensor, slots: Tensor, backend: str) -> Tensor:
    """Each route's token, outside autograd. tokens is `[T, H]`, and slots `[T, K]` holds each route's row."""
    arguments = {"tokens": tokens.detach(), "indices": slots}  # To sort the routes by their rows is to permute them.
    chosen = PERMUTE.resolve(backend, arguments)
    if chosen in OWN_BACKENDS:
        return moe_token_permute_forward(arguments["tokens"], slots, chosen)
    return PERMUTE.run(chosen, arguments)[0]


def bias_rows(bias: Tensor, row_experts: Tensor, dtype: torch.dtype) -> Tensor:
    """Each row's bias from `[E, N]`, and zeros for expert E."""
    return torch.nn.functional.pad(bias.to(dtype), (0, 0, 0, 1)).index_select(0, row_experts)


def sum_routes(
    rows: Tensor, slots: Tensor, is_local: Tensor, ends: Tensor, probs: Tensor | None, backend: str
) -> Tensor:
    """Each token's sum of its rows, outside autograd. It may overwrite the rows past the last group.

    slots, is_local and the weights in probs are `[T, K]`. Without probs, every weight is 1.
    """
    weights = is_local.to(rows.dtype) if probs is None else probs
    chosen = UNPERMUTE.resolve(backend, {"permuted_tokens": rows, "sorted_indices": slots.flatten(), "probs": weights})
    if chosen == "ascendc" and chip_generation(rows.device) in ("A2", "A3"):
        # In CANN's source, the kernel for these chips does not read a row whose weight is zero.
        return _unpermute(chosen, rows, slots.flatten(), weights if probs is None else probs * is_local)
    if not UNPERMUTE.has_kernels_on(chosen):  # The operator promises others a permutation.
        zero_tail_rows(rows, ends)
        return _unpermute(chosen, rows, slots.flatten(), weights)
    # If there are routes to other ranks, the last row is one of them. It is zeroed, and all such routes read it.
    last = rows.shape[0] - 1
    rows[last:].masked_fill_(ends[-1:] <= last, 0)
    return _unpermute(chosen, rows, torch.where(is_local, slots, last).flatten(), weights)


def weigh_rows(rows: Tensor, row_probs: Tensor, backend: str) -> Tensor:
    """`[R, N]` rows times `[R, 1]` weights, in the rows' dtype and outside autograd. It may overwrite the rows."""
    if device_kind(rows.device) != "npu" or rows.dtype in (row_probs.dtype, torch.float32):
        return rows.mul_(row_probs)
    # An NPU multiplies this pair of dtypes through an fp32 copy. A weighted sum of one route each makes none.
    slots = torch.arange(rows.shape[0], dtype=torch.int32, device=rows.device)
    chosen = UNPERMUTE.resolve(backend, {"permuted_tokens": rows, "sorted_indices": slots, "probs": row_probs})
    if chosen in ("torch", "eager"):
        return multiply_into(rows, rows, row_probs)
    return _unpermute(chosen, rows, slots, row_probs)


def _unpermute(chosen: str, rows: Tensor, slots: Tensor, probs: Tensor) -> Tensor:
    if chosen not in OWN_BACKENDS:
        return UNPERMUTE.run(chosen, {"permuted_tokens": rows, "sorted_indices": slots, "probs": probs})
    UNPERMUTE.record(chosen)
    return moe_token_unpermute_forward(rows, slots.view(probs.shape), probs, False, chosen)
