"""What a listed key costs, for a layer that could also run dense attention."""

from typing import Any

from torch import Tensor

from hp_ops._core.backend_text import backend_for_auto
from hp_ops._core.device_kind import device_kind
from hp_ops._ops.sparse_attention.op import NO_OPTIONS, SPARSE_ATTENTION

# Dense attention makes about so many multiply-adds in the time that a byte takes, on an A2, a 950 or an H100.
_MULTIPLY_ADDS_A_BYTE = 80


def listed_key_cost(
    query: Tensor, key_value: Tensor, sparse_indices: Tensor | None, sinks: Tensor | None, scale: float, *,
    backend: str = "auto", against_causal: bool = False, **options: Any,
) -> tuple[int, int]:  # fmt: skip
    """The time for one key of one query in this call of `sparse_attention_with_sink`, forward and backward.

    The unit is a multiply-add of dense attention. No values are read, so expanded tensors will do. With
    `against_causal` that attention is causal, so an accelerator's kernel skips half of the multiply-adds counted.
    """
    (_, heads, _, width), device_type = query.shape, device_kind(query.device)
    products = 2 * heads * width, 5 * heads * width
    if device_type == "cpu":
        return products
    call = {"query": query, "key_value": key_value, "sparse_indices": sparse_indices, "sinks": sinks, "scale": scale}
    if device_type == "npu" and _runs_on_ascendc(backend, {**call, **NO_OPTIONS, **options}):
        # Huawei's kernels keep the scores on chip. They gather each row, and the backward adds to it in fp32.
        forward = max(products[0], _MULTIPLY_ADDS_A_BYTE * 2 * width)
        backward = max(products[1], _MULTIPLY_ADDS_A_BYTE * 6 * width)
    else:
        # Our kernels are bound by the bytes of the gathered rows and of their scores, counted here for half precision.
        forward = _MULTIPLY_ADDS_A_BYTE * (8 * width + 22 * heads)
        backward = _MULTIPLY_ADDS_A_BYTE * (18 * width + 52 * heads)
    return (2 * forward, 2 * backward) if against_causal else (forward, backward)


def _runs_on_ascendc(backend: str, arguments: dict[str, Any]) -> bool:
    """This may run the self-check, so that the answer stays the same when a checkpoint repeats the forward."""
    asked = backend_for_auto(SPARSE_ATTENTION.name) if backend == "auto" else backend
    return (
        asked in ("auto", "ascendc")
        and SPARSE_ATTENTION.reason_to_pass_over("ascendc", arguments, may_run=True) is None
        and SPARSE_ATTENTION.resolve(backend, arguments) == "ascendc"
    )
