"""The layer that adds n-gram embeddings to the streams. Its n-grams and its convolution both read earlier tokens.

After enough padding its own code starts afresh, as at the start of a row. So packed samples are moved apart, with
padding between them, and that code runs once on the longer rows.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hp_modules._core.dependencies import depend_on
from hp_modules._core.factory import Context
from hp_modules._core.forwards import call_stock
from hp_modules._core.fusion import replacement
from hp_modules._core.guards import own_class, unwrapped
from hp_modules._layers.packing.samples import SAMPLES, UNREAD, Samples, refuse
from hp_modules._layers.packing.settings import MixerSettings
from hp_modules._recognition.versions import require_tested


@dataclass(frozen=True)
class NGramSettings(MixerSettings):
    """It tells the decoder that this layer takes the samples."""


def may_be_ngram_layer(module: nn.Module) -> bool:
    return "ple_embedding" in module._modules and "conv1d" in module._modules


def replace_ngram_layer(layer: Any, context: Context) -> nn.Module:
    kind, embedding = type(layer), own_class(unwrapped(layer.ple_embedding))
    methods = {kind: ("forward", "_short_conv"), embedding: ("forward", "_shift_right_ignore_eos")}
    functions = []
    for owner, names in methods.items():
        depend_on(owner, *names)
        functions += [getattr(owner, name) for name in names if hasattr(owner, name)]
    require_tested("GatedResiduals.ngrams", *functions, helpers=("apply_mask_to_padding_states",))
    return replacement(layer, context, _forward, settings=NGramSettings())


def _forward(
    layer: Any, streams: Tensor, input_ids: Tensor, cache: Any = None, conv_mask: Tensor | None = None, **kwargs: Any
) -> Any:
    samples: Samples | None = kwargs.get(SAMPLES)
    if samples is not None and samples.boundaries is None:
        refuse(samples, "n-gram embeddings need their number, which torch.compile does not know")
    if samples is None or samples.boundaries is None or kwargs.get(UNREAD):
        return call_stock(layer, streams, input_ids, cache, conv_mask, **kwargs)
    embedding: Any = unwrapped(layer.ple_embedding)
    gap = max(layer.short_conv_state_len, embedding.context_len)
    where, length = _spread(samples, samples.boundaries, gap, streams.device)

    def apart(tensor: Tensor, padding: int) -> Tensor:
        spread = tensor.new_full((len(tensor) * length, *tensor.shape[2:]), padding)
        return spread.index_put_((where,), tensor.flatten(0, 1)).view(len(tensor), length, *tensor.shape[2:])

    real = torch.ones_like(input_ids, dtype=torch.bool) if conv_mask is None else conv_mask
    # The stock convolution refuses boundaries, and these no longer describe the rows.
    kwargs.update(seq_idx=None, cu_seq_lens_q=None)
    out = call_stock(
        layer, apart(streams, 0), apart(input_ids, embedding.eos_token_id), cache, apart(real, 0), **kwargs
    )
    return out.flatten(0, 1).index_select(0, where).view(*streams.shape[:2], -1)


def _spread(samples: Samples, boundaries: tuple[int, ...], gap: int, device: torch.device) -> tuple[Tensor, int]:
    """Each token's place in rows that have `gap` tokens between samples, joined end to end, and those rows' length.

    The rows end together, so that a cache gets the end of each row's last sample.
    """
    rows, tokens = samples.starts.shape
    counts = Counter(start // tokens for start in boundaries[:-1])
    length = tokens + gap * (max(counts.values()) - 1)
    numbers = samples.numbers().to(device).long()
    ends = torch.arange(1, rows + 1, device=device)[:, None] * length
    return (ends - gap * (numbers[:, -1:] - numbers) + torch.arange(-tokens, 0, device=device)).flatten(), length
