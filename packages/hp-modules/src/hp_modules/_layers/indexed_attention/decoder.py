"""The decoder tells its layers where packed samples begin, and when their attention is simply causal."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from transformers import masking_utils

from hp_modules._core.factory import Context
from hp_modules._core.forwards import by_name
from hp_modules._core.fusion import fusion_of, replacement
from hp_modules._core.guards import accepts_mask_description, are_plain, unwrapped
from hp_modules._layers.indexed_attention.indexer import has_our_selection
from hp_modules._layers.indexed_attention.layer import SELECTS_ALL
from hp_modules._layers.packing.decoder_call import StepMask, decoder_settings, is_empty, run_decoder
from hp_modules._layers.packing.leaks import reads_samples
from hp_modules._layers.packing.samples import is_readable


def replace_decoder(decoder: nn.Module, context: Context) -> nn.Module:
    return replacement(
        decoder, context, _forward, overrides=(_for_fused, _for_stock), settings=decoder_settings(decoder)
    )


def _forward(
    for_fused: Callable[..., Any], for_stock: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any
) -> Any:
    layers = [unwrapped(unwrapped(block).get_submodule("self_attn")) for block in model.layers]
    if not all(reads_samples(layer) for layer in layers):
        return run_decoder(for_stock, for_stock, model, args, kwargs)
    if _selects_all(model, layers, {**by_name(fusion_of(model).settings.form.arguments, args), **kwargs}):
        kwargs[SELECTS_ALL] = True
    return run_decoder(for_fused, for_fused, model, args, kwargs)


def _selects_all(model: Any, layers: list[Any], call: Mapping[str, Any]) -> bool:
    """Whether every query will choose all the tokens of its sample up to itself, and the call has no other keys."""
    tokens = call.get("input_ids") if call.get("inputs_embeds") is None else call["inputs_embeds"]
    if not isinstance(tokens, Tensor) or tokens.dim() < 2:
        return False
    indexers, mask = [layer.indexer for layer in layers if layer.indexer is not None], call.get("attention_mask")
    return (
        all(has_our_selection(indexer) and tokens.shape[1] <= indexer.index_topk for indexer in indexers)
        and all(accepts_mask_description(block) for block in model.layers)
        and all(is_empty(call.get(name)) for name in ("cache", "past_key_values"))
        and (mask is None or (are_plain(mask) and mask.dim() == 2 and is_readable(mask) and bool(mask.all())))
    )


def _for_stock(backends: Mapping[str, str]) -> dict[str, object]:
    return {"create_compression_mask": _counts}


def _for_fused(backends: Mapping[str, str]) -> dict[str, object]:
    return {"create_compression_mask": _counts_of_rows}


def _counts(*, attention_mask: object, **arguments: Any) -> Any:
    return masking_utils.create_compression_mask(attention_mask=StepMask.of(attention_mask).given, **arguments)


def _counts_of_rows(*, attention_mask: object, **arguments: Any) -> Any:
    """Fused indexers are given the samples. Transformers' counts for them would allow one row and no padding."""
    if StepMask.of(attention_mask).samples is not None or len(arguments["inputs_embeds"]) > 1:
        arguments.pop("cu_seq_lens_q", None)
    return _counts(attention_mask=attention_mask, **arguments)
