"""Lists of keys and causal masks, in the form that Huawei's sparse kernels take.

Their backward does not look for padding. It gathers as many places of a list as the causal mask leaves the query.
"""

import torch
from torch import Tensor
from torch.nn import functional

from hp_ops._core.vendor import dense


def list_width(lists: Tensor | None, keys: int, widths: tuple[int, ...]) -> int | None:
    """Which of a kernel's `widths` holds these full lists, or None. The last query sees `keys` keys.

    Only lists that have room for every key may be padded or cut.
    """
    if lists is not None and lists.shape[2] < keys:
        return lists.shape[2] if lists.shape[2] in widths else None
    return next((width for width in widths if width >= keys), None)


def lists_refusal(lists: Tensor | None, keys: int, widths: tuple[int, ...]) -> str | None:
    if list_width(lists, keys, widths) is not None:
        return None
    listed = keys if lists is None else lists.shape[2]
    return f"its kernel takes lists whose length is one of {list(widths)}, not {listed}"


def kernel_lists(lists: Tensor | None, query: Tensor, compress_ratio: int, widths: tuple[int, ...]) -> Tensor:
    """int32 `[B,S,1,width]` for a query that is `[B,S,N,D]`. None lists every key that the query sees."""
    batch, length = query.shape[:2]
    keys = length // compress_ratio
    width = list_width(lists, keys, widths)
    assert width is not None
    # Ascend divides and pads int64 on its slow AI CPU.
    places = torch.arange(width, dtype=torch.int32, device=query.device)
    seen = torch.arange(1, length + 1, dtype=torch.int32, device=query.device)[:, None] // compress_ratio
    if lists is None:
        rows = places.expand(batch, length, width)
    else:  # Scores that overflow leave a list short, and the kernel must not then read outside the keys.
        rows = lists[..., :width].int().clamp(0, keys - 1)
        rows = rows if rows.shape[2] == width else functional.pad(rows, (0, width - rows.shape[2]))
    return dense(torch.where(places < seen, rows, -1)[:, :, None])


def residual(query: Tensor, tokens: int, compress_ratio: int) -> Tensor | None:
    """int32 `[B]`: how many of the `tokens` are in no compressed key. The kernels place their causal mask by it."""
    if compress_ratio == 1:
        return None
    return query.new_full(query.shape[:1], tokens % compress_ratio, dtype=torch.int32)


def keys_refusal(keys: int, tokens: int, compress_ratio: int) -> str | None:
    """The kernels align their causal mask with the last key, so none that a query could see may be missing."""
    if keys < tokens // compress_ratio:
        return f"its kernel needs all {tokens // compress_ratio} keys that the last query may see, not {keys}"
    return None
