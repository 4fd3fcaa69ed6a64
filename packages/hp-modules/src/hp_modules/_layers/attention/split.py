"""An attention layer's call of its attention function, when the tokens are split among ranks."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from hp_modules._core.guards import are_plain
from hp_modules._parallel.regathering import Regathering
from hp_modules._parallel.split import SplitMask
from hp_modules._parallel.splittable import cannot_split
from hp_ops import parallel

_UNSPLIT_OPTIONS = ("position_bias", "softcap", "output_attentions", "dropout")


def attend_split(
    layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: SplitMask, rest: tuple[Any, ...],
    options: Mapping[str, Any], sinks: Tensor | None, backend: str,
) -> tuple[Tensor, None]:  # fmt: skip
    """Takes this rank's `[B, N, L, D]`, and returns its `[B, L, N, D]` and no weights."""
    _require_ordinary(layer, query, key, value, mask, rest, options, sinks)
    split, samples, keys = mask.split, mask.split.samples, Regathering(layer)
    is_masked = split.real is not None and (samples is None or not samples.isolates_padding)
    with keys.saving():
        out = parallel.attention(
            query,
            key,
            value,
            split.group,
            scheme=split.scheme,
            scale=options.get("scaling"),
            window=mask.window,
            sinks=sinks,
            mask=split.key_mask if is_masked else None,
            boundaries=None if samples is None else samples.boundaries,
            unmasked=split.unpadded if samples is None else None,
            fetch=keys.fetch,
            backend=backend,
        )
    return keys.result(out).transpose(1, 2), None


def stand_in(
    sinks: str | None, layer: nn.Module, /, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *rest: Any,
    **options: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    """An attention function for the trial. It refuses what `attend_split` would."""
    if not isinstance(attention_mask, SplitMask):
        raise cannot_split(layer, "it is not given the decoder's causal mask")
    _require_ordinary(layer, query, key, value, attention_mask, rest, options, sinks and getattr(layer, sinks))
    return query.new_empty(len(query), query.shape[2], query.shape[1], value.shape[3]), None


def _require_ordinary(
    layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: SplitMask, rest: tuple[Any, ...],
    options: Mapping[str, Any], sinks: Any,
) -> None:  # fmt: skip
    for name in (*_UNSPLIT_OPTIONS, *(("s_aux",) if sinks is None else ())):
        if torch.is_tensor(options.get(name)) or options.get(name):
            raise cannot_split(layer, f"its attention has {name}")
    if options.get("is_causal") is False or not getattr(layer, "is_causal", True):
        raise cannot_split(layer, "it is not causal")
    if rest or torch.is_tensor(options.get("scaling")) or not are_plain(query, key, value, sinks):
        raise cannot_split(layer, "its attention has arguments that are not ordinary tensors and a number as scale")
    split = mask.split
    if any(
        each.dim() != 4 or (len(each), each.shape[2]) != (split.rows, split.stretch) for each in (query, key, value)
    ):
        raise cannot_split(layer, "its queries and keys are not one for each token")
    if split.scheme == "ulysses" and query.shape[1] % split.ranks:
        raise cannot_split(layer, f'{split.ranks} ranks do not divide its {query.shape[1]} heads: use scheme="auto"')
