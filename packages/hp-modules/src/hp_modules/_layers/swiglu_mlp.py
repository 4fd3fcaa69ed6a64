from typing import Any

import torch
from torch import Tensor, nn

import hp_ops
from hp_modules._core.autocast import is_autocasting
from hp_modules._core.factory import Context, builtin
from hp_modules._core.forwards import call_stock
from hp_modules._core.fusion import fusion_of, replacement, settings_of
from hp_modules._core.guards import are_plain, can_skip_call, can_skip_children
from hp_modules._core.recompute import recomputing
from hp_modules._recognition.mlps import MLPForm, may_be_mlp, recognise_mlp
from hp_ops.layers import glu_linear


@builtin(claims=may_be_mlp, named="MLP", operators=["silu_mul", "swiglu"], targets=["replace_*_swiglu_mlp"])
def SwiGLUMLP(*, module: nn.Module, module_fqn: str = "", context: Context = None) -> nn.Module:
    """A gated MLP that saves gate and up. It saves their product only if the down projection is no plain Linear."""
    form, notes = recognise_mlp(module), []
    if not can_skip_call(module.get_submodule(form.down), nn.Linear):  # FSDP's weights become plain only at the call.
        notes.append(f"an MLP saves the input of its {form.down} while that is adapted, hooked, wrapped or sharded")
    assert context is not None
    operator = "silu_mul" if len(form.inputs) == 2 else "swiglu"
    context = {**context, "backends": {operator: context["backends"][operator]}}
    return replacement(module, context, _forward, notes=notes, settings=form)


def _forward(module: Any, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    form = settings_of(module, MLPForm)
    if (
        args
        or kwargs
        or not can_skip_children(module, form.skipped)
        or not (form.takes_any_mix or _has_one_dtype(module, x))
    ):
        return call_stock(module, x, *args, **kwargs)
    out = _project(module, form, x)
    return out if form.dropout is None else nn.functional.dropout(out, form.dropout, module.training)


def _has_one_dtype(module: nn.Module, x: Tensor) -> bool:
    """Whether every projection will return the dtype of `x`."""
    return not is_autocasting(x) and all(each.dtype == x.dtype for each in module.parameters())


def _project(module: Any, form: MLPForm, x: Tensor) -> Any:
    with recomputing(module, x):
        gate = getattr(module, form.inputs[0])(x)
        up = getattr(module, form.inputs[1])(x) if len(form.inputs) == 2 else None  # Otherwise `gate` holds both.
    if up is not None and up.dtype != gate.dtype:
        dtype = torch.promote_types(gate.dtype, up.dtype)
        gate, up = gate.to(dtype), up.to(dtype)
    down, options = getattr(module, form.down), form.gating.options()
    backend = fusion_of(module).backends["swiglu" if up is None else "silu_mul"] if are_plain(gate, up) else "eager"
    saves = torch.is_grad_enabled()
    if saves and are_plain(gate, up) and can_skip_call(down, nn.Linear) and are_plain(down.weight, down.bias):
        return glu_linear(gate, up, down.weight, down.bias, **options, backend=backend)
    if up is None:
        gated = hp_ops.swiglu(gate, **options, backend=backend)
    else:
        gated = hp_ops.silu_mul(gate, up, **options, backend=backend)
    del gate, up  # Stock has freed them by now too.
    return down(gated)
