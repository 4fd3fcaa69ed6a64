import torch
from torch import Tensor

from hp_eager._checks import check_floating, check_number, check_same_device, check_shape
from hp_eager._grouped_matmul import grouped_matmul
from hp_eager._moe_routing import check_moe_token_permute, moe_token_permute, moe_token_unpermute
from hp_eager._swiglu import swiglu
from hp_eager.precision import autocast_operand


def moe_experts(
    tokens: Tensor, indices: Tensor, probs: Tensor, gate_up_weight: Tensor, down_weight: Tensor, *,
    limit: float | None = None,
) -> Tensor:  # fmt: skip
    """Send each token through its K experts, which are SwiGLU MLPs, and add up their results weighted by probs.

    tokens is `[T, H]`, indices and probs `[T, K]`, gate_up_weight `[E, 2I, H]` and down_weight `[E, H, I]`. An index
    of E or more is a route to another rank's expert, and adds nothing. Returns `[T, H]` in the dtype of tokens.
    """
    check_moe_experts(tokens, indices, probs, gate_up_weight, down_weight, limit)
    sizes = (indices.reshape(-1, 1) == torch.arange(len(down_weight), device=indices.device)).sum(0)
    rows, sorted_indices = moe_token_permute(autocast_operand(tokens), indices)
    product = swiglu(grouped_matmul(rows, gate_up_weight.mT, sizes), limit=limit)
    return moe_token_unpermute(grouped_matmul(product, down_weight.mT, sizes), sorted_indices, probs).to(tokens.dtype)


def check_moe_experts(
    tokens: Tensor, indices: Tensor, probs: Tensor, gate_up_weight: Tensor, down_weight: Tensor, limit: float | None
) -> None:
    check_moe_token_permute(tokens, indices)
    check_floating(probs=probs, gate_up_weight=gate_up_weight, down_weight=down_weight)
    check_shape("indices", indices, ["T", "K"])
    check_shape("probs", probs, indices.shape)
    check_shape("down_weight", down_weight, ["E", tokens.shape[1], "I"])
    check_shape("gate_up_weight", gate_up_weight, [down_weight.shape[0], 2 * down_weight.shape[2], tokens.shape[1]])
    check_same_device(tokens=tokens, probs=probs, gate_up_weight=gate_up_weight, down_weight=down_weight)
    if limit is not None:
        check_number("limit", limit, above=0)
