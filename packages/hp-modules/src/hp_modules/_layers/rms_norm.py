import functools
from typing import Any

import torch
from torch import Tensor, nn

import hp_ops
from hp_modules._core.factory import Context, builtin
from hp_modules._core.forwards import call_stock
from hp_modules._core.fusion import fusion_of, replacement
from hp_modules._core.guards import are_plain
from hp_modules._core.recompute import note_norm
from hp_modules._recognition.norms import NormForm, may_be_norm, recognise_norm


@builtin(
    claims=functools.partial(may_be_norm, inputs=1),
    named="RMSNorm$",
    operators=["rms_norm"],
    targets=["RMSNorm", "replace_qwen3_rms_norm", "replace_qwen3_moe_rms_norm", "replace_deepseek_v32_rms_norm"],
)
def RMSNorm(*, module: nn.Module, module_fqn: str = "", context: Context = None) -> nn.Module:
    """An RMS norm, plain, zero-centred or unweighted, that saves its input and one value a row."""
    return replacement(module, context, _forward, form=recognise_norm(module))


def _forward(module: nn.Module, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    fusion = fusion_of(module)
    form: NormForm = fusion.settings["form"]
    weight: Tensor | None = None if form.weight is None else getattr(module, form.weight)
    if args or kwargs or not are_plain(x, weight) or not x.is_floating_point() or not spans_rows(weight, x):
        return call_stock(module, x, *args, **kwargs)
    eps, offset = form.eps.read(module), 1.0 if form.zero_centred else 0.0
    normalise = functools.partial(_normalise, eps, offset, form.promotes, fusion.backends["rms_norm"])
    out = normalise(x, weight)
    note_norm(module, out, normalise, x, weight)
    return out


def spans_rows(weight: Tensor | None, x: Tensor) -> bool:
    """Whether the weight is as wide as the input, as it was in the trial. Otherwise the norm may work in groups."""
    return weight is None or weight.shape == x.shape[-1:]


def _normalise(eps: float, offset: float, promotes: bool, backend: str, x: Tensor, weight: Tensor | None) -> Tensor:
    out = hp_ops.rms_norm(x, weight, eps, offset=offset, backend=backend)
    if promotes and weight is not None and weight.dtype != x.dtype:
        return out.to(torch.promote_types(x.dtype, weight.dtype))
    return out
