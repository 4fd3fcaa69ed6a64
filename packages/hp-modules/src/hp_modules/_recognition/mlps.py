"""Gated MLPs: `down(gate(gate_proj(x), up_proj(x)))`, with the first two projections separate or packed in one."""

from itertools import permutations
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hp_modules._core.errors import LeftAlone
from hp_modules._recognition.constants import Constant
from hp_modules._recognition.gating import Gating, gatings, limit_seen, magnitudes, skipped_children
from hp_modules._recognition.memo import remembered
from hp_modules._recognition.probe import Outcome, Watch, on_the_host, random, trial_copy
from hp_modules._recognition.structure import children_of, inputs_of


class MLPForm(NamedTuple):
    inputs: tuple[str, ...]  # the gate's and the up projection's names, or that of the one that gives both
    down: str
    gating: Gating
    skipped: tuple[tuple[str, type], ...]  # the children that the fused forward does not call
    dropout: Constant | None = None  # the rate of a dropout after the down projection


def _projections(module: nn.Module) -> dict[str, tuple[int, int]]:
    """The input and output widths of each child that is a linear layer, or an adapter or wrapper around one."""
    widths = {}
    for name, child in children_of(module).items():
        layers: list[Any] = [
            part for part in child.modules() if hasattr(part, "in_features") and hasattr(part, "out_features")
        ]
        if layers and (layers[0] is child or len({(each.in_features, each.out_features) for each in layers}) == 1):
            widths[name] = layers[0].in_features, layers[0].out_features
    return widths


def may_be_mlp(module: nn.Module) -> bool:
    """Whether the module's linear layers have the widths of a gated MLP's."""
    if (
        not 2 <= len(module._modules) <= 5
        or module._parameters
        or isinstance(module, nn.ModuleList)
        or inputs_of(module) != 1
    ):
        return False
    widths = list(_projections(module).values())
    return len(widths) in (2, 3) and any(
        all(width == (inputs[0][0], down[0] * 2 // len(inputs)) for width in inputs)
        for down, *inputs in permutations(widths)
    )


class _Projection(nn.Module):
    """Stands for a projection in a trial. It returns a given tensor, and keeps its input in `calls`."""

    def __init__(self, name: str, output: Tensor, calls: list[tuple[str, Tensor]]) -> None:
        super().__init__()
        self.name, self.output, self.calls = name, output, calls
        vars(self)["_call_impl"] = self.forward

    def forward(self, x: Tensor) -> Tensor:
        self.calls.append((self.name, x))
        return self.output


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


@remembered
def recognise_mlp(module: nn.Module) -> MLPForm:
    """The projections stay black boxes, which the fused forward calls. Only what lies between them is recognised."""
    widths = _projections(module)
    skipped = skipped_children(module, tuple(widths))
    if any(issubclass(kind, nn.Dropout) for _, kind in skipped):  # Trainers switch these off, one by one.
        raise LeftAlone("it holds a Dropout module")
    with on_the_host():
        trial, watch = trial_copy(module, dict(skipped)), Watch()
        calls: list[tuple[str, Tensor]] = []
        outputs: dict[str, Tensor] = {}
        rates: dict[bool, list[Constant]] = {}

        def stand_in(sizes: Tensor) -> None:
            for name, (_, width) in widths.items():
                outputs[name] = random(2, 3, width, scale=sizes.view(2, 3, 1)).to(sizes.dtype)
                trial._modules[name] = _Projection(name, outputs[name], calls)

        def product(dtype: torch.dtype = torch.float32) -> Tensor:
            """The input of the last projection, provided that the others got the MLP's own input."""
            calls.clear()
            with _DropoutRecorder() as dropouts:
                result = trial(x := torch.zeros(2, 3, 1, dtype=dtype))
            if len(dropouts.calls) > 1 or any(t is not result or on != trial.training for t, _, on in dropouts.calls):
                raise LeftAlone("it has dropout elsewhere than on its result")
            rates[trial.training] = [Constant.of(module, rate) for _, rate, _ in dropouts.calls]
            in_order = sorted(name for name, _ in calls) == sorted(widths) and all(t is x for _, t in calls[:-1])
            if not in_order or result is not outputs[calls[-1][0]] or calls[-1][1].dtype != dtype:
                raise LeftAlone("it does more than gate its projections")
            if x._version or result._version:
                raise LeftAlone("it changes its input or its result in place")
            return calls[-1][1]

        for dtype in (torch.float16, torch.bfloat16):  # Clamps and branches may be there for half precision alone.
            stand_in(torch.ones(6, dtype=dtype))
            watch.run(product, dtype)
        half_bounds, watch.bounds = watch.bounds, set()
        stand_in(magnitudes(max(map(abs, half_bounds), default=None)))
        *inputs, down = (name for name, _ in calls)
        outcome = Outcome(product, [outputs[name] for name in inputs], trial, watch)
        if limit_seen(watch) is None and half_bounds:
            raise LeftAlone("it clamps in half precision only")
        watch.bounds |= half_bounds
        forms = (
            MLPForm(order, down, gating, skipped, *rates[True])
            for gating in gatings(module, watch, with_variants=False)
            for order in permutations(inputs)
        )

        def reference(form: MLPForm) -> Tensor:
            return form.gating.reference(module, torch.cat([outputs[name] for name in form.inputs], -1))

        return outcome.find(forms, reference, "a SiLU- or GELU-gated MLP")
