import torch
from torch import Tensor

from hp_eager._checks import INDEX_DTYPES, check_dtype, check_floating, check_same_device, check_shape
from hp_eager._values import check_permutation, is_readable
from hp_eager.precision import compute_dtype


def moe_token_permute(tokens: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """A copy of each token for each of its routes, sorted by expert and then by token.

    tokens is `[T, H]`; indices, the experts, is `[T, K]` or `[T]`. Returns the `[T * K, H]` rows, and the int32
    `sorted_indices`, whose entry `t * K + k` is the row that holds route k of token t.
    """
    check_moe_token_permute(tokens, indices)
    order = indices.flatten().argsort(stable=True)
    copies = tokens.to(compute_dtype(tokens)).repeat_interleave(indices.shape[1:].numel(), 0)
    return copies[order].to(tokens.dtype), order.argsort().to(torch.int32)


def moe_token_unpermute(permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor | None = None) -> Tensor:
    """The `[T * K, H]` rows back in token order; with probs, `[T, K]`, each token's weighted sum of them, `[T, H]`.

    sorted_indices is what `moe_token_permute` returned. The result has the dtype of the rows.
    """
    check_moe_token_unpermute(permuted_tokens, sorted_indices, probs)
    if is_readable(sorted_indices):
        check_permutation(sorted_indices)
    rows = permuted_tokens.index_select(0, sorted_indices)
    if probs is None:
        return rows
    dtype = compute_dtype(rows, probs)
    return (rows.to(dtype).view(*probs.shape, rows.shape[1]) * probs.to(dtype)[..., None]).sum(1).to(rows.dtype)


def check_moe_token_permute(tokens: Tensor, indices: Tensor) -> None:
    check_floating(tokens=tokens)
    check_shape("tokens", tokens, ["T", "H"])
    check_dtype("indices", indices, INDEX_DTYPES)
    check_shape("indices", indices, [tokens.shape[0]] if indices.dim() == 1 else [tokens.shape[0], "K"])
    if indices.numel() >= 2**31:
        raise ValueError(f"indices must have fewer than 2^31 entries, which int32 numbers, not {indices.numel()}")
    check_same_device(tokens=tokens, indices=indices)


def check_moe_token_unpermute(permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor | None) -> None:
    check_floating(permuted_tokens=permuted_tokens)
    check_shape("permuted_tokens", permuted_tokens, ["T * K", "H"])
    check_dtype("sorted_indices", sorted_indices, INDEX_DTYPES)
    check_shape("sorted_indices", sorted_indices, permuted_tokens.shape[:1])
    if probs is not None:
        check_floating(probs=probs)
        check_shape("probs", probs, ["T", "K"])
        if probs.numel() != sorted_indices.numel():
            raise ValueError(f"probs must have one entry a row, {sorted_indices.numel()}, not {list(probs.shape)}")
    check_same_device(permuted_tokens=permuted_tokens, sorted_indices=sorted_indices, probs=probs)
