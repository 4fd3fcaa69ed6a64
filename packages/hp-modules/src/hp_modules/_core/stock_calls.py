"""The calls in which every fused module runs its stock forward, whatever its factory."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active
from torch.autograd import forward_ad
from torch.compiler import is_compiling

_FEW_TOKENS = 512
CACHE_NAMES = ("cache", "past_key_values", "cache_params")
_is_decoding: ContextVar[bool] = ContextVar("is_decoding", default=False)


def wants_stock() -> bool:
    """Whether this is a step of decoding, or is under a `torch.func` transform or forward-mode differentiation.

    Our operators have only a backward for `torch.autograd`. Decoding saves nothing for one, and waits for the host.
    """
    if not is_compiling() and _is_decoding.get():
        return True
    return _are_functorch_transforms_active() or forward_ad._current_level >= 0


def starts_decoding(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether this call of a whole model adds one token to a cache. Compiled code has no host's time to save."""
    if is_compiling() or torch.is_grad_enabled():
        return False
    if all(kwargs.get(name) is None for name in CACHE_NAMES):
        return False
    tokens = args[0] if args else kwargs.get("input_ids")
    tokens = kwargs.get("inputs_embeds") if tokens is None else tokens
    return isinstance(tokens, Tensor) and tokens.shape[1:2] == (1,)


def is_short_prompt(tokens: object, cache: object) -> bool:
    """Whether so few tokens go into a cache that the host's time decides, as it does in decoding."""
    if is_compiling() or torch.is_grad_enabled() or cache is None or not isinstance(tokens, Tensor):
        return False
    return tokens.shape[:2].numel() <= _FEW_TOKENS


def decode(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run `forward` with the fused modules inside it on their stock forwards."""
    token = _is_decoding.set(True)
    try:
        return forward(*args, **kwargs)
    finally:
        _is_decoding.reset(token)
