"""DeepSeek-V3.2's and GLM's absorbed attention, on `npu_sparse_flash_attention`, with torch_npu's autograd."""

from typing import Any

from torch import Tensor

from hp_ops._core.cann import cann_in_force, version_key
from hp_ops._core.determinism import must_repeat_exactly
from hp_ops._core.vendor import absence, dense, needs_gradient, npu
from hp_ops._ops.sparse_attention.ascendc_lists import kernel_lists, keys_refusal, lists_refusal

OP = "npu_sparse_flash_attention"
_LATENT, _ROTARY = 512, 64
_MAX_BATCH, _MAX_LENGTH = 256, 128 * 1024


def _is_first_release() -> bool:
    return version_key(cann_in_force()) < (9, 0)


def _list_widths() -> tuple[int, ...]:
    return (2048,) if _is_first_release() else tuple(range(1024, 8193, 1024))


def refusal(
    query: Tensor, key_value: Tensor, sparse_indices: Tensor | None, sinks: Tensor | None, compress_ratio: int,
    query_offset: int, value_width: int | None, **_: Any,
) -> str | None:  # fmt: skip
    batch, _heads, length, width = query.shape
    if (width, value_width) != (_LATENT + _ROTARY, _LATENT):
        return f"without a window, its kernel takes heads of {_LATENT + _ROTARY} features with value_width={_LATENT}"
    if sinks is not None:
        return "without a window, its kernel takes no sinks"
    if compress_ratio != 1 or query_offset:
        return "without a window, its kernel takes compress_ratio=1 and no query_offset"
    if batch > _MAX_BATCH or length > _MAX_LENGTH:
        return f"its kernel takes at most {_MAX_BATCH} samples of {_MAX_LENGTH} tokens, not {batch} of {length}"
    if _is_first_release() and must_repeat_exactly() and needs_gradient(query, key_value):
        return "its backward is not deterministic before CANN 9.0.0"
    reason = keys_refusal(key_value.shape[2], length, 1) or lists_refusal(sparse_indices, length, _list_widths())
    return reason or absence(OP)


def attend(query: Tensor, key_value: Tensor, sparse_indices: Tensor | None, scale: float, **_: Any) -> Tensor:
    keys = key_value if key_value.shape[2] == query.shape[2] else key_value[:, :, : query.shape[2]]
    query, query_rope = map(dense, query.transpose(1, 2).split([_LATENT, _ROTARY], 3))
    latent, key_rope = map(dense, keys.transpose(1, 2).split([_LATENT, _ROTARY], 3))
    out: Tensor = npu().npu_sparse_flash_attention(
        query, latent, latent, kernel_lists(sparse_indices, query, 1, _list_widths()), float(scale),
        query_rope=query_rope, key_rope=key_rope, sparse_mode=3, attention_mode=2,
        return_softmax_lse=True,  # The backward reads these statistics.
    )[0]  # fmt: skip
    return out
