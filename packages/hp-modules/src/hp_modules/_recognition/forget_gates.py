"""Forget gates: the logarithm of a decay for each key feature, from projections, a bias and a rate for each head.

With `z = projections(x) + bias` and `rate = exp(log_rate)`, that is `-rate softplus(z)` or `bound sigmoid(rate z)`.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from hp_modules._core.errors import LeftAlone
from hp_modules._recognition.dtypes import each_mix, result_dtypes
from hp_modules._recognition.memo import remembered_after
from hp_modules._recognition.probe import Outcome, Watch, on_the_host, random, trial_copy
from hp_modules._recognition.projections import Projection, projections_of
from hp_modules._recognition.purity import Purity
from hp_modules._recognition.structure import children_of, inputs_of, weight_shapes

# The rows of a trial reach past softplus's usual threshold of 20, but not to 88, where an exponential overflows.
_ROW_SIZES = (0.1, 1.0, 3.0, 8.0, 20.0, 60.0)


class ForgetGateForm(NamedTuple):
    projections: tuple[str, ...]  # in the order of their calls
    log_rate: str  # the name of the weight with H values
    bias: str  # that of the weight with H K values
    bound: float | None = None  # None is the form with softplus
    casts: bool = False  # The result has the input's dtype, and otherwise it is fp32.


def may_be_forget_gate(module: nn.Module) -> bool:
    if not 1 <= len(module._modules) <= 3 or len(shapes := weight_shapes(module)) != 2:
        return False
    heads, features = sorted(shape.numel() for shape in shapes.values())
    widths = projections_of(module)
    return (
        0 < heads < features
        and features % heads == 0
        and widths.keys() == children_of(module).keys()
        and any(width == features for _, width in widths.values())
        and inputs_of(module) == 1
    )


def _analyse(purity: Purity, module: nn.Module) -> None:
    purity.called = projections_of(module)
    purity.method("forward")


@remembered_after(_analyse)
def recognise_forget_gate(module: nn.Module) -> ForgetGateForm:
    """For a module that `may_be_forget_gate`."""
    shapes = weight_shapes(module)
    log_rate, bias = sorted(shapes, key=lambda name: shapes[name].numel())
    with on_the_host():
        trial, watch = _Trial(module), _GateWatch()
        x = trial.stand_in(torch.float32, torch.float32)
        outcome = Outcome(lambda: trial.run(x), [x, *trial.outputs.values()], trial.module, watch)
        order = tuple(name for name, _ in trial.calls)
        bounds = [None, *sorted(number for number in watch.numbers if number < 0)]
        forms = (ForgetGateForm(order, log_rate, bias, bound) for bound in bounds)
        form = outcome.find(forms, trial.reference, "a forget gate")
        if trial.module.forward(x).shape[2] != shapes[log_rate].numel():
            raise LeftAlone("its result is not laid out by heads")
        casts = _casts(trial, form, watch)
    if watch.bounds or not watch.saw_both_sides:
        raise LeftAlone("it clamps or branches where a forget gate does not")
    return form._replace(casts=casts)


def _casts(trial: "_Trial", form: ForgetGateForm, watch: Watch) -> bool:
    """Whether the result has the input's dtype. Autocast or an adapter may give the projections another."""
    found = {}
    for mix in each_mix(trial.module, 3):
        if torch.float64 not in mix:
            x = trial.stand_in(*mix[:2]).detach()
            found[mix] = result_dtypes(watch, trial.run, lambda x: trial.reference(form), [x], mix)
    if all(dtypes == (torch.float32,) for dtypes in found.values()):
        return False
    if all(dtypes == mix[:1] for mix, dtypes in found.items()):
        return True
    raise LeftAlone(
        "in half precision it computes something else, or its result has neither fp32 nor its input's dtype"
    )


class _GateWatch(Watch):
    """Softplus is often written as a choice at a threshold. A trial vouches for that only if it takes both branches."""

    def __init__(self) -> None:
        super().__init__(also_allowed=("softplus", "log", "log1p", "gt"))
        self.saw_both_sides = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if func.overloadpacket in (torch.ops.aten.gt, torch.ops.aten.gt_) and (result.all() or not result.any()):
            self.saw_both_sides = False
        return result


class _Trial:
    """A trial copy of a gate, whose projections return given tensors."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self._widths = trial_copy(module, ()), projections_of(module)
        self.calls: list[tuple[str, Tensor]] = []
        self.outputs: dict[str, Tensor] = {}

    def stand_in(self, dtype: torch.dtype, projected: torch.dtype) -> Tensor:
        """Give the projections results of the dtype `projected`, and return an input."""
        sizes = torch.tensor(_ROW_SIZES, dtype=torch.float32).view(2, 3, 1)
        for name, (_, width) in self._widths.items():
            spread = torch.linspace(-1, 1, width, dtype=torch.float32)[torch.randperm(width)]
            self.outputs[name] = (sizes * spread).to(projected).requires_grad_()
            self.module._modules[name] = Projection(name, self.outputs[name], self.calls)
        return random(2, 3, max(width for width, _ in self._widths.values())).to(dtype)

    def run(self, x: Tensor) -> Tensor:
        """The result as `[B, S, H K]`, provided that each projection got the one before it."""
        self.calls.clear()
        result: Tensor = self.module.forward(x)
        given = [x, *(self.outputs[name] for name, _ in self.calls)]
        is_chain = all(seen is expected for (_, seen), expected in zip(self.calls, given, strict=False))
        if not is_chain or sorted(name for name, _ in self.calls) != sorted(self._widths):
            raise LeftAlone("it does not call its projections one after another")
        if any(each._version for each in given):
            raise LeftAlone("it changes its input or a projection's result in place")
        return result.flatten(2, 3)

    def reference(self, form: ForgetGateForm) -> Tensor:
        rate = self.module.get_parameter(form.log_rate).float().exp().view(-1, 1)
        z = self.outputs[form.projections[-1]].float() + self.module.get_parameter(form.bias).float().flatten()
        z = z.unflatten(-1, (len(rate), -1))
        decay: Tensor = -rate * functional.softplus(z) if form.bound is None else form.bound * (rate * z).sigmoid()
        return decay.flatten(2)
