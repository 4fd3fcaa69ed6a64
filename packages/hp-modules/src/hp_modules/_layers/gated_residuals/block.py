"""The decoder layer, whose forward holds the step that adds each branch to the streams."""

import functools
from typing import Any

from torch import Tensor, nn

import hp_ops
from hp_modules._core.factory import Context
from hp_modules._core.fusion import fusion_of, replacement
from hp_modules._core.guards import are_plain
from hp_modules._core.restated_layers import layer_settings, recomputes
from hp_modules._recognition.versions import require_tested

GATES = ("attn_hyper_connection", "mlp_hyper_connection")


def may_be_block(module: nn.Module) -> bool:
    return all(name in module._modules for name in GATES)


def replace_block(block: nn.Module, context: Context) -> nn.Module:
    require_tested("GatedResiduals.block", type(block).forward)
    return replacement(block, context, _forward, settings=layer_settings(block))


def _forward(
    block: Any,
    streams: Tensor,
    position_embeddings: Any,
    attention_mask: Any = None,
    conv_mask: Tensor | None = None,
    cache: Any = None,
    ple_input_ids: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    old_name = kwargs.pop("past_key_values", None)
    cache = old_name if cache is None else cache
    branches = functools.partial(_branches, block, position_embeddings, attention_mask, conv_mask, ple_input_ids)
    if not recomputes(block):
        return branches(cache, streams, **kwargs)
    if kwargs.get("use_cache"):  # Recomputation would write to a cache twice.
        kwargs["use_cache"] = False
    return block._gradient_checkpointing_func(functools.partial(branches, None, **kwargs), streams)


def _branches(
    block: Any, position_embeddings: Any, mask: Any, conv_mask: Tensor | None, token_ids: Tensor | None, cache: Any,
    streams: Tensor, /, **kwargs: Any,
) -> Tensor:  # fmt: skip
    if getattr(block, "ple", None) is not None:
        streams = streams + block.ple(streams, token_ids, cache, conv_mask=conv_mask, **kwargs)
    hidden, streams, gates = block.attn_hyper_connection(streams)
    if block.layer_type == "linear_attention":
        hidden = block.linear_attn(hidden, cache=cache, attention_mask=conv_mask, **kwargs)
    else:
        hidden, _ = block.self_attn(hidden, position_embeddings, attention_mask=mask, cache=cache, **kwargs)
    hidden, streams, gates = block.mlp_hyper_connection(_write_back(block, hidden, streams, gates))
    return _write_back(block, block.mlp(hidden), streams, gates)


def _write_back(block: nn.Module, update: Tensor, streams: Tensor, gates: Tensor) -> Tensor:
    backend = fusion_of(block).backends["mhc_post"] if are_plain(update, streams, gates) else "eager"
    return hp_ops.mhc_post(update, streams, gates, None, gates.shape[-1], backend=backend)
