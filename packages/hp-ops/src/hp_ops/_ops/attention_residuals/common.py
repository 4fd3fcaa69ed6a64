"""What does not depend on the back end."""

import torch
from torch import Tensor


def result_dtype(prefix: Tensor, history: Tensor) -> torch.dtype:
    return torch.promote_types(prefix.dtype, history.dtype)


def only_block(block: Tensor, history: Tensor, projection: Tensor, norm_weight: Tensor) -> Tensor:
    """The result when there is no history. Sums over nothing keep every input in the graph, with a zero gradient."""
    zero = history.sum() + projection[..., :0].sum() + norm_weight[:0].sum()
    return block.to(result_dtype(block, history)) + zero


def query_of(projection: Tensor, norm_weight: Tensor, dtype: torch.dtype) -> Tensor:
    """`[H]`. The two weights act only through this product."""
    return (projection.reshape(-1).to(dtype) * norm_weight).contiguous()


def split_query_gradient(
    d_query: Tensor, projection: Tensor, norm_weight: Tensor, d_projection: Tensor, d_norm_weight: Tensor
) -> None:
    d_projection.copy_(d_query * norm_weight)
    d_norm_weight.copy_(d_query * projection.reshape(-1))
