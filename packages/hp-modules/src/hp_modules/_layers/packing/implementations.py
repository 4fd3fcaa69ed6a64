"""What an attention implementation's name stands for now. A user may register other functions under any name."""

from typing import Any

import torch
from torch import nn
from transformers import masking_utils
from transformers.integrations import flash_attention, flex_attention, sdpa_attention
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from hp_modules._recognition.attention import require_shipped
from hp_modules._recognition.source import is_transformers_code


def _shipped(function: object) -> object:
    """The function, or if it was patched before this import, an object that no registry holds."""
    return function if is_transformers_code(function) else object()


# For each implementation that sees what a mask shows it: its attention function and its mask function. Eager
# attention is each model's own, and has no entry in the registry.
_MASKED = {
    "eager": (None, _shipped(masking_utils.eager_mask)),
    "sdpa": (_shipped(sdpa_attention.sdpa_attention_forward), _shipped(masking_utils.sdpa_mask)),
    "flex_attention": (_shipped(flex_attention.flex_attention_forward), _shipped(masking_utils.flex_attention_mask)),
}
_FLASH = _shipped(flash_attention.flash_attention_forward)
_FLASH_KERNEL = _shipped(vars(flash_attention).get("_flash_attention_forward"))
_FLASH_MASK = _shipped(masking_utils.flash_attention_mask)


def _registered(registry: Any, name: str | None) -> Any:
    """`registry.get(name)`, which Dynamo cannot trace for a missing name in every release of torch."""
    return registry._local_mapping.get(name, registry._global_mapping.get(name))


def is_stock_sdpa(implementation: str | None) -> bool:
    """Whether this is "sdpa" as it ships. Context parallelism patches Transformers' function or torch's."""
    return (
        implementation == "sdpa"
        and ALL_ATTENTION_FUNCTIONS["sdpa"] is _MASKED["sdpa"][0]
        and nn.functional.scaled_dot_product_attention is torch._C._nn.scaled_dot_product_attention
    )


def require_shipped_sdpa() -> None:
    """For a factory that stands in for Transformers' SDPA function. A patch to that itself is seen at each call."""
    if callable(attend := _MASKED["sdpa"][0]):
        require_shipped("sdpa_attention_forward", attend)


def reads_masks(implementation: str | None) -> bool:
    """Whether this is eager, SDPA or flex attention, with Transformers' own attention and mask functions."""
    if implementation not in _MASKED or (implementation == "sdpa" and not is_stock_sdpa(implementation)):
        return False
    attend, make_mask = _MASKED[implementation]
    return (
        _registered(ALL_ATTENTION_FUNCTIONS, implementation) is attend
        and _registered(masking_utils.ALL_MASK_ATTENTION_FUNCTIONS, implementation) is make_mask
    )


def reads_boundaries(implementation: str | None) -> bool:
    """Whether this is Transformers' flash attention, or a function that cannot be called without `cu_seq_lens_q`."""
    attend = _registered(ALL_ATTENTION_FUNCTIONS, implementation)
    make_mask = _registered(masking_utils.ALL_MASK_ATTENTION_FUNCTIONS, implementation)
    if make_mask is not None and make_mask is not _FLASH_MASK:
        return False
    if attend is _FLASH:  # Sequence parallelism patches the function beneath it.
        return getattr(flash_attention, "_flash_attention_forward", None) is _FLASH_KERNEL
    if not hasattr(attend, "__code__"):
        return False
    code = attend.__code__
    keywords = code.co_varnames[code.co_argcount : code.co_argcount + code.co_kwonlyargcount]
    return "cu_seq_lens_q" in keywords and "cu_seq_lens_q" not in (attend.__kwdefaults__ or {})
