"""A stand-in for TRL's chunked heads. It computes nothing, and has their buffers, products and memory traffic.

They project a tile of tokens and classes at a time, and do so again in the backward. On a GPU one kernel works on the
tile in place. Elsewhere plain torch does, through fp32 temporaries of the tile's size.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_TOKENS, _CLASSES = 4096, 32768
_STATISTICS = 12  # The running sums and maxima of a token, in fp32.


class Sweep(NamedTuple):
    """What plain torch does with each tile, in one walk over the vocabulary."""

    temporaries: int  # The most that are alive together.
    masks: int  # Of booleans, beside them.
    kernels: int  # Its traffic, as a number of kernels that each read and write one tile.


class Work(NamedTuple):
    forward: Sequence[Sweep]
    backward: Sweep
    has_fp32_logits: bool = False


_LOG_PROBS_BACKWARD = Sweep(7, 1, 13)
# These are the counts at its default, the reverse KL divergence.
DIVERGENCE = Work((Sweep(11, 0, 30), Sweep(10, 0, 42)), Sweep(12, 0, 40), has_fp32_logits=True)


def log_probs_work(logged: Sequence[str]) -> Work:
    if "is_top1" in logged:
        return Work([Sweep(4, 2, 12)], _LOG_PROBS_BACKWARD)
    return Work([Sweep(4, 1, 10) if "entropy" in logged else Sweep(3, 1, 8)], _LOG_PROBS_BACKWARD)


class ChunkedHead(torch.autograd.Function):
    """`operands` are hidden states `[N, H]` and a weight `[V, H]`, and then a teacher's. The result is `[N]`."""

    @staticmethod
    def forward(ctx: Any, work: Work, has_kernels: bool, *operands: Tensor) -> Tensor:
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else operands[0].dtype
        ctx.work, ctx.has_kernels, ctx.dtype = work, has_kernels, dtype
        statistics = torch.empty(_STATISTICS, len(operands[0]), dtype=torch.float32)
        for sweep in work.forward:
            for tile, _, _ in _projected(ctx, operands):
                _run(sweep, tile, has_kernels)
            del tile
        ctx.save_for_backward(*operands)
        return statistics[0].clone()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        operands = ctx.saved_tensors
        sums = [
            torch.zeros_like(operand, dtype=torch.float32) if is_needed else None
            for operand, is_needed in zip(operands, ctx.needs_input_grad[2:], strict=True)
        ]
        for tile, rows, classes in _projected(ctx, operands):
            weight = operands[1][classes].to(ctx.dtype)
            _run(ctx.work.backward, tile, ctx.has_kernels)
            if sums[0] is not None:
                _add_product(sums[0][rows], tile.to(ctx.dtype), weight, ctx.has_kernels)
            if sums[1] is not None:
                _add_product(sums[1][classes], tile.to(ctx.dtype).t(), operands[0][rows].to(ctx.dtype), ctx.has_kernels)
            del weight
        gradients = (None if each is None else each.to(like.dtype) for each, like in zip(sums, operands, strict=True))
        return None, None, *gradients


def _projected(ctx: Any, operands: Sequence[Tensor]) -> Iterator[tuple[Tensor, slice, slice]]:
    """Yields the first model's logits of each tile, with its tokens and classes. A buffer is never narrower."""
    models = list(zip(operands[::2], operands[1::2], strict=True))
    tokens, vocabulary = len(operands[0]), len(operands[1])
    is_wide = ctx.work.has_fp32_logits
    buffers = [
        torch.empty(min(tokens, _TOKENS), _CLASSES, dtype=torch.float32 if is_wide else ctx.dtype) for _ in models
    ]
    dtype = torch.float32 if is_wide and not ctx.has_kernels else ctx.dtype
    for first_token in range(0, tokens, _TOKENS):
        rows = slice(first_token, min(first_token + _TOKENS, tokens))
        inputs = [hidden[rows].to(ctx.dtype) for hidden, _ in models]
        for first_class in range(0, vocabulary, _CLASSES):
            classes = slice(first_class, min(first_class + _CLASSES, vocabulary))
            shape = rows.stop - rows.start, classes.stop - classes.start
            for buffer, hidden, (_, weight) in zip(buffers, inputs, models, strict=True):
                logits = buffer.view(dtype)[: shape[0], : shape[1]]
                torch.mm(hidden.to(dtype), weight[classes].to(ctx.dtype).to(dtype).t(), out=logits)
            yield buffers[0][: shape[0], : shape[1]], rows, classes


def _run(sweep: Sweep, tile: Tensor, has_kernels: bool) -> None:
    if has_kernels:
        tile.exp_()
        return
    alive = [torch.empty(tile.shape, dtype=torch.bool) for _ in range(sweep.masks)]
    alive.append(tile.to(torch.float32, copy=True))
    for _ in range(sweep.temporaries - 1):
        alive.append(alive[-1].exp())
    for _ in range(sweep.kernels - sweep.temporaries):
        alive[-1].exp_()


def _add_product(total: Tensor, left: Tensor, right: Tensor, has_kernels: bool) -> None:
    """Only a GPU can add a product of half-precision factors to an fp32 sum."""
    if has_kernels:
        narrow = total.view(left.dtype)[:, : total.shape[1]]
        narrow.addmm_(left, right)
    else:
        total.addmm_(left.float(), right.float())
