"""Attention beside a sink, on Omni's sparse kernel, which has no sink and stops at the first -1.

A row of zeros follows the keys. Every padding slot of a query lists that row, and so does one more slot. Only that row
has rope features, and the query's are chosen so that its visits together weigh what the sink does. Giving the visits a
logit of 0 and subtracting them afterwards would cancel away real keys whose logits are far below 0.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

import hp_eager
import hp_ops
from hp_eager.checks import argument_check, check_indices, check_integer
from hp_eager.precision import compute_dtype
from hp_omni_compat import _outputs
from hp_omni_compat._library import custom_ops
from hp_omni_compat._outputs import Tensors3, Tensors6, like
from hp_omni_compat._tiles import row_spans

_check_arguments = argument_check(hp_eager.sparse_attention_with_sink)
_KERNEL_ROPE_WIDTH = 64
# Three half-precision terms hold all 24 bits of an fp32 logit.
_TERMS = 3
# A sink is clamped to what the rope inputs can hold, and to this, where fp32 still resolves a logit to 0.001.
_LARGEST_SINK = 1e4
# Below this, float16 could not hold sinks of 128.
_SMALLEST_FLOAT16_SCALE = 2**-8


def npu_sparse_attention_with_scalar_sink(
    query: Tensor, key_value: Tensor, sparse_indices: Tensor, sinks: Tensor, rope_head_dim: int, scale: float
) -> Tensor:
    """`hp_eager.sparse_attention_with_sink` on Omni's sparse attention, or on the shim's after `install()`.

    query is `[B,N,S,D]`, key_value `[B,1,L,D]`, sparse_indices `[B,S,K]` and sinks `[N]`. Returns `[B,S,N,D]` in
    query's dtype. RoPE must already be applied: rope_head_dim, at least 3, only sets the width of the kernel's rope
    inputs, which carry the sink. Omni itself takes half precision, a D of 512 and a rope_head_dim of 64.
    """
    _check_arguments(query=query, key_value=key_value, sparse_indices=sparse_indices, sinks=sinks, scale=scale)
    check_integer("rope_head_dim", rope_head_dim, at_least=_TERMS)
    dtype = torch.promote_types(query.dtype, key_value.dtype)
    reason = scale_refusal(scale, dtype)
    if reason is not None:
        raise ValueError(reason)
    if query.numel() == 0:
        return hp_ops.sparse_attention_with_sink(query, key_value, sparse_indices, sinks, scale, backend="torch")
    check_indices("sparse_indices", sparse_indices, key_value.shape[2])
    arguments = (query.to(dtype), key_value.to(dtype), sparse_indices, sinks, rope_head_dim, scale)
    out: Tensor = _Attention.apply(*arguments)  # type: ignore[no-untyped-call]
    return out.to(query.dtype)


def sparse_attention_with_sink(
    query: Tensor, key_value: Tensor, sparse_indices: Tensor, sinks: Tensor, scale: float
) -> Tensor:
    return npu_sparse_attention_with_scalar_sink(query, key_value, sparse_indices, sinks, _KERNEL_ROPE_WIDTH, scale)


def scale_refusal(scale: float, dtype: torch.dtype) -> str | None:
    if scale <= 0:
        return f"scale must be above 0 for the rope inputs to carry the sink, not {scale}"
    if dtype == torch.float16 and scale < _SMALLEST_FLOAT16_SCALE:
        return f"scale must be at least {_SMALLEST_FLOAT16_SCALE} for float16 to carry the sink, not {scale}"
    return None


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key_value: Tensor, indices: Tensor, sinks: Tensor, rope_width: int, scale: float
    ) -> Tensor:
        (batch, heads, length, width), keys, listed = query.shape, key_value.shape[2], indices.shape[2]
        # With no more rows than indices, the backward takes a shortcut that assumes each row to be listed once.
        rows = max(keys + 1, listed + 2)
        table = pad(key_value[:, 0], (0, 0, 0, rows - keys)).contiguous().view(-1, 1, width)
        key_rope = table.new_zeros(batch, rows, rope_width)
        key_rope[:, keys, :_TERMS] = 1
        # The indices become int32 first, because Ascend fills and pads int64 on its slow AI CPU.
        indices = torch.where((indices < 0) | (indices >= keys), -1, indices).int()
        indices = pad(indices.flatten(0, 1), (0, 1), value=-1)
        on_sink = indices < 0
        indices = indices.masked_fill(on_sink, keys).contiguous()[:, None]

        bound = min(_LARGEST_SINK, torch.finfo(query.dtype).max * scale / 2)
        sinks = sinks.to(compute_dtype(query)).clamp(-bound, bound)
        log_visits = on_sink.sum(1, keepdim=True, dtype=sinks.dtype).log()
        query_rope, encoded = _split((sinks - log_visits) / scale, rope_width, query.dtype)
        query = query.transpose(1, 2).contiguous().view(-1, heads, width)
        inputs = (query, table, query_rope, key_rope.view(-1, 1, rope_width), indices)
        kernel_out, kernel_max, kernel_sum = _forward(*inputs, batch, scale)

        # Exchange the weight of the sink as encoded for that of the true one.
        maximum = torch.maximum(kernel_max, sinks)
        kernel_sum, sink_weight = kernel_sum * (kernel_max - maximum).exp(), (sinks - maximum).exp()
        total = kernel_sum - sink_weight * (encoded * scale + log_visits - sinks).expm1()
        rescale = (kernel_sum / total).to(query.dtype).view(batch, length, heads, 1)
        out: Tensor = kernel_out.view(batch, length, heads, width) * rescale
        ctx.save_for_backward(*inputs, maximum, total, out, sink_weight / total)
        ctx.keys, ctx.scale = keys, scale
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, maximum, total, out, sink_share = ctx.saved_tensors
        batch, _, _, width = out.shape
        d_query, d_key, d_value, _, _, along_row = _backward(
            inputs, d_out.contiguous().flatten(0, 1), out.flatten(0, 1), maximum, total, batch, ctx.scale
        )
        d_key, d_value = (gradient.view(batch, 1, -1, width)[:, :, : ctx.keys] for gradient in (d_key, d_value))
        d_sinks = -(sink_share[0] * along_row).sum(0)
        return d_query.view(out.shape).transpose(1, 2), d_key + d_value, None, d_sinks, None, None


def _split(values: Tensor, width: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """`[T,N]` values as the first terms of `[T,N,width]` in a narrower dtype, and what those terms add up to."""
    # Cutting bits off and not casting back and forth, which a compiler may drop as a no-op.
    kept_bits = 11 if dtype == torch.float16 else 8 if dtype == torch.bfloat16 else 0
    terms, rest = [], values
    for _ in range(_TERMS):
        term = (rest.view(torch.int32) & -(1 << 24 - kept_bits)).view(rest.dtype) if kept_bits else rest
        terms.append(term)
        rest = rest - term
    return pad(torch.stack(terms, -1).to(dtype), (0, width - _TERMS)), values - rest


def _ends(tokens: Tensor, batch: int) -> Tensor:
    """Where each of `batch` sequences of equal length ends."""
    return torch.arange(1, batch + 1, dtype=torch.int32, device=tokens.device) * (len(tokens) // batch)


@torch.library.custom_op("hp_omni::sparse_attention", mutates_args=())
def _forward(
    query: Tensor, table: Tensor, query_rope: Tensor, key_rope: Tensor, indices: Tensor, batch: int, scale: float
) -> Tensors3:
    out, maximum, total = custom_ops().npu_sparse_flash_attention_enhance(
        query, table, table, indices, scale, block_table=None, actual_seq_lengths_query=_ends(query, batch),
        actual_seq_lengths_kv=_ends(table, batch), query_rope=query_rope, key_rope=key_rope, sparse_block_size=1,
        layout_query="TND", layout_kv="TND", sparse_mode=0, attention_mode=2, return_softmax_lse=True,
    )  # fmt: skip
    return out, maximum, total


@torch.library.custom_op("hp_omni::sparse_attention_backward", mutates_args=())
def _backward(
    inputs: list[Tensor], d_out: Tensor, out: Tensor, maximum: Tensor, total: Tensor, batch: int, scale: float
) -> Tensors6:
    """Omni's five gradients, and each head's `d_out . out`."""
    query, table, query_rope, key_rope, indices = inputs
    d_query, d_key, d_value, d_query_rope, d_key_rope = custom_ops().npu_sparse_flash_attention_grad_enhance(
        query, table, table, indices, d_out, out, maximum, total, scale, sparse_block_size=1, query_rope=query_rope,
        key_rope=key_rope, actual_seq_qlen=_ends(query, batch), actual_seq_kvlen=_ends(table, batch), layout="TND",
        sparse_mode=0, attention_mode=2, deterministic=torch.are_deterministic_algorithms_enabled(),
    )  # fmt: skip
    along_row = torch.cat([(d_out[span].to(total.dtype) * out[span]).sum(-1) for span in row_spans(out)])
    return d_query, d_key, d_value, d_query_rope, d_key_rope, along_row


@_backward.register_fake
def _backward_outputs(inputs: list[Tensor], *_: Any) -> tuple[Tensor, ...]:
    query, table, query_rope, key_rope, _indices = inputs
    return *like(query, table, table, query_rope, key_rope), _outputs.wide(query, *query.shape[:2])


_forward.register_fake(lambda query, table, *_: _outputs.attention(query, table, keep=True))
