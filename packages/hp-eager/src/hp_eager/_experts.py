import torch
from torch import Tensor

from hp_eager._checks import check_floating, check_same_device, check_shape
from hp_eager._grouped_matmul import grouped_matmul
from hp_eager._moe_routing import check_moe_token_permute, moe_token_permute, moe_token_unpermute
from hp_eager._swiglu import check_gating, swiglu
from hp_eager.precision import autocast_operand, compute_dtype


def moe_experts(
    tokens: Tensor, indices: Tensor, probs: Tensor, gate_up_weight: Tensor, down_weight: Tensor, *,
    gate_up_bias: Tensor | None = None, down_bias: Tensor | None = None, limit: float | None = None,
    activation: str = "silu", alpha: float = 1, up_offset: float = 0, interleaved: bool = False,
) -> Tensor:  # fmt: skip
    """Send each token through its K experts, which are gated MLPs, and add up their results weighted by probs.

    tokens is `[T, H]`, indices and probs `[T, K]`, gate_up_weight `[E, 2I, H]` and down_weight `[E, H, I]`. The biases
    are `[E, 2I]` and `[E, H]`, and the keywords after them are `swiglu`'s. An index of E or more is a route to another
    rank's expert, and adds nothing. Returns `[T, H]` in the dtype of tokens.
    """
    check_moe_experts(
        tokens, indices, probs, gate_up_weight, down_weight, gate_up_bias, down_bias, limit, activation, alpha,
        up_offset, interleaved,
    )  # fmt: skip
    experts = len(down_weight)
    sizes = (indices.reshape(-1, 1) == torch.arange(experts, device=indices.device)).sum(0)

    def project(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        out = grouped_matmul(rows, weight.mT, sizes)
        if bias is None:
            return out
        padded = torch.nn.functional.pad(bias.to(compute_dtype(out)), (0, 0, 0, 1))
        return (out + padded[indices.flatten().sort().values.clamp(max=experts)]).to(out.dtype)

    rows, sorted_indices = moe_token_permute(autocast_operand(tokens), indices)
    product = swiglu(
        project(rows, gate_up_weight, gate_up_bias), limit=limit, activation=activation, alpha=alpha,
        up_offset=up_offset, interleaved=interleaved,
    )  # fmt: skip
    return moe_token_unpermute(project(product, down_weight, down_bias), sorted_indices, probs).to(tokens.dtype)


def check_moe_experts(
    tokens: Tensor, indices: Tensor, probs: Tensor, gate_up_weight: Tensor, down_weight: Tensor,
    gate_up_bias: Tensor | None, down_bias: Tensor | None, limit: float | None, activation: str, alpha: float,
    up_offset: float, interleaved: bool,
) -> None:  # fmt: skip
    check_moe_token_permute(tokens, indices)
    check_floating(probs=probs, gate_up_weight=gate_up_weight, down_weight=down_weight)
    check_shape("indices", indices, ["T", "K"])
    check_shape("probs", probs, indices.shape)
    check_shape("down_weight", down_weight, ["E", tokens.shape[1], "I"])
    if down_weight.shape[0] == 0:
        raise ValueError("down_weight must hold at least one expert")
    check_shape("gate_up_weight", gate_up_weight, [down_weight.shape[0], 2 * down_weight.shape[2], tokens.shape[1]])
    check_same_device(tokens=tokens, probs=probs, gate_up_weight=gate_up_weight, down_weight=down_weight)
    for name, bias, weight in (("gate_up_bias", gate_up_bias, gate_up_weight), ("down_bias", down_bias, down_weight)):
        if bias is not None:
            check_floating(**{name: bias})
            check_shape(name, bias, weight.shape[:2])
            check_same_device(tokens=tokens, **{name: bias})
    check_gating(limit, activation, alpha, up_offset, interleaved)
