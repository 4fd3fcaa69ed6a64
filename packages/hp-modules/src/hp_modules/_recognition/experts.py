"""Gated experts whose weights are stacked on a first axis."""

import copy
import functools
import inspect
from collections.abc import Callable
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hp_modules._core.errors import LeftAlone
from hp_modules._core.fusion import find_fusion
from hp_modules._recognition.dtypes import Mix, each_mix, is_all_half, result_dtypes
from hp_modules._recognition.gating import Gating, gatings, limit_seen, magnitudes, skipped_children
from hp_modules._recognition.memo import remembered_after
from hp_modules._recognition.probe import Outcome, TrialFailed, Watch, on_the_host, random, trial_copy
from hp_modules._recognition.purity import Purity
from hp_modules._recognition.structure import inputs_of, weight_shapes

_HIDDEN, _INNER, _ROUTES = 10, 6, 2  # A trial has the real number of experts, and these small sizes.
_FLAGS = ("is_transposed", "has_bias", "has_post_expert_norm", "has_gate")  # of Transformers' grouped implementations


class ExpertsForm(NamedTuple):
    """The fields that end in `weight` or `bias` are parameters' names."""

    gate_up_weight: str
    down_weight: str
    transposed: bool  # the weights are [E, H, 2I] and [E, I, H], not [E, 2I, H] and [E, H, I]
    gate_up_bias: str | None = None
    down_bias: str | None = None
    gating: Gating = Gating()
    arguments: tuple[str, ...] = ()  # the names of the forward's arguments
    skipped: tuple[tuple[str, type], ...] = ()  # the children that the fused forward does not call
    mixes: tuple[Mix, ...] = ()  # the dtypes of the tokens, any routing weights and the weights that it may be given

    @property
    def routed(self) -> bool:
        """Whether the forward takes routes. Otherwise its one input is `[E * T, H]`, with T rows for every expert."""
        return len(self.arguments) == 3

    def tensors(self, module: nn.Module) -> tuple[Any, ...]:
        """The weights, as `[E, 2I, H]` and `[E, H, I]`, then the biases or None."""
        # Each is read only once, because LoRA on a parameter computes it again at each access.
        weights = [getattr(module, name) for name in (self.gate_up_weight, self.down_weight)]
        biases = [None if name is None else getattr(module, name) for name in (self.gate_up_bias, self.down_bias)]
        return *(weight.mT if self.transposed else weight for weight in weights), *biases


def may_be_experts(module: nn.Module) -> bool:
    stacked = [shape[0] for shape in weight_shapes(module).values() if len(shape) == 3]
    if len(stacked) < 2 or len(set(stacked)) != 1 or inputs_of(module) < 1:
        return False
    # Expert parallelism may leave a rank one expert of a module that is fused already.
    return stacked[0] > 1 or (stacked[0] == 1 and find_fusion(module) is not None)


def _layouts(shapes: dict[str, torch.Size]) -> list[ExpertsForm]:
    """The ways to read these parameters as packed gate and up projections, down projections, and their biases."""
    layouts = []
    for gate_up, down, transposed in product(shapes, shapes, (False, True)):
        if len(shapes[gate_up]) == len(shapes[down]) == 3:
            first, second = (shapes[name][:0:-1] if transposed else shapes[name][1:] for name in (gate_up, down))
            if first == (2 * second[1], second[0]):
                others = [name for name in shapes if name not in (gate_up, down)]
                for biases in [others, others[::-1]] if len(others) == 2 else [] if others else [[]]:
                    layouts.append(ExpertsForm(gate_up, down, transposed, *biases))  # type: ignore[arg-type]
    return layouts


def _analyse(purity: Purity, module: nn.Module) -> None:
    purity.contexts = [torch.no_grad]  # Transformers sorts the routes in such a block. A trial compares gradients.
    purity.method("forward")
    for name in ("num_experts", *_FLAGS):
        purity.attribute(purity.module, name)
    if _has_interface(module):
        purity.method("_apply_gate")


def _has_interface(module: nn.Module) -> bool:
    return hasattr(module, "is_transposed") and hasattr(module, "_apply_gate")


@remembered_after(_analyse)
def recognise_experts(module: nn.Module) -> ExpertsForm:
    arguments = tuple(inspect.signature(type(module).forward).parameters)[1 : 1 + inputs_of(module)]
    layouts = [
        each
        for each in _layouts(weight_shapes(module))
        if len(arguments) == 3 or (len(arguments) == 1 and not each.down_bias)
    ]
    refusals: list[LeftAlone] = []
    for layout in layouts:
        try:
            with on_the_host():
                return _try_layout(module, layout._replace(arguments=arguments, skipped=skipped_children(module)))
        except LeftAlone as refusal:
            refusals.append(refusal)
    # A wrong guess at the layout fails on its shapes, which says nothing about the module.
    refusals.sort(key=lambda refusal: isinstance(refusal, TrialFailed))
    raise (
        refusals[0]
        if refusals
        else LeftAlone("its weights are not packed gate and up projections and down projections")
    )


def _small_copy(module: Any, form: ExpertsForm) -> tuple[Any, int]:
    """A trial copy with narrow experts, and how many experts it has."""
    shapes = weight_shapes(module)
    # Under expert parallelism the weights' shapes are global, while `num_experts` counts this rank's.
    count = min(shapes[form.down_weight][0], getattr(module, "num_experts", shapes[form.down_weight][0]))
    weights = {form.gate_up_weight: (2 * _INNER, _HIDDEN), form.down_weight: (_HIDDEN, _INNER)}
    small = {name: (count, *(shape[::-1] if form.transposed else shape)) for name, shape in weights.items()}
    biases = {form.gate_up_bias: (count, 2 * _INNER), form.down_bias: (count, _HIDDEN)}
    trial = trial_copy(module, shapes=small | {name: shape for name, shape in biases.items() if name is not None})
    # The module may keep its widths in attributes, for reshaping.
    hidden, inner = shapes[form.down_weight][:0:-1] if form.transposed else shapes[form.down_weight][1:]
    for name, value in vars(module).items():
        if type(value) is int and value in (hidden, inner) and "num_" not in name:
            vars(trial)[name] = _HIDDEN if value == hidden and (hidden != inner or "hidden" in name) else _INNER
    if hasattr(getattr(trial, "config", None), "_experts_implementation_internal"):
        config = vars(trial)["config"] = copy.copy(trial.config)
        vars(config)["_experts_implementation_internal"] = "eager"  # This selects the class's own code.
    return trial, count


def _routes(module: nn.Module, count: int) -> Tensor:
    """`[6 * n, K]`. The stock code loops over the experts that are used, so a large number are not all used.

    Those that are include the ends, the middle, and any that the code or the module may single out by number.
    """
    literals = inspect.unwrap(type(module).forward).__code__.co_consts
    named = [number for number in (*literals, *vars(module).values()) if type(number) is int and 0 <= number < count]
    used = torch.tensor([0, count // 2, count - 1, *named]).unique()
    first = torch.arange(6 * -(-len(used) // 6))[:, None]
    routes: Tensor = used[(first + torch.arange(min(_ROUTES, len(used)))) % len(used)]
    return routes


def _try_layout(module: nn.Module, layout: ExpertsForm) -> ExpertsForm:
    (trial, count), watch = _small_copy(module, layout), Watch()
    if layout.routed:
        indices = _routes(module, count)
        routing = [indices, random(*indices.shape)]
    else:
        indices, routing = torch.arange(count).repeat_interleave(6)[:, None], []
    watch.run(trial.forward, random(len(indices), _HIDDEN), *routing)
    tokens = random(len(indices), _HIDDEN, scale=magnitudes(limit_seen(watch)).repeat(len(indices) // 6)[:, None])
    outcome = Outcome(lambda: trial.forward(tokens, *routing), [tokens, *routing[1:]], trial, watch)

    def reference(form: ExpertsForm, tokens: Tensor, *routing: Tensor) -> Tensor:
        gate_up, down, gate_up_bias, down_bias = (
            None if each is None else each[indices].float() for each in form.tensors(trial)
        )
        assert gate_up is not None
        assert down is not None
        projected = (gate_up * tokens[:, None, None]).sum(-1) + (0 if gate_up_bias is None else gate_up_bias)
        gated = form.gating.reference(projected)
        results: Tensor = (down * gated[:, :, None]).sum(-1) + (0 if down_bias is None else down_bias)
        return (results * routing[1][..., None] if routing else results).sum(1)

    forms = (layout._replace(gating=gating) for gating in gatings(watch, with_variants=True))
    form = outcome.find(forms, lambda form: reference(form, tokens, *routing), "SiLU- or GELU-gated experts")
    if _has_interface(trial):
        _check_interface(trial, form, watch)
    inputs = [random(*tokens.shape), *routing]
    return form._replace(mixes=_mixes(trial, inputs, functools.partial(reference, form), watch.bounds))


def _mixes(
    trial: nn.Module, inputs: list[Tensor], reference: Callable[..., Tensor], bounds: set[float]
) -> tuple[Mix, ...]:
    """The mixes in which the experts equal the reference in their tokens' dtype, or run only under autocast."""
    found = []
    for mix in each_mix(trial, 3 if len(inputs) == 3 else 2):
        watch, (tokens, *routing) = Watch(), (each.detach() for each in inputs)
        cast = [tokens.to(mix[0]), routing[0], routing[1].to(mix[1])] if routing else [tokens.to(mix[0])]
        try:
            is_same = result_dtypes(watch, trial.forward, reference, cast, mix) == mix[:1]
        except TrialFailed:  # A matrix product takes two dtypes only under autocast.
            is_same = mix[0] != mix[-1]
        # Code often guards against overflow with a clamp that it applies in half precision alone.
        if is_all_half(mix) and watch.bounds - bounds:
            raise LeftAlone("it clamps in half precision only")
        if is_same and watch.bounds <= bounds:
            found.append(mix)
    return tuple(found)


def _check_interface(trial: Any, form: ExpertsForm, watch: Watch) -> None:
    """Transformers' grouped implementations run in place of the forward, and go by these flags and `_apply_gate`."""
    flags = dict(zip(_FLAGS, (form.transposed, form.down_bias is not None, False, True), strict=True))
    gate_up = random(6, 2 * _INNER, scale=magnitudes(limit_seen(watch))[:, None])
    outcome = Outcome(lambda: trial._apply_gate(gate_up), [gate_up], trial, watch)
    same_limit = (limit_seen(watch) is None) == (form.gating.limit is None)
    same_flags = all(getattr(trial, name, value) == value for name, value in flags.items())
    if not (same_limit and same_flags and outcome.matches(lambda: form.gating.reference(gate_up))):
        raise LeftAlone("its forward and Transformers' grouped implementations would compute different things")
