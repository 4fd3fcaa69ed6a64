"""Losses that take only some positions at a time: HyperParallel's builds the logits so, and ms-swift's the softmax."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hp_census._errors import CensusError
from hp_census._setup.structure import unwrapped


def chunk_loss(model: Any, positions: int) -> None:
    replace_loss(model, lambda hidden, weight: _ChunkedLoss.apply(hidden, weight, positions))  # type: ignore[no-untyped-call]


def replace_loss(model: Any, loss: Callable[[Tensor, Tensor], Any]) -> None:
    """Make the output head return `loss` of its input and its weight, and the model's loss function pass that on."""
    head = model.get_output_embeddings() if hasattr(model, "loss_function") else None
    if not isinstance(head, nn.Linear):
        raise CensusError(f"--loss-chunk needs a language model with a linear output head, not {type(model).__name__}")
    vars(head)["forward"] = lambda hidden: loss(hidden, head.weight)
    unwrapped(model).loss_function = lambda logits, *args, **kwargs: logits


class _ChunkedLoss(torch.autograd.Function):
    """The forward finishes the gradients of the `[B, S, H]` hidden states and of the head, and saves only those."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, positions: int) -> Tensor:
        loss, grad_hidden = hidden.new_zeros((), dtype=torch.float32), torch.empty_like(hidden)
        grad_weight = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        for part, grad_part in zip(hidden.split(positions, 1), grad_hidden.split(positions, 1), strict=True):
            with torch.enable_grad():
                leaves = [part.detach().requires_grad_(), weight.detach().requires_grad_(grad_weight is not None)]
                labels = torch.empty(part.shape[:-1].numel(), dtype=torch.long)
                part_loss = nn.functional.cross_entropy(nn.functional.linear(*leaves).flatten(0, 1).float(), labels)
            gradients = torch.autograd.grad(part_loss, [leaf for leaf in leaves if leaf.requires_grad])
            loss += part_loss
            grad_part.copy_(gradients[0])
            if grad_weight is not None:
                grad_weight += gradients[1]
            del gradients
        ctx.save_for_backward(grad_hidden, grad_weight)
        return loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if saved is None else saved * scale for saved in ctx.saved_tensors), None


def chunked_cross_entropy(logits: Tensor, tokens: int) -> Tensor:
    """Of `[T, V]` logits, which are all that it saves."""
    loss: Tensor = _ChunkedSoftmax.apply(logits, tokens)  # type: ignore[no-untyped-call]
    return loss


class _ChunkedSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, tokens: int) -> Tensor:
        ctx.tokens = tokens
        ctx.save_for_backward(logits)
        return torch.stack([part.log_softmax(-1).sum() for part in logits.split(tokens)]).sum()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor, None]:
        (logits,) = ctx.saved_tensors
        grad_logits = torch.empty_like(logits)
        for part, grad_part in zip(logits.split(ctx.tokens), grad_logits.split(ctx.tokens), strict=True):
            with torch.enable_grad():
                leaf = part.detach().requires_grad_()
                loss = nn.functional.cross_entropy(leaf, torch.empty(len(part), dtype=torch.long))
            (gradient,) = torch.autograd.grad(loss, leaf)  # It lives on through the next chunk.
            grad_part.copy_(gradient)
        return grad_logits, None
