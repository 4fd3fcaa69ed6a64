"""The delta rules on one rank's stretch of each row. The ranks exchange states, and never tokens.

A stretch is affine in the state S that enters it, and its gradients are affine in that of the state S' that leaves:

    S'  = M S + E           M is `[K, K]`; E is what leaves if nothing enters
    out = R S + ...         R has a row of K for each token
    dS  = M^T dS' + R^T d_out

The rule itself gives all of these: with values of zero and S = I, its output is R and its final state is M. So every
rank sums up its stretch at once, folds the sums of the ranks before it, and runs the ordinary rule from that state.
Backward does the same from the other end. A packed sample's start, where the decay is total, simply makes M zero.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed import ProcessGroup
from torch.nn import functional

from hp_eager.precision import compute_dtype, without_autocast
from hp_ops._ops.gated_delta_rule import op as gated_op
from hp_ops._ops.kimi_delta_attention import op as kimi_op
from hp_ops._parallel.exchanges import all_gather

# The operator with its options bound. It returns the output and the final state.
_Rule = Callable[..., Any]


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    group: ProcessGroup,
    *,
    scale: float | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    backend: str = "auto",
) -> Tensor:
    """This rank's stretch of what `hp_ops.chunk_gated_delta_rule` gives for the ranks' stretches, joined in rank order.

    The shapes are that operator's. To pack samples, set g to -inf at the first token of each.
    A rank sends `[B, Hv, K, V + K]` values in fp32 in each direction, whatever the length.
    Saves what the operator saves, and one state.
    """
    options: dict[str, Any] = {"scale": scale, "use_qk_l2norm_in_kernel": use_qk_l2norm_in_kernel, "backend": backend}
    return _on_stretch(functools.partial(gated_op.chunk_gated_delta_rule, **options), q, k, v, g, beta, group)


def chunk_kimi_delta_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    group: ProcessGroup,
    *,
    scale: float | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    backend: str = "auto",
) -> Tensor:
    """The same for `hp_ops.chunk_kimi_delta_attention`. Where a packed sample starts, all of g's features are -inf."""
    options: dict[str, Any] = {"scale": scale, "use_qk_l2norm_in_kernel": use_qk_l2norm_in_kernel, "backend": backend}
    return _on_stretch(functools.partial(kimi_op.chunk_kimi_delta_attention, **options), q, k, v, g, beta, group)


def _on_stretch(rule: _Rule, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, group: ProcessGroup) -> Tensor:
    rule = functools.partial(rule, output_final_state=True)
    if v.dim() != 4 or k.dim() != 4:
        raise ValueError(f"k and v must be [B, T, heads, features], not {list(k.shape)} and {list(v.shape)}")
    with torch.no_grad():
        keys, values = k.shape[3], v.shape[3]
        first = functional.pad(_identity(q, k, v, g, beta), (values, 0))
        summary = rule(q, k, functional.pad(v, (0, keys)), g, beta, initial_state=first)[1]
        entering = _fold(all_gather(summary[None], 0, group), range(group.rank()))
    out, leaving = rule(q, k, v, g, beta, initial_state=entering)
    result: Tensor = _PassBack.apply(out, leaving, q, k, g, beta, rule, group)  # type: ignore[no-untyped-call]
    return result


def _identity(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    """`[B, Hv, K, K]`, in the dtype of a state."""
    identity = torch.eye(k.shape[3], dtype=compute_dtype(q, k, v, g, beta), device=k.device)
    return identity.expand(v.shape[0], v.shape[2], -1, -1)


def _fold(summaries: Tensor, ranks: Sequence[int]) -> Tensor:
    """What zero becomes under `x -> M x + E` of each of these ranks in turn. `summaries[rank]` is `[E | M]`."""
    keys = summaries.shape[-2]
    offsets, matrices = summaries[..., :-keys], summaries[..., -keys:]
    state = offsets.new_zeros(offsets.shape[1:])
    with without_autocast(state):
        for rank in ranks:
            state = matrices[rank] @ state + offsets[rank]
    return state


class _PassBack(torch.autograd.Function):
    """Returns the output as it is. In backward it gives the leaving state the gradient that the later ranks owe it."""

    @staticmethod
    def forward(
        ctx: Any, out: Tensor, leaving: Tensor, q: Tensor, k: Tensor, g: Tensor, beta: Tensor,
        rule: _Rule, group: ProcessGroup,
    ) -> Tensor:  # fmt: skip
        ctx.rule, ctx.group, ctx.state_dtype = rule, group, leaving.dtype
        ctx.save_for_backward(q, k, g, beta)
        return out.detach()  # An input returned as it is would become a view, which nobody could change in place.

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, g, beta = ctx.saved_tensors
        # R is as large as the output, so it is computed again and not kept.
        zeros = k.new_zeros(*beta.shape, k.shape[3])
        identity = _identity(q, k, zeros, g, beta).to(ctx.state_dtype)
        reads, matrix = ctx.rule(q, k, zeros, g, beta, initial_state=identity)
        del zeros
        dtype = ctx.state_dtype if d_out.dtype == torch.float16 else d_out.dtype  # A sum over tokens may overflow fp16.
        with without_autocast(d_out):
            own = reads.to(dtype).permute(0, 2, 3, 1) @ d_out.to(dtype).transpose(1, 2)
        summary = torch.cat([own.to(matrix.dtype), matrix.mT], -1)
        later = range(ctx.group.size() - 1, ctx.group.rank(), -1)
        return d_out, _fold(all_gather(summary[None], 0, ctx.group), later), *[None] * 6
