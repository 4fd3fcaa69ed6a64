"""A few tokens at a time are widened into one reused buffer; every sum over it is then a matrix product."""

from collections.abc import Iterator

import torch
from torch import Tensor

from hp_ops._core.tiling import rows_per_span, spans
from hp_ops._ops.attention_residuals.common import query_of, split_query_gradient


def _tiles(prefix: Tensor, history: Tensor, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
    """Spans of tokens, each with its `[tokens, N + 1, H]` blocks, which the caller may overwrite."""
    tokens, count, width = history.shape
    size = min(rows_per_span(prefix, (count + 1) * width), tokens)
    buffer = prefix.new_empty(size, count + 1, width, dtype=dtype)
    for span in spans(tokens, size):
        blocks = buffer[: span.stop - span.start]
        blocks[:, 0], blocks[:, 1:] = prefix[span], history[span]
        yield span, blocks


def attention_residuals_forward(
    prefix: Tensor,
    history: Tensor,
    projection: Tensor,
    norm_weight: Tensor,
    norm_eps: float,
    normalize_values: bool,
    out: Tensor,
    rstd: Tensor,
    scores: Tensor,
) -> None:
    query = query_of(projection, norm_weight, rstd.dtype)
    for span, blocks in _tiles(prefix, history, rstd.dtype):
        inverse = torch.linalg.vector_norm(blocks, dim=-1).square_().div_(len(query)).add_(norm_eps).rsqrt_()
        score = (blocks @ query).mul_(inverse)
        shares = score.softmax(1).mul_(inverse) if normalize_values else score.softmax(1)
        out[span] = torch.bmm(shares[:, None], blocks)[:, 0]
        rstd[:, span], scores[:, span] = inverse.T, score.T


def attention_residuals_backward(
    d_out: Tensor,
    prefix: Tensor,
    history: Tensor,
    projection: Tensor,
    norm_weight: Tensor,
    out: Tensor,
    rstd: Tensor,
    scores: Tensor,
    normalize_values: bool,
    history_trains: bool,
    query_trains: bool,
    d_prefix: Tensor,
    d_history: Tensor | None,
    d_projection: Tensor | None,
    d_norm_weight: Tensor | None,
) -> None:
    """A block's gradient is a weighted sum of three vectors: d_out, the query, and the block itself."""
    query = query_of(projection, norm_weight, rstd.dtype)
    d_query, width = torch.zeros_like(query), len(query)
    probabilities = scores.T.softmax(1)
    for span, blocks in _tiles(prefix, history, rstd.dtype):
        inverse, probability = rstd[:, span].T, probabilities[span]
        directions = blocks.new_empty(len(blocks), 2, width)
        directions[:, 0], directions[:, 1] = d_out[span], query
        of_d_out = probability * inverse if normalize_values else probability
        pull = torch.bmm(directions[:, :1], blocks.mT)[:, 0].mul_(of_d_out)
        d_score = torch.addcmul(pull, probability, pull.sum(1, keepdim=True), value=-1)
        of_query, of_block = d_score * inverse, d_score * scores[:, span].T
        if normalize_values:
            of_block += pull
        if query_trains:
            d_query += of_query.flatten() @ blocks.flatten(0, 1)
        blocks.mul_(of_block.mul_(inverse.square()).div_(-width)[:, :, None])
        blocks.baddbmm_(torch.stack([of_d_out, of_query], -1), directions)
        d_prefix[span] = blocks[:, 0]
        if d_history is not None:
            d_history[span] = blocks[:, 1:]
    if d_projection is not None and d_norm_weight is not None:
        split_query_gradient(d_query, projection, norm_weight, d_projection, d_norm_weight)
