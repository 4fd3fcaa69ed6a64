"""Huawei's kernel, from `cann_ops_transformer`. It brings its own autograd."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hp_ops._core.chips import Chip
from hp_ops._core.libraries import require
from hp_ops._ops.attention_residuals.common import only_block, result_dtype

_MAX_BLOCKS = 100
# Some revisions have the forward alone, under the same name, and no autograd.
_EXPORTS = ("block_attention_residuals", "block_attention_residuals_backward")
_ADVICE = (
    "Build and install CANN's ops-transformer with the operators block_attention_residuals and "
    "block_attention_residuals_grad, then its torch_extension wheel, cann_ops_transformer. That compiles a bridge on "
    "first use, so it needs a C++ compiler, Ninja, and CANN's set_env.sh sourced."
)


def load() -> Callable[..., Tensor]:
    library = require("cann_ops_transformer", _ADVICE)
    absent = [name for name in _EXPORTS if not callable(getattr(library, name, None))]
    if absent:
        raise ImportError(f"this cann_ops_transformer has no {' and no '.join(absent)}. {_ADVICE}")
    kernel: Callable[..., Tensor] = library.block_attention_residuals
    return kernel


def refuse_block_attention_residuals(
    chip: Chip, history: Tensor, norm_eps: float, normalize_values: bool, **_: Any
) -> str | None:
    if chip.is_ascend_other_than("A2", "A3", "950"):
        return f"its kernel is built for A2, A3 and 950 chips, not for the {chip.name}"
    if normalize_values:
        return "its kernel mixes the raw blocks, and has no normalize_values"
    if history.shape[1] > _MAX_BLOCKS:
        return f"its kernel takes a history of at most {_MAX_BLOCKS} blocks, not {history.shape[1]}"
    if norm_eps == 0:
        return "its kernel needs norm_eps above 0"
    return None


def block_attention_residuals(
    prefix: Tensor, history: Tensor, projection: Tensor, norm_weight: Tensor, norm_eps: float, normalize_values: bool
) -> Tensor:
    if history.shape[1] == 0:
        return only_block(prefix, history, projection, norm_weight)
    # The forward would take a flat projection; the backward would not.
    inputs = (prefix, history, projection.reshape(1, -1), norm_weight)
    dtype = functools.reduce(torch.promote_types, [tensor.dtype for tensor in inputs])
    out = load()(*(tensor.to(dtype).contiguous() for tensor in inputs), valid_block_num=-1, norm_eps=float(norm_eps))
    return out.to(result_dtype(prefix, history))
