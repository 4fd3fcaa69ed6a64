"""Latent attention in its absorbed form: the heads share the latent as key and value, and it is never expanded."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import hp_ops
from hp_eager.precision import autocast_operand
from hp_modules._budget.attention import keepable
from hp_modules._core.guards import are_plain, can_skip_call
from hp_ops.layers import listed_key_cost

_LARGE_MASK_BYTES = 2**31


def can_absorb(layer: Any, expand_kv: object) -> bool:
    """Whether expanding the latent is a product with `kv_b_proj.weight` and nothing more.

    `expand_kv` is the tested method that does so, or None for a layer without a latent.
    """
    if expand_kv is None or type(layer).expand_kv is not expand_kv or "expand_kv" in layer.__dict__:
        return False
    projection = layer.kv_b_proj
    return (
        can_skip_call(projection, nn.Linear)
        and projection.bias is None
        and are_plain(projection.weight)
        and layer.num_key_value_groups == 1
    )


def is_quicker(
    layer: Any, query: Tensor, latent: Tensor, indices: Tensor, sinks: Tensor | None, scale: float, is_plain: bool,
    backend: str, is_causal: bool,
) -> bool:  # fmt: skip
    """Whether `attend`, with its gathers, costs no more than dense attention over the expanded keys does.

    `is_causal` says that dense attention would be told to skip the keys above the diagonal. That gain
    does not count once its mask is large, because memory then matters more.
    """
    (_, heads, queries, _), keys, listed = query.shape, latent.shape[2], indices.shape[2]
    projection: int = heads * layer.kv_lora_rank * (layer.qk_nope_head_dim + layer.v_head_dim)
    dense: int = keys * (projection + queries * heads * (layer.qk_head_dim + layer.v_head_dim))
    width, dtype = layer.kv_lora_rank + layer.qk_rope_head_dim, autocast_operand(query.new_empty(0)).dtype
    # These stand for the absorbed operands, which are costly to make.
    rows, table = (each[:, :1, :1, :1].to(dtype).expand(*each.shape[:3], width) for each in (query, latent))
    options = _options(layer.kv_lora_rank, is_plain, backend)
    skips_half = is_causal and len(query) * queries * keys <= _LARGE_MASK_BYTES
    forward, backward = listed_key_cost(rows, table, indices, sinks, scale, against_causal=skips_half, **options)
    if layer.training or query.requires_grad or latent.requires_grad:  # The forward runs twice.
        return queries * (4 * projection + listed * (2 * forward + backward)) <= 3 * dense
    return queries * (projection + listed * forward) <= dense


def attend(
    layer: Any, query: Tensor, latent: Tensor, rotary_key: Tensor, indices: Tensor, sinks: Tensor | None,
    scale: float, is_plain: bool, backend: str,
) -> Tensor:  # fmt: skip
    """query is `[B,N,S,D]`, latent `[B,1,L,R]`, rotary_key `[B,1,L,P]` and indices `[B,S,K]`. Returns `[B,S,N,V]`.

    In a plain batch the queries are the last tokens, and each lists as many of those up to itself as fit.
    """
    weight, key_value = layer.kv_b_proj.weight, torch.cat((latent, rotary_key), 3)
    arguments = (query, key_value, weight, indices, sinks, layer.qk_nope_head_dim, scale, is_plain, backend)
    if not torch.is_grad_enabled():
        return _attend(*arguments)
    # The absorbed query and result are wider than the expanded keys and values, so saving them would cost memory.
    out: Tensor = checkpoint(_attend, *arguments, use_reentrant=False, preserve_rng_state=False)
    return out


def _attend(
    query: Tensor, key_value: Tensor, weight: Tensor, indices: Tensor, sinks: Tensor | None, unrotated: int,
    scale: float, is_plain: bool, backend: str,
) -> Tensor:  # fmt: skip
    heads, rank = query.shape[1], weight.shape[1]
    query, per_head = query.transpose(1, 2), weight.unflatten(0, (heads, -1))
    absorbed = torch.einsum("bsnd,ndr->bsnr", query[..., :unrotated], per_head[:, :unrotated])
    absorbed = torch.cat((absorbed, query[..., unrotated:].to(absorbed.dtype)), 3)
    attended = keepable(hp_ops.sparse_attention_with_sink)(
        absorbed.transpose(1, 2), key_value.to(absorbed.dtype), indices, sinks, scale,
        query_offset=key_value.shape[2] - query.shape[1] if is_plain else 0, **_options(rank, is_plain, backend),
    )  # fmt: skip
    return torch.einsum("bsnr,nvr->bsnv", attended, per_head[:, unrotated:])


def _options(rank: int, is_plain: bool, backend: str) -> dict[str, Any]:
    return {"compress_ratio": 1 if is_plain else 0, "full_lists": is_plain, "value_width": rank, "backend": backend}
