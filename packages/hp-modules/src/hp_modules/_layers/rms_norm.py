import functools
from typing import NamedTuple

import torch
from torch import Tensor, nn

import hp_ops
from hp_modules._core.factory import Context, builtin
from hp_modules._core.forwards import call_stock
from hp_modules._core.fusion import fusion_of, replacement
from hp_modules._core.guards import are_plain
from hp_modules._core.recompute import note_norm
from hp_modules._recognition.classes import require_known, transformers_classes


class _Form(NamedTuple):
    eps_attribute: str = "variance_epsilon"
    weighted: bool = True
    zero_centred: bool = False  # the weight is 1 + `weight`
    promotes: bool = False  # the result takes the weight's dtype where that is the wider one


_FORMS = {
    **dict.fromkeys(
        transformers_classes("RMSNorm", "llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "mixtral", "deepseek_v3"),
        _Form(promotes=True),
    ),
    **dict.fromkeys(
        transformers_classes("RMSNorm", "qwen3_next", "qwen3_5", "qwen3_5_moe"), _Form("eps", zero_centred=True)
    ),
    **dict.fromkeys(transformers_classes("RMSNorm", "deepseek_v4", "inkling2"), _Form()),
    **dict.fromkeys(transformers_classes("UnweightedRMSNorm", "deepseek_v4", "inkling2"), _Form(weighted=False)),
}


@builtin(
    classes=_FORMS,
    operators=["rms_norm"],
    targets=["RMSNorm", "replace_qwen3_rms_norm", "replace_qwen3_moe_rms_norm", "replace_deepseek_v32_rms_norm"],
)
def RMSNorm(*, module: nn.Module, module_fqn: str = "", context: Context = None) -> nn.Module:
    """An RMS norm, plain, zero-centred or unweighted, that saves its input and one value a row."""
    return replacement(module, context, _forward, form=_FORMS[require_known(module, _FORMS)])


def _forward(module: nn.Module, x: Tensor) -> Tensor:
    fusion = fusion_of(module)
    form: _Form = fusion.settings["form"]
    weight: Tensor | None = module.weight if form.weighted else None  # type: ignore[assignment]
    if not are_plain(x, weight):
        return call_stock(module, x)  # type: ignore[no-any-return]
    eps, offset = getattr(module, form.eps_attribute), 1.0 if form.zero_centred else 0.0
    normalise = functools.partial(_normalise, eps, offset, form.promotes, fusion.backends["rms_norm"])
    out = normalise(x, weight)
    note_norm(module, out, normalise, x, weight)
    return out


def _normalise(eps: float, offset: float, promotes: bool, backend: str, x: Tensor, weight: Tensor | None) -> Tensor:
    out = hp_ops.rms_norm(x, weight, eps, offset=offset, backend=backend)
    if promotes and weight is not None and weight.dtype != x.dtype:
        return out.to(torch.promote_types(x.dtype, weight.dtype))
    return out
