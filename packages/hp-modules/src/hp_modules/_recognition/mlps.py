"""Gated MLPs: `down(gate(gate_proj(x), up_proj(x)))`, with the first two projections separate or packed in one."""

from collections.abc import Collection, Mapping
from itertools import permutations
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hp_modules._core.errors import LeftAlone
from hp_modules._recognition.dtypes import HALVES, Mix, is_all_half, mixes, result_dtypes
from hp_modules._recognition.gating import Gating, gatings, limit_seen, magnitudes, skipped_children
from hp_modules._recognition.memo import remembered_after
from hp_modules._recognition.probe import Outcome, Watch, on_the_host, random, trial_copy
from hp_modules._recognition.projections import Projection, projections_of
from hp_modules._recognition.purity import Purity
from hp_modules._recognition.structure import inputs_of


class MLPForm(NamedTuple):
    inputs: tuple[str, ...]  # the gate's and the up projection's names, or that of the one that gives both
    down: str
    gating: Gating
    skipped: tuple[tuple[str, type], ...]  # the children that the fused forward does not call
    dropout: float | None = None  # the rate of a dropout after the down projection
    takes_any_mix: bool = True  # Otherwise it is known only for projections that keep their input's dtype.


def may_be_mlp(module: nn.Module) -> bool:
    """Whether the module's linear layers have the widths of a gated MLP's."""
    if (
        not 2 <= len(module._modules) <= 5
        or module._parameters
        or isinstance(module, nn.ModuleList)
        or inputs_of(module) != 1
    ):
        return False
    widths = list(projections_of(module).values())
    return len(widths) in (2, 3) and any(
        all(width == (inputs[0][0], down[0] * 2 // len(inputs)) for width in inputs)
        for down, *inputs in permutations(widths)
    )


class _DropoutRecorder(TorchFunctionMode):
    """Leaves dropout out of a trial, and keeps the input, rate and training flag of each call."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Tensor, float, bool]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not nn.functional.dropout:
            return func(*args, **(kwargs or {}))
        self.calls.append((args[0], kwargs["p"], kwargs["training"]))
        return args[0]


def _analyse(purity: Purity, module: nn.Module) -> None:
    purity.called = projections_of(module)
    purity.method("forward")


@remembered_after(_analyse)
def recognise_mlp(module: nn.Module) -> MLPForm:
    """The projections stay black boxes, which the fused forward calls. Only what lies between them is recognised."""
    skipped = skipped_children(module, tuple(projections_of(module)))
    if any(issubclass(kind, nn.Dropout) for _, kind in skipped):  # Trainers switch these off, one by one.
        raise LeftAlone("it holds a Dropout module")
    with on_the_host():
        trial, watch = _Trial(module, dict(skipped)), Watch()
        for dtype in HALVES:  # Clamps and branches may be there for half precision alone.
            watch.run(trial.product, trial.stand_in(torch.ones(6, dtype=torch.float32), dtype, {}))
        half_bounds, watch.bounds = watch.bounds, set()
        x = trial.stand_in(magnitudes(max(map(abs, half_bounds), default=None)), torch.float32, {})
        *inputs, down = (name for name, _ in trial.calls)
        outcome = Outcome(lambda: trial.product(x), [x, *trial.outputs.values()], trial.module, watch)
        if limit_seen(watch) is None and half_bounds:
            raise LeftAlone("it clamps in half precision only")
        if trial.rates[False] != trial.rates[True]:
            raise LeftAlone("its dropout depends on more than the training mode")
        watch.bounds |= half_bounds
        forms = (
            MLPForm(order, down, gating, skipped, next(iter(trial.rates[True]), None))
            for gating in gatings(watch, with_variants=False)
            for order in permutations(inputs)
        )
        form = outcome.find(forms, trial.reference, "a SiLU- or GELU-gated MLP")
        unequal = [mix for mix in mixes(1 + len(inputs)) if not trial.agrees_in(mix, form, watch.bounds)]
    for mix in unequal:
        if is_all_half(mix) or torch.float64 in mix:
            raise LeftAlone(f"it computes something else in {mix[0]}")
    return form._replace(takes_any_mix=not unequal)


class _Trial:
    """A trial copy of an MLP, whose projections return random tensors."""

    def __init__(self, module: nn.Module, children: Collection[str]) -> None:
        self.module, self._widths = trial_copy(module, children), projections_of(module)
        self.calls: list[tuple[str, Tensor]] = []
        self.outputs: dict[str, Tensor] = {}
        self.rates: dict[bool, list[float]] = {}  # of dropout, by the training mode

    def stand_in(self, sizes: Tensor, dtype: torch.dtype, dtypes: Mapping[str, torch.dtype]) -> Tensor:
        """Give the projections results with rows of these `sizes`, and return an input. `dtype` is the default."""
        for name, (_, width) in self._widths.items():
            self.outputs[name] = random(2, 3, width, scale=sizes.view(2, 3, 1)).to(dtypes.get(name, dtype))
            self.module._modules[name] = Projection(name, self.outputs[name], self.calls)
        return random(2, 3, min(width for width, _ in self._widths.values())).to(dtype)

    def product(self, x: Tensor) -> Tensor:
        """The input of the last projection, provided that the others got `x` and that its result is the MLP's."""
        calls, training = self.calls, self.module.training
        calls.clear()
        with _DropoutRecorder() as dropouts:
            result = self.module.forward(x)
        if len(dropouts.calls) > 1 or any(t is not result or on != training for t, _, on in dropouts.calls):
            raise LeftAlone("it has dropout elsewhere than on its result")
        self.rates[training] = [rate for _, rate, _ in dropouts.calls]
        in_order = sorted(name for name, _ in calls) == sorted(self._widths) and all(t is x for _, t in calls[:-1])
        if not in_order or result is not self.outputs[calls[-1][0]]:
            raise LeftAlone("it does more than gate its projections")
        if x._version or any(output._version for output in self.outputs.values()):
            raise LeftAlone("it changes its input or its result in place")
        return calls[-1][1]

    def reference(self, form: MLPForm) -> Tensor:
        return form.gating.reference(torch.cat([self.outputs[name] for name in form.inputs], -1))

    def agrees_in(self, mix: Mix, form: MLPForm, bounds: set[float]) -> bool:
        """`mix` has the dtypes of the input and of the projections' results, which autocast or an adapter may set."""
        dtypes = {**dict(zip(form.inputs, mix[1:], strict=True)), form.down: mix[1]}
        x, watch = self.stand_in(torch.ones(6, dtype=torch.float32), mix[0], dtypes).detach(), Watch()
        try:
            found = result_dtypes(watch, self.product, lambda x: self.reference(form), [x], mix)
        except LeftAlone:
            return False
        return found == (torch.promote_types(mix[1], mix[-1]),) and watch.bounds <= bounds
