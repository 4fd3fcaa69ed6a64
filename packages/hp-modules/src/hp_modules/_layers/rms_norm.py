import functools
from typing import Any

import torch
from torch import Tensor, nn

import hp_ops
from hp_modules._core.factory import Context, builtin
from hp_modules._core.forwards import call_stock
from hp_modules._core.fusion import fusion_of, replacement, settings_of
from hp_modules._core.guards import are_plain
from hp_modules._core.recompute import note_norm
from hp_modules._recognition.norms import NormForm, may_be_norm, recognise_norm


@builtin(
    claims=functools.partial(may_be_norm, inputs=1),
    named="RMSNorm$",
    operators=["rms_norm"],
    targets=["*RMSNorm", "*RMSNormModule", "replace_*_rms_norm"],
)
def RMSNorm(*, module: nn.Module, module_fqn: str = "", context: Context = None) -> nn.Module:
    """An RMS norm, plain, zero-centred, unweighted or in groups, that saves its input and one value a row."""
    return replacement(module, context, _forward, settings=recognise_norm(module))


def _forward(module: nn.Module, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    form = settings_of(module, NormForm)
    weight: Tensor | None = None if form.weight is None else getattr(module, form.weight)
    is_ordinary = not args and not kwargs and are_plain(x, weight) and spans_rows(weight, x)
    dtype = form.result_dtype(x, weight) if is_ordinary else None
    if dtype is None:
        return call_stock(module, x, *args, **kwargs)
    normalise = functools.partial(_normalise, form, dtype, fusion_of(module).backends["rms_norm"])
    out = normalise(x, weight)
    note_norm(module, out, normalise, x, weight)
    return out


def spans_rows(weight: Tensor | None, x: Tensor) -> bool:
    """Whether the weight is as wide as the input, as it was in the trial. Otherwise the norm may repeat it."""
    return weight is None or weight.shape == x.shape[-1:]


def _normalise(form: NormForm, dtype: torch.dtype, backend: str, x: Tensor, weight: Tensor | None) -> Tensor:
    offset = 1.0 if form.zero_centred else 0.0
    out = hp_ops.rms_norm(x, weight, form.eps, offset=offset, group_size=form.group_size, backend=backend)
    return out if out.dtype == dtype else out.to(dtype)
