"""What a decoder's own forward finds in place of Transformers' mask functions."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import masking_utils
from transformers.cache_utils import DynamicCache
from transformers.utils.import_utils import is_tracing

from hp_modules._attention.layer import is_stock_sdpa
from hp_modules._attention.visibility import Visibility
from hp_modules._fusion import fusion_of
from hp_modules._guards import are_plain, takes_any_mask
from hp_modules._stock import call_stock

MASK_FUNCTIONS = ("create_causal_mask", "create_sliding_window_causal_mask")


def forward(packed: Callable[..., Any], unpacked: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`packed` and `unpacked` are the decoder's own forward, seeing `packed_masks` and `masks`."""
    config = model.config
    if not is_stock_sdpa(config._attn_implementation) or not all(_takes_visibility(b, config) for b in model.layers):
        return call_stock(model, *args, **kwargs)
    # Only the caller's own positions can mark packed samples. Knowing that needs no value from the device.
    has_positions = len(args) > 2 or kwargs.get("position_ids") is not None
    return (packed if has_positions else unpacked)(model, *args, **kwargs)


def masks(backends: Mapping[str, str], may_be_packed: bool = False) -> dict[str, object]:
    return {name: functools.partial(_describe, may_be_packed, "sliding" in name) for name in MASK_FUNCTIONS}


def packed_masks(backends: Mapping[str, str]) -> dict[str, object]:
    return masks(backends, may_be_packed=True)


def _takes_visibility(block: nn.Module, config: object) -> bool:
    if not takes_any_mask(block):
        return False
    layer = getattr(block, "self_attn", None)
    return layer is None or (fusion_of(layer).factory == "GQAAttention" and layer.config is config)


def _describe(may_be_packed: bool, sliding: bool, /, **arguments: Any) -> Any:
    """A Visibility where the keys are just this call's tokens, and otherwise Transformers' own mask."""
    config, embeddings, tokens = arguments["config"], arguments["inputs_embeds"], arguments["attention_mask"]
    cache = arguments.get("cache", arguments.get("past_key_values"))
    stock = masking_utils.create_sliding_window_causal_mask if sliding else masking_utils.create_causal_mask
    describable = (
        getattr(config, "is_causal", True)
        and (cache is None or (type(cache) is DynamicCache and cache.get_seq_length() == 0))
        and are_plain(embeddings, tokens)
        and (tokens is None or tokens.shape == embeddings.shape[:2])
    )
    if not describable:
        return stock(**arguments)
    cu_seqlens = None
    if tokens is not None:
        tokens = tokens.to(embeddings.device, torch.bool)[:, None, None]
        tokens = None if _is_readable(tokens) and tokens.all() else tokens
    elif may_be_packed and cache is None and arguments.get("position_ids") is not None:
        samples = masking_utils.find_packed_sequence_indices(arguments["position_ids"])
        if samples is not None:
            if not _is_readable(samples):  # their number would be a shape that depends on data
                return stock(**arguments)
            cu_seqlens = _boundaries(samples.expand(embeddings.shape[:2])).to(embeddings.device)
    window = config.sliding_window if sliding and embeddings.shape[1] > config.sliding_window else None
    return None if tokens is None and cu_seqlens is None and window is None else Visibility(tokens, cu_seqlens, window)


def _is_readable(tensor: Tensor) -> bool:
    return not is_tracing(tensor) and not tensor.is_meta


def _boundaries(samples: Tensor) -> Tensor:
    """From `[B, S]` sample numbers, counted in each row, to `cu_seqlens` over the rows joined end to end."""
    starts = nn.functional.pad(samples.diff() != 0, (1, 0), value=True).flatten()
    return nn.functional.pad(starts, (0, 1), value=True).nonzero()[:, 0].int()
