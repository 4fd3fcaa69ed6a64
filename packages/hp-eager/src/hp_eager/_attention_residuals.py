import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from hp_eager._checks import check_flag, check_floating, check_number, check_same_device, check_shape
from hp_eager.precision import compute_dtype


def block_attention_residuals(
    prefix: Tensor,
    history: Tensor | Sequence[Tensor],
    projection: Tensor,
    norm_weight: Tensor,
    *,
    norm_eps: float,
    normalize_values: bool = False,
) -> Tensor:
    """Mix each token's N finished blocks and its running one, by a softmax over how each meets a learned query.

    prefix is `[T, H]`; history is `[T, N, H]`, or a sequence of N blocks `[T, H]`; projection is `[H]` or `[1, H]`;
    norm_weight is `[H]`. Scores come from the RMS-normalised blocks. What is mixed is the raw blocks, or with
    `normalize_values` the normalised ones (without norm_weight). Returns `[T, H]` in the promoted dtype of the blocks.
    """
    check_block_attention_residuals(prefix, history, projection, norm_weight, norm_eps, normalize_values)
    parts = [history] if isinstance(history, Tensor) else [block[:, None] for block in history]
    dtype = compute_dtype(prefix, *parts, projection, norm_weight)
    blocks = torch.cat([part.to(dtype) for part in (*parts, prefix[:, None])], 1)
    normed = blocks * torch.rsqrt(blocks.square().mean(-1, keepdim=True) + norm_eps)
    scores = (normed * (norm_weight.to(dtype) * projection.to(dtype))).sum(-1, keepdim=True)
    out = (scores.softmax(1) * (normed if normalize_values else blocks)).sum(1)
    return out.to(functools.reduce(torch.promote_types, [part.dtype for part in parts], prefix.dtype))


def check_block_attention_residuals(
    prefix: Tensor,
    history: Tensor | Sequence[Tensor],
    projection: Tensor,
    norm_weight: Tensor,
    norm_eps: float,
    normalize_values: bool,
) -> None:
    if isinstance(history, Tensor):
        parts = {"history": history}
    elif isinstance(history, Sequence):
        parts = {f"history[{index}]": block for index, block in enumerate(history)}
    else:
        raise TypeError(f"history must be a tensor or a sequence of them, not {type(history).__name__}")
    check_floating(prefix=prefix, **parts, projection=projection, norm_weight=norm_weight)
    check_shape("prefix", prefix, ["T", "H"])
    tokens, width = prefix.shape
    for name, part in parts.items():
        check_shape(name, part, [tokens, "N", width] if isinstance(history, Tensor) else [tokens, width])
    check_shape("projection", projection, [1, width] if projection.dim() > 1 else [width])
    check_shape("norm_weight", norm_weight, [width])
    check_same_device(prefix=prefix, **parts, projection=projection, norm_weight=norm_weight)
    check_number("norm_eps", norm_eps, at_least=0)
    check_flag("normalize_values", normalize_values)
