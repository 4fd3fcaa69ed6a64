"""Latent attention in its absorbed form: the heads share the latent as key and value, and it is never expanded."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import hp_ops
from hp_modules._core.guards import are_plain, can_skip_call


def can_absorb(layer: Any) -> bool:
    """Whether expanding the latent is a product with `kv_b_proj.weight` and nothing more."""
    projection = layer.kv_b_proj
    return (
        can_skip_call(projection, nn.Linear)
        and projection.bias is None
        and are_plain(projection.weight)
        and layer.num_key_value_groups == 1
    )


def multiplies_less(layer: Any, queries: int, keys: int, listed: int, trains: bool) -> bool:
    """Whether this form takes no more multiplications for one head than dense attention over expanded keys does."""
    projection = layer.kv_lora_rank * (layer.qk_nope_head_dim + layer.v_head_dim)
    product = listed * (layer.kv_lora_rank + layer.qk_rope_head_dim)
    dense = keys * (projection + queries * (layer.qk_head_dim + layer.v_head_dim))
    if trains:  # The forward's two products run twice, and the operator's backward has five.
        return bool(queries * (4 * projection + 9 * product) <= 3 * dense)
    return bool(queries * (projection + 2 * product) <= dense)


def attend(
    layer: Any, query: Tensor, latent: Tensor, rotary_key: Tensor, indices: Tensor, scale: float, backend: str
) -> Tensor:
    """query is `[B,N,S,D]`, latent `[B,1,L,R]`, rotary_key `[B,1,L,P]` and indices `[B,S,K]`. Returns `[B,S,N,V]`."""
    weight = layer.kv_b_proj.weight
    arguments = (query, torch.cat((latent, rotary_key), 3), weight, indices, layer.qk_nope_head_dim, scale, backend)
    if not torch.is_grad_enabled():
        return _attend(*arguments)
    # The absorbed query and result are wider than the expanded keys and values, so saving them would cost memory.
    out: Tensor = checkpoint(_attend, *arguments, use_reentrant=False, preserve_rng_state=False)
    return out


def _attend(
    query: Tensor, key_value: Tensor, weight: Tensor, indices: Tensor, unrotated: int, scale: float, backend: str
) -> Tensor:
    heads, rank = query.shape[1], weight.shape[1]
    query, per_head = query.transpose(1, 2), weight.unflatten(0, (heads, -1))
    absorbed = torch.einsum("bsnd,ndr->bsnr", query[..., :unrotated], per_head[:, :unrotated])
    absorbed = torch.cat((absorbed, query[..., unrotated:].to(absorbed.dtype)), 3)
    no_sinks = torch.full((heads,), -math.inf, dtype=torch.float32, device=query.device)
    attended = hp_ops.sparse_attention_with_sink(
        absorbed.transpose(1, 2), key_value.to(absorbed.dtype), indices, no_sinks, scale, backend=backend
    )
    return torch.einsum("bsnr,nvr->bsnv", attended[..., :rank], per_head[:, unrotated:])
