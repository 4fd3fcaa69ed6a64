"""Latent attention in its absorbed form: the heads share the latent as key and value, and it is never expanded."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import hp_ops
from hp_modules._budget.attention import keepable
from hp_modules._core.guards import are_plain, can_skip_call
from hp_ops.layers import listed_key_cost


def can_absorb(layer: Any) -> bool:
    """Whether expanding the latent is a product with `kv_b_proj.weight` and nothing more."""
    projection = layer.kv_b_proj
    return (
        can_skip_call(projection, nn.Linear)
        and projection.bias is None
        and are_plain(projection.weight)
        and layer.num_key_value_groups == 1
    )


def is_quicker(layer: Any, query: Tensor, keys: int, listed: int, trains: bool) -> bool:
    """Whether this form, with its gathers, costs no more than dense attention over the expanded keys does."""
    _, heads, queries, _ = query.shape
    projection = heads * layer.kv_lora_rank * (layer.qk_nope_head_dim + layer.v_head_dim)
    dense = keys * (projection + queries * heads * (layer.qk_head_dim + layer.v_head_dim))
    forward, backward = listed_key_cost(query.device, heads, layer.kv_lora_rank + layer.qk_rope_head_dim)
    if trains:  # The forward runs twice.
        return bool(queries * (4 * projection + listed * (2 * forward + backward)) <= 3 * dense)
    return bool(queries * (projection + listed * forward) <= dense)


def attend(
    layer: Any, query: Tensor, latent: Tensor, rotary_key: Tensor, indices: Tensor, scale: float, is_plain: bool,
    backend: str,
) -> Tensor:  # fmt: skip
    """query is `[B,N,S,D]`, latent `[B,1,L,R]`, rotary_key `[B,1,L,P]` and indices `[B,S,K]`. Returns `[B,S,N,V]`.

    In a plain batch the queries are the last tokens, and each lists as many of those up to itself as fit.
    """
    weight, key_value = layer.kv_b_proj.weight, torch.cat((latent, rotary_key), 3)
    arguments = (query, key_value, weight, indices, layer.qk_nope_head_dim, scale, is_plain, backend)
    if not torch.is_grad_enabled():
        return _attend(*arguments)
    # The absorbed query and result are wider than the expanded keys and values, so saving them would cost memory.
    out: Tensor = checkpoint(_attend, *arguments, use_reentrant=False, preserve_rng_state=False)
    return out


def _attend(
    query: Tensor, key_value: Tensor, weight: Tensor, indices: Tensor, unrotated: int, scale: float, is_plain: bool,
    backend: str,
) -> Tensor:  # fmt: skip
    heads, rank = query.shape[1], weight.shape[1]
    query, per_head = query.transpose(1, 2), weight.unflatten(0, (heads, -1))
    absorbed = torch.einsum("bsnd,ndr->bsnr", query[..., :unrotated], per_head[:, :unrotated])
    absorbed = torch.cat((absorbed, query[..., unrotated:].to(absorbed.dtype)), 3)
    attended = keepable(hp_ops.sparse_attention_with_sink)(
        absorbed.transpose(1, 2), key_value.to(absorbed.dtype), indices, None, scale,
        compress_ratio=1 if is_plain else 0, query_offset=key_value.shape[2] - query.shape[1] if is_plain else 0,
        full_lists=is_plain, value_width=rank, backend=backend,
    )  # fmt: skip
    return torch.einsum("bsnr,nvr->bsnv", attended, per_head[:, unrotated:])
