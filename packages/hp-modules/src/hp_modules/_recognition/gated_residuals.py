"""Gated residuals, which read a token's n residual streams x. With `y = norm(x)`:

    block's input = mean over the streams of sigmoid(up(silu(down(y) / n))) y
    write gates   = 2 sigmoid(inject(y) / n)

A module returns the first alone, or the first, x and the second.
"""

from collections.abc import Callable
from itertools import permutations
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

import hp_eager
from hp_modules._core.errors import LeftAlone
from hp_modules._core.function_copy import names_in, unwrap
from hp_modules._recognition.dtypes import Mix, mixes, result_dtypes
from hp_modules._recognition.memo import remembered_after
from hp_modules._recognition.probe import Outcome, Watch, on_the_host, random, trial_copy
from hp_modules._recognition.projections import Projection, projections_of
from hp_modules._recognition.purity import Purity
from hp_modules._recognition.structure import children_of, class_forward, inputs_of


class GatedResidualForm(NamedTuple):
    norm: str  # The first four are the names of children.
    down: str
    up: str
    inject: str | None
    width: int  # of all the streams together
    streams: int = 1

    def bottleneck(self, narrowed: Tensor) -> Tensor:
        """The input of `up`, from the result of `down`."""
        return functional.silu(narrowed / self.streams)

    def read(self, normed: Tensor, logits: Tensor, gated_mean: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """The block's input, `[..., D]`, from the results of the norm and of `up`, both `[..., n * D]`."""
        shape = (*normed.shape[:-1], self.streams, self.width // self.streams)
        return gated_mean(normed.reshape(shape), logits.reshape(shape))

    def write_gates(self, logits: Tensor) -> Tensor:
        """`[..., n]`, from the result of `inject`."""
        return 2 * torch.sigmoid(logits / self.streams)


def _layouts(module: nn.Module) -> list[GatedResidualForm]:
    """Each way in which the module's children could be a norm and the projections, by their widths."""
    widths = projections_of(module)
    others = [name for name in children_of(module) if name not in widths]
    if len(others) != 1 or len(widths) not in (2, 3):
        return []
    return [
        GatedResidualForm(others[0], down, up, next(iter(rest), None), widths[down][0])
        for down, up, *rest in permutations(widths)
        if widths[down] == widths[up][::-1] and all(widths[name][0] == widths[down][0] for name in rest)
    ]


def may_be_gated_residual(module: nn.Module) -> bool:
    """An adapter or a squeeze-and-excitation block has the same children, but takes no sigmoid and mean of its own."""
    if len(module._modules) not in (3, 4) or module._parameters or inputs_of(module) != 1:
        return False
    code = getattr(unwrap(class_forward(module)), "__code__", None)
    return code is not None and {"sigmoid", "mean"} <= names_in(code) and bool(_layouts(module))


def _analyse(purity: Purity, module: nn.Module) -> None:
    layout = _layouts(module)[0]
    purity.called = {layout.norm: (layout.width, layout.width), **projections_of(module)}
    purity.method("forward")


@remembered_after(_analyse)
def recognise_gated_residual(module: nn.Module) -> GatedResidualForm:
    """The children stay black boxes, which the fused forward calls. Only what lies between them is recognised."""
    refusals = []
    for layout in _layouts(module):
        try:
            with on_the_host():
                return _try_layout(module, layout)
        except LeftAlone as refusal:
            refusals.append(refusal)
    raise refusals[0]  # The first layout has the children in the order in which they were made.


def _try_layout(module: nn.Module, layout: GatedResidualForm) -> GatedResidualForm:
    trial, watch = _Trial(module, layout), Watch()
    x = trial.stand_in((torch.float32,) * 2)
    outcome = Outcome(lambda: trial.run(x), [x, *trial.outputs.values()], trial.module, watch)
    streams = x.numel() // max(trial.run(x)[1].numel(), 1)
    forms = [layout._replace(streams=streams)] if streams and trial.is_wired(x) else []
    form = outcome.find(forms, lambda form: trial.reference(form, x), "the gates of residual streams")
    for mix in mixes(2):
        if not trial.agrees_in(mix, form, watch):
            raise LeftAlone(f"it computes something else with streams in {mix[0]} and projections in {mix[1]}")
    if watch.bounds:
        raise LeftAlone("it clamps, which a gated residual does not")
    return form


class _Trial:
    """A trial copy of a gated residual, whose children return random tensors."""

    def __init__(self, module: nn.Module, layout: GatedResidualForm) -> None:
        self.module, self._layout = trial_copy(module, ()), layout
        self._widths = {name: width for name, (_, width) in projections_of(module).items()}
        self.calls: list[tuple[str, Tensor]] = []
        self.outputs: dict[str, Tensor] = {}

    def stand_in(self, mix: Mix) -> Tensor:
        """Give the children new results, and return an input. `mix` has the streams' and the projections' dtypes."""
        norm, width = self._layout.norm, self._layout.width
        self.outputs = {name: random(2, 3, size, scale=3).to(mix[1]) for name, size in self._widths.items()}
        self.outputs[norm] = random(2, 3, width).to(mix[0])
        for name, output in self.outputs.items():
            self.module._modules[name] = Projection(name, output, self.calls)
        return random(2, 3, width).to(mix[0])

    def run(self, x: Tensor) -> list[Tensor]:
        """The input of `up`, and then the module's results."""
        self.calls.clear()
        result = self.module.forward(x)
        results = list(result) if type(result) is tuple and len(result) > 1 else [result]
        if not all(isinstance(each, Tensor) for each in results):
            raise LeftAlone("it returns neither a tensor nor a tuple of them")
        if sorted(name for name, _ in self.calls) != sorted(self.outputs):
            raise LeftAlone("it does not call each of its children once")
        if any(output._version for output in self.outputs.values()):
            raise LeftAlone("it changes a child's result in place")
        return [dict(self.calls)[self._layout.up], *results]

    def is_wired(self, x: Tensor) -> bool:
        """Whether the last run gave x to the norm, and the norm's result to `down` and `inject`."""
        form = self._layout
        inputs, readers = dict(self.calls), [name for name in (form.down, form.inject) if name is not None]
        return inputs[form.norm] is x and all(inputs[name] is self.outputs[form.norm] for name in readers)

    def reference(self, form: GatedResidualForm, x: Tensor) -> list[Tensor]:
        mixed = form.read(self.outputs[form.norm], self.outputs[form.up], hp_eager.gated_mean)
        rest = [] if form.inject is None else [x, form.write_gates(self.outputs[form.inject])]
        return [form.bottleneck(self.outputs[form.down]), mixed, *rest]

    def agrees_in(self, mix: Mix, form: GatedResidualForm, watch: Watch) -> bool:
        x = self.stand_in(mix).detach()
        found = result_dtypes(watch, self.run, lambda x: self.reference(form, x), [x], mix)
        return found == tuple(each.dtype for each in self.reference(form, x)) and self.is_wired(x)
