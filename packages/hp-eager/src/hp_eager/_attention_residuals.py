import torch
from torch import Tensor

from hp_eager._checks import check_flag, check_floating, check_number, check_same_device, check_shape
from hp_eager.precision import compute_dtype


def block_attention_residuals(
    prefix: Tensor,
    history: Tensor,
    projection: Tensor,
    norm_weight: Tensor,
    *,
    norm_eps: float,
    normalize_values: bool = False,
) -> Tensor:
    """Mix each token's N finished blocks and its running one, by a softmax over how each meets a learned query.

    prefix is `[T, H]`; history is `[T, N, H]`; projection is `[H]` or `[1, H]`; norm_weight is `[H]`. Scores come
    from the RMS-normalised blocks. What is mixed is the raw blocks, or with `normalize_values` the normalised ones
    (without norm_weight). Returns `[T, H]` in the promoted dtype of prefix and history.
    """
    check_block_attention_residuals(prefix, history, projection, norm_weight, norm_eps, normalize_values)
    dtype = compute_dtype(prefix, history, projection, norm_weight)
    blocks = torch.cat([history.to(dtype), prefix.to(dtype)[:, None]], 1)
    normed = blocks * torch.rsqrt(blocks.square().mean(-1, keepdim=True) + norm_eps)
    scores = (normed * (norm_weight.to(dtype) * projection.to(dtype))).sum(-1, keepdim=True)
    out = (scores.softmax(1) * (normed if normalize_values else blocks)).sum(1)
    return out.to(torch.promote_types(prefix.dtype, history.dtype))


def check_block_attention_residuals(
    prefix: Tensor, history: Tensor, projection: Tensor, norm_weight: Tensor, norm_eps: float, normalize_values: bool
) -> None:
    check_floating(prefix=prefix, history=history, projection=projection, norm_weight=norm_weight)
    check_shape("prefix", prefix, ["T", "H"])
    tokens, width = prefix.shape
    check_shape("history", history, [tokens, "N", width])
    check_shape("projection", projection, [1, width] if projection.dim() > 1 else [width])
    check_shape("norm_weight", norm_weight, [width])
    check_same_device(prefix=prefix, history=history, projection=projection, norm_weight=norm_weight)
    check_number("norm_eps", norm_eps, at_least=0)
    check_flag("normalize_values", normalize_values)
