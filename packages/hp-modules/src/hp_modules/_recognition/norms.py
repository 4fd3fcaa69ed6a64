"""RMS norms: `x / rms(x)`, perhaps times a weight or one plus a weight, perhaps in groups, perhaps gated."""

from collections.abc import Callable, Mapping
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import hp_eager
from hp_modules._core.errors import LeftAlone
from hp_modules._core.function_copy import names_in
from hp_modules._recognition.dtypes import Mix, each_mix, is_all_half, result_dtypes
from hp_modules._recognition.memo import reachable_functions, remembered
from hp_modules._recognition.probe import Outcome, Watch, on_the_host, random, trial_copy
from hp_modules._recognition.structure import children_of, inputs_of, weight_shapes

_WIDTH = 24  # for a norm with no weight to give one


class NormForm(NamedTuple):
    eps: float
    weight: str | None  # the parameter's name
    zero_centred: bool = False  # the scale is one plus the weight
    dtypes: Mapping[Mix, torch.dtype] = {}  # the result's, by those of the input, the gate and the weight
    group_size: int | None = None
    activation: str = "silu"  # of the gate
    norm_before_gate: bool = True

    def gate_options(self) -> dict[str, Any]:
        """The keywords of `gated_rms_norm`."""
        return {"activation": self.activation, "group_size": self.group_size, "norm_before_gate": self.norm_before_gate}

    def result_dtype(self, x: Tensor, weight: Tensor | None, gate: Tensor | None = None) -> torch.dtype | None:
        """The dtype that the norm returns for these, or None if no trial has shown what it does with them."""
        if (weight is None) != (self.weight is None):
            return None
        inputs = (x.dtype,) if gate is None else (x.dtype, gate.dtype)
        return self.dtypes.get(inputs if weight is None else (*inputs, weight.dtype))


def may_be_norm(module: nn.Module, inputs: int) -> bool:
    """Whether the module is built as a norm with so many inputs is, with one weight vector or none."""
    weights = weight_shapes(module)
    if children_of(module) or len(weights) > 1 or any(len(shape) != 1 for shape in weights.values()):
        return False
    names = [] if weights else [names_in(function.__code__) for function in reachable_functions(module)]
    normalises = any(used & {"rsqrt", "rms_norm"} or used >= {"pow", "mean"} for used in names)
    return (bool(weights) or normalises) and inputs_of(module) == inputs


@remembered
def recognise_norm(module: nn.Module) -> NormForm:
    """For a module that `may_be_norm`, with one input or, gated, two."""
    name, gated = next(iter(weight_shapes(module)), None), inputs_of(module) == 2
    with on_the_host():
        trial, watch = trial_copy(module), Watch(has_real_width=name is not None)
        width = _WIDTH if name is None else len(trial.get_parameter(name))
        if width < 2:  # Over one feature or none, different norms give the same result.
            raise LeftAlone(f"its {name} has {width} values, which are too few to tell what it computes")
        # Rows range from so small that epsilon decides their norm to very large.
        x = random(2, 3, width, scale=torch.logspace(-7, 4, 6, dtype=torch.float32).view(2, 3, 1))
        inputs = [x, random(2, 3, width, scale=3)] if gated else [x]

        def reference(form: NormForm, x: Tensor = x, gate: Tensor = inputs[-1]) -> Tensor:
            weight = None if name is None else trial.get_parameter(name)
            if gated:
                return hp_eager.gated_rms_norm(x, gate, weight, form.eps, **form.gate_options())
            return hp_eager.rms_norm(x, weight, form.eps, offset=float(form.zero_centred), group_size=form.group_size)

        outcome = Outcome(lambda: trial.forward(*inputs), inputs, trial, watch)
        epsilons = [number for number in sorted(watch.numbers) if 0 <= number < 1]
        # Without a weight the trial's width is not the real one, so it could not tell a group's size from their number.
        size = None if name is None else _group_size(trial, watch, inputs)
        forms = [NormForm(eps, name, centred, group_size=size) for eps in epsilons for centred in (False, True)]
        if gated:
            choices = product((True, False), ("silu", "sigmoid"), epsilons)
            forms = [NormForm(eps, name, False, {}, size, activation, order) for order, activation, eps in choices]
        form = outcome.find(forms, reference, "a gated RMS norm" if gated else "an RMS norm")
        dtypes = _dtypes(trial, watch, len(inputs), width, lambda *inputs: reference(form, *inputs))
    if watch.bounds:
        raise LeftAlone("it clamps, which an RMS norm does not")
    return form._replace(dtypes=dtypes)


def _group_size(trial: nn.Module, watch: Watch, inputs: list[Tensor]) -> int | None:
    """How many features the first result depends on, if that could be the size of one of several groups."""
    x = inputs[0]
    with torch.enable_grad():
        out = watch.run(trial.forward, *inputs)
        if not isinstance(out, Tensor) or out.shape != x.shape or not out.requires_grad:
            return None
        gradient = torch.autograd.grad(out[..., 0].sum(), x, materialize_grads=True)[0]
    size = int(gradient.flatten(0, -2).any(0).sum())
    return size if 1 < size < x.shape[-1] and x.shape[-1] % size == 0 else None


def unweighted_norm_eps(module: nn.Module, child: str) -> float:
    """The epsilon of a child that must be an RMS norm with no weight, because a fused parent will do its work."""
    norm = module.get_submodule(child)
    if not may_be_norm(norm, 1) or weight_shapes(norm):
        raise LeftAlone(f"its {child} is not an RMS norm without weights")
    try:
        form: NormForm = recognise_norm(norm)
    except LeftAlone as refusal:
        raise LeftAlone(f"its {child} is not an RMS norm: {refusal}") from refusal
    return form.eps


def _dtypes(
    trial: nn.Module, watch: Watch, count: int, width: int, reference: Callable[..., Any]
) -> dict[Mix, torch.dtype]:
    """The result's dtype for each mix in which the norm, given `count` inputs, still equals the reference."""
    dtypes = {}
    for mix in each_mix(trial, count + len(weight_shapes(trial))):
        # The first row is small enough to show an epsilon that depends on the dtype.
        sizes = torch.tensor([[1e-5 if torch.float64 in mix else 0.03], [1.0]], dtype=torch.float32)
        inputs = [random(2, width, scale=sizes).detach().to(dtype) for dtype in mix[:count]]
        try:
            found = result_dtypes(watch, trial.forward, reference, inputs, mix)
        except LeftAlone:
            if is_all_half(mix):
                raise
            continue
        if found is None and is_all_half(mix):
            raise LeftAlone(f"it computes something else in {mix[0]}")
        if is_all_half(mix) and found != mix[:1]:
            raise LeftAlone("its result does not have its input's dtype")
        # A gated norm's operator returns its input's dtype, and nothing casts that.
        if found is not None and (count == 1 or found == mix[:1]):
            dtypes[mix] = found[0]
    return dtypes
