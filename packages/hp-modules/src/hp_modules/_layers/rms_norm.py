import functools
import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import hp_ops
from hp_modules._core.factory import Context, builtin
from hp_modules._core.forwards import call_stock
from hp_modules._core.function_copy import unwrap
from hp_modules._core.fusion import fusion_of, replacement, settings_of
from hp_modules._core.guards import are_plain, has_hooks
from hp_modules._core.recompute import note_norm, note_result
from hp_modules._core.saved_tensors import require_unchanged
from hp_modules._recognition.delta_nets import RULE_GLOBALS
from hp_modules._recognition.norms import NormForm, may_be_norm, recognise_norm
from hp_modules._recognition.residuals import may_be_mixer
from hp_modules._recognition.structure import class_forward

_CHANGED = (
    "the input of a fused norm has been modified by an inplace operation, and backward needs it. Write "
    "`x = x + f(norm(x))` for `x += f(norm(x))`, or leave the norms alone with fuse(model, skip=['{0}']) "
    "or hp-fuse --skip {0}"
)


@dataclass(frozen=True)
class _GatedSettings:
    form: NormForm
    gate_name: str  # of the forward's second argument


def _is_claimed(module: nn.Module) -> bool:
    if not may_be_norm(module, 2):
        return may_be_norm(module, 1)
    # A gated norm that is defined beside a delta rule is reported and skipped with the rest of its delta net.
    neighbours = getattr(unwrap(class_forward(module)), "__globals__", ())
    return RULE_GLOBALS.keys().isdisjoint(neighbours) and not may_be_mixer(module)


@builtin(
    claims=_is_claimed,
    named="RMSNorm$",
    operators=["rms_norm", "gated_rms_norm"],
    targets=["*RMSNorm", "*RMSNormModule", "replace_*_rms_norm"],
)
def RMSNorm(*, module: nn.Module, module_fqn: str = "", context: Context = None) -> nn.Module:
    """An RMS norm, plain, zero-centred, unweighted, in groups or gated, that saves its input and one value a row."""
    assert context is not None
    if may_be_norm(module, 2):
        return replace_gated_norm(module, context)
    return replacement(module, _calling("rms_norm", context), _forward, settings=recognise_norm(module))


def replace_gated_norm(norm: nn.Module, context: Mapping[str, Any]) -> nn.Module:
    settings = _GatedSettings(recognise_norm(norm), list(inspect.signature(type(norm).forward).parameters)[2])
    return replacement(norm, _calling("gated_rms_norm", context), _gated_forward, settings=settings)


def _calling(operator: str, context: Mapping[str, Any]) -> dict[str, Any]:
    """The context with a back end for this operator alone, so that no report names another."""
    return {**context, "backends": {operator: context["backends"][operator]}}


def _forward(module: nn.Module, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    form = settings_of(module, NormForm)
    weight: Tensor | None = None if form.weight is None else getattr(module, form.weight)
    is_ordinary = not args and not kwargs and are_plain(x, weight) and _spans_rows(weight, x)
    dtype = form.result_dtype(x, weight) if is_ordinary else None
    if dtype is None:
        return call_stock(module, x, *args, **kwargs)
    normalise = functools.partial(_normalise, form, dtype, fusion_of(module).backends["rms_norm"])
    out = normalise(x, weight)
    require_unchanged([x], out, _CHANGED.format("RMSNorm"))
    note_norm(module, out, normalise, x, weight)
    return out


def _gated_forward(norm: nn.Module, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    fusion, settings = fusion_of(norm), settings_of(norm, _GatedSettings)
    form = settings.form
    gate = args[0] if args else kwargs.get(settings.gate_name)
    weight = None if form.weight is None else getattr(norm, form.weight)
    is_ordinary = len(args) + len(kwargs) == 1 and are_plain(x, gate, weight) and _spans_rows(weight, x)
    if not is_ordinary or gate is None or gate.shape != x.shape or form.result_dtype(x, weight, gate) is None:
        return call_stock(norm, x, *args, **kwargs)
    options = {"eps": form.eps, **form.gate_options(), "backend": fusion.backends["gated_rms_norm"]}
    out = hp_ops.gated_rms_norm(x, gate, weight, **options)
    require_unchanged([x, gate], out, _CHANGED.format(fusion.factory))
    if not has_hooks(norm):
        note_result(out, functools.partial(hp_ops.gated_rms_norm, **options), x, gate, weight)
    return out


def _spans_rows(weight: Tensor | None, x: Tensor) -> bool:
    """Whether the weight is as wide as the input, as it was in the trial. Otherwise the norm may repeat it."""
    return weight is None or weight.shape == x.shape[-1:]


def _normalise(form: NormForm, dtype: torch.dtype, backend: str, x: Tensor, weight: Tensor | None) -> Tensor:
    offset = 1.0 if form.zero_centred else 0.0
    out = hp_ops.rms_norm(x, weight, form.eps, offset=offset, group_size=form.group_size, backend=backend)
    return out if out.dtype == dtype else out.to(dtype)
