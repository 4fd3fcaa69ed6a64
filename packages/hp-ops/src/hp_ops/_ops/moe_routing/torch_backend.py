"""Every pass gathers, so no sum depends on the order in which a device's threads arrive."""

import torch
from torch import Tensor

from hp_eager.checks import check_permutation
from hp_eager.precision import compute_dtype
from hp_ops._core.simulation import is_dry_run
from hp_ops._core.tiling import row_spans, rows_per_span, spans
from hp_ops._ops.moe_routing.slots import inverted


def _collect(rows: Tensor, slots: Tensor, probs: Tensor | None, out: Tensor) -> None:
    dtype, routes = compute_dtype(rows, probs), slots.shape[1]
    for span in spans(slots.shape[0], rows_per_span(rows, routes * rows.shape[1])):
        picked = rows.index_select(0, slots[span].flatten()).to(dtype).unflatten(0, (-1, routes))
        out[span] = (picked if probs is None else picked.mul_(probs[span, :, None])).sum(1)


def moe_token_permute_forward(tokens: Tensor, slots: Tensor, rows: Tensor) -> None:
    torch.index_select(tokens, 0, inverted(slots, torch.int32) // slots.shape[1], out=rows)


def moe_token_permute_backward(d_rows: Tensor, slots: Tensor, d_tokens: Tensor) -> None:
    _collect(d_rows, slots, None, d_tokens)


def moe_token_unpermute_forward(rows: Tensor, slots: Tensor, probs: Tensor | None, check: bool, out: Tensor) -> None:
    if check and slots.device.type == "cpu" and not is_dry_run():  # reading a device's values would stall it
        check_permutation(slots)
    if probs is None:
        torch.index_select(rows, 0, slots.flatten(), out=out)
    else:
        _collect(rows, slots, probs, out)


def moe_token_unpermute_backward(
    d_out: Tensor, slots: Tensor, probs: Tensor | None, rows: Tensor | None, d_rows: Tensor, d_probs: Tensor | None
) -> None:
    if probs is None:
        moe_token_permute_forward(d_out, slots, d_rows)
        return
    dtype, routes = compute_dtype(d_out, probs), inverted(slots, torch.int32)
    tokens, weights = routes // slots.shape[1], probs.flatten().index_select(0, routes).to(dtype)
    dots = torch.empty_like(weights)
    for span in row_spans(d_rows):
        picked = d_out.index_select(0, tokens[span]).to(dtype)
        if rows is not None:
            torch.sum(picked * rows[span], -1, out=dots[span])
        d_rows[span] = picked.mul_(weights[span, None])
    if d_probs is not None:
        d_probs.view(-1).copy_(dots.index_select(0, slots.flatten()))
