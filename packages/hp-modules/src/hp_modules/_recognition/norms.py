"""RMS norms: `x / rms(x)`, perhaps times a weight or one plus a weight, perhaps times the SiLU of a gate."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import hp_eager
from hp_modules._core.errors import LeftAlone
from hp_modules._core.function_copy import names_in
from hp_modules._recognition.constants import Constant
from hp_modules._recognition.memo import reachable_functions, remembered
from hp_modules._recognition.probe import Outcome, Watch, is_close, on_the_host, random, trial_copy
from hp_modules._recognition.structure import children_of, inputs_of, weight_shapes

_WIDTH = 24  # for a norm with no weight to give one


class NormForm(NamedTuple):
    eps: Constant
    weight: str | None  # the parameter's name
    zero_centred: bool = False  # the scale is one plus the weight
    promotes: bool = False  # the result takes the weight's dtype where that is the wider one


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
        trial, watch = trial_copy(module), Watch()
        width = _WIDTH if name is None else len(trial.get_parameter(name))
        if width < 2:  # Over one feature or none, different norms give the same result.
            raise LeftAlone(f"its {name} has {width} values, which are too few to tell what it computes")
        # Rows range from so small that epsilon decides their norm to very large.
        x = random(2, 3, width, scale=torch.logspace(-7, 4, 6, dtype=torch.float32).view(2, 3, 1))
        inputs = [x, random(2, 3, width, scale=3)] if gated else [x]

        def reference(form: NormForm, x: Tensor = x, gate: Tensor = inputs[-1]) -> Tensor:
            weight = None if name is None else trial.get_parameter(name)
            if gated:
                return hp_eager.gated_rms_norm(x, gate, weight, form.eps.value)
            return hp_eager.rms_norm(x, weight, form.eps.value, offset=float(form.zero_centred))

        outcome = Outcome(lambda: trial(*inputs), inputs, trial, watch)
        epsilons = [Constant.of(module, number) for number in sorted(watch.numbers) if 0 <= number < 1]
        forms = [NormForm(eps, name, centred) for eps in epsilons for centred in (False, True)]
        form = outcome.find(forms, reference, "a gated RMS norm" if gated else "an RMS norm")
        form = form._replace(promotes=_promotes(trial, watch, gated, width, lambda *inputs: reference(form, *inputs)))
    if watch.bounds:
        raise LeftAlone("it clamps, which an RMS norm does not")
    return form


def unweighted_norm_eps(module: nn.Module, child: str) -> Constant:
    """The epsilon of a child that must be an RMS norm with no weight, because a fused parent will do its work."""
    norm = module.get_submodule(child)
    if not may_be_norm(norm, 1) or weight_shapes(norm):
        raise LeftAlone(f"its {child} is not an RMS norm without weights")
    try:
        form: NormForm = recognise_norm(norm)
    except LeftAlone as refusal:
        raise LeftAlone(f"its {child} is not an RMS norm: {refusal}") from refusal
    return form.eps


def _promotes(trial: nn.Module, watch: Watch, gated: bool, width: int, reference: Callable[..., Any]) -> bool:
    """Run the norm in half precision too, where it may take other branches, and see which dtype it returns."""
    dtypes = []
    for dtype, weight_dtype in ((torch.float16, None), (torch.bfloat16, None), (torch.bfloat16, torch.float32)):
        inputs = [random(2, width).to(dtype) for _ in range(1 + gated)]
        result = watch.run(trial.to(weight_dtype or dtype), *inputs)
        if not is_close(result, reference(*inputs), 5e-2):
            raise LeftAlone(f"it computes something else in {dtype}")
        dtypes.append(result.dtype)
    if dtypes[:2] != [torch.float16, torch.bfloat16] or (gated and dtypes[2] != torch.bfloat16):
        raise LeftAlone("its result does not have its input's dtype")
    return bool(dtypes[2] == torch.float32)
