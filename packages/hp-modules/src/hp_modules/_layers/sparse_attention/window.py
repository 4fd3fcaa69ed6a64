"""The sliding window as a list of keys for each query, or as a band, in place of a dense mask."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hp_modules._layers.packing.samples import is_readable

# A window up to this size keeps its size when there are fewer keys, so that short calls are no new kind of call.
_USUAL_SIZE = 512


class Band(NamedTuple):
    """A window that ends at each query's own key, where the queries' keys are the last."""

    cached: int  # the tokens before the first query
    shown: Tensor | None  # bool [B or 1,S,W]: False for padding and other samples. None if there are none.


class Window(NamedTuple):
    indices: Tensor  # int32 [B,S,W], with -1 for a key that is out of range or masked
    keys: int
    band: Band | None = None  # A static cache's or a caller's own mask is not known to be one.

    def is_plain(self) -> bool:
        """Whether each row of the batch is one whole sample, with no padding or cached token."""
        return self.band is not None and self.band.shown is None and self.band.cached == 0

    def as_mask(self, dtype: torch.dtype) -> Tensor:
        """The additive `[B,1,S,keys]` mask that the stock layer takes."""
        mask = self.indices.new_full((*self.indices.shape[:2], self.keys + 1), torch.finfo(dtype).min, dtype=dtype)
        return mask.scatter(-1, self.indices.long() + 1, 0.0)[:, None, :, 1:]


def build_window(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor,
    kv_offset: int,
    mask_function: Callable[..., Tensor],
    attention_mask: Tensor | None,
    local_size: int,
    device: torch.device,
    allow_is_causal_skip: bool = False,
    **_: Any,
) -> Window:
    """Stands in for Transformers' mask builder, and evaluates `mask_function` only for the keys within the window."""
    samples = torch.arange(batch_size, device=device)[:, None, None]
    queries = torch.arange(q_length, device=device)[:, None] + q_offset
    reach = queries + torch.arange(1 - min(local_size, max(kv_length, _USUAL_SIZE)), 1, device=device)
    keys = reach.clamp(kv_offset, kv_offset + kv_length - 1)
    visible = (keys == reach) & mask_function(samples, samples.new_zeros(()), queries, keys)
    if attention_mask is not None:
        given = attention_mask.shape[1]
        visible = visible & (keys < given) & attention_mask[samples, keys.clamp_max(given - 1)]
    band = None
    if not isinstance(q_offset, Tensor) and kv_length >= q_length and q_offset + q_length == kv_offset + kv_length:
        # Transformers allows the skip only if it has added nothing to the window's mask function.
        is_whole = allow_is_causal_skip and (attention_mask is None or _is_unpadded_prompt(attention_mask, q_length))
        band = Band(q_offset, None if is_whole else visible)
    return Window(torch.where(visible, keys - kv_offset, -1).int().expand(batch_size, -1, -1), kv_length, band)


def _is_unpadded_prompt(attention_mask: Tensor, queries: int) -> bool:
    """This waits for the device once a step, outside the layers, and not while decoding."""
    return attention_mask.shape[1] == queries and is_readable(attention_mask) and bool(attention_mask.all())


def read_window(mask: object, size: int) -> Window | None:
    """The window that a layer's mask stands for, or None if it says more than a window of `size` keys can."""
    if isinstance(mask, Window):
        return mask
    if not isinstance(mask, Tensor) or mask.dim() != 4 or mask.shape[1] != 1:
        return None
    if not mask.is_floating_point() or mask.requires_grad:
        return None
    rows, keys = mask[:, 0], mask.shape[3]
    visible = rows == 0
    reach = visible.max(-1, keepdim=True).indices + torch.arange(min(size, keys), device=mask.device)
    listed = visible.gather(-1, reach.clamp_max(keys - 1)) & (reach < keys)
    all_explained = listed.count_nonzero() + (rows <= torch.finfo(mask.dtype).min).count_nonzero() == rows.numel()
    if not is_readable(mask):  # A traced call cannot fall back to the stock forward.
        torch._assert_async(all_explained, "a traced SparseAttention takes no mask but a sliding window with padding")
    elif not all_explained:
        return None
    return Window(torch.where(listed, reach, -1).int(), keys)
