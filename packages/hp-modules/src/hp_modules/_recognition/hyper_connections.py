"""Hyper-connections: gates over a token's n residual streams, from one projection of those streams, normalised.

A module has the gates that read the streams. It may also have those that write them, and a matrix that mixes them.
"""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from itertools import permutations, product
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves

import hp_eager
from hp_modules._core.errors import LeftAlone
from hp_modules._recognition.dtypes import Mix, each_mix, is_all_half, result_dtypes
from hp_modules._recognition.memo import remembered_in_fp32
from hp_modules._recognition.probe import Outcome, TrialFailed, Watch, on_the_host, random, trial_copy
from hp_modules._recognition.structure import children_of, inputs_of, weight_shapes

Number = str | float  # a value, or during a trial the path of the attribute that holds it


class HyperConnectionForm(NamedTuple):
    weights: tuple[str, ...]  # the names of `mhc_pre`'s phi, alpha and bias
    streams: int
    results: tuple[int, ...]  # what it returns, of h_in (0), h_post (1) and h_res (2)
    norm_eps: Number = 0.0
    hc_eps: Number = 0.0
    post_gain: Number = 2.0  # by which h_post multiplies its sigmoid
    post_has_eps: bool = False
    iterations: Number | None = None  # of Sinkhorn's
    mixes: tuple[Mix, ...] = ()  # the dtypes of the streams and the weights for which a trial has shown it

    def compute(self, module: nn.Module, x: Tensor, library: ModuleType, backends: Mapping[str, str]) -> Any:
        """The module's results for x, `[B, S, n, D]`. `library` is hp_ops, or hp_eager with no `backends`."""
        options = {operator: {"backend": backend} for operator, backend in backends.items()}
        phi, alpha, bias = (getattr(module, name) for name in self.weights)
        if unused := self.streams * (self.streams + 2) - bias.shape[0]:  # Zeros stand for the gates that it lacks.
            phi, bias = functional.pad(phi, (0, 0, 0, unused)), functional.pad(bias, (0, unused))
            alpha = functional.pad(alpha, (0, 3 - alpha.shape[0]))
        eps, norm_eps = _read(module, self.hc_eps), _read(module, self.norm_eps)
        iters = 0 if self.iterations is None else max(_read(module, self.iterations), 1)  # One step is always taken.
        # Huawei's kernel does both in one call, but a call has only one back end.
        joined = iters if backends.get("mhc_pre") == backends.get("sinkhorn") else 0
        h_in, h_post, h_res = library.mhc_pre(
            x, phi, alpha, bias, norm_eps=norm_eps, hc_eps=eps, sinkhorn_iters=joined, **options.get("mhc_pre", {})
        )
        if len(self.results) == 1:
            return h_in
        if self.post_gain != 2:
            h_post = h_post * (_read(module, self.post_gain) / 2)
        if self.post_has_eps:
            h_post = h_post + eps
        if iters and not joined:
            h_res = library.sinkhorn(h_res, iters=iters, eps=eps, **options.get("sinkhorn", {}))
        return tuple((h_in, h_post, h_res)[index] for index in self.results)


def _read(module: nn.Module, number: Number | None) -> Any:
    return functools.reduce(getattr, number.split("."), module) if isinstance(number, str) else number


def may_be_hyper_connection(module: nn.Module) -> bool:
    return any(_layouts(module)) and inputs_of(module) == 1


def _layouts(module: nn.Module) -> Iterator[HyperConnectionForm]:
    """Each way in which the module's three weights could be a projection, its scales and its biases."""
    shapes = weight_shapes(module)
    for names in permutations(shapes) if sorted(map(len, shapes.values())) == [1, 1, 2] else ():
        phi, alpha, bias = (shapes[name] for name in names)
        if len(phi) == 2 and bias == phi[:1] and 1 <= alpha[0] <= 3:
            for n in range(1, bias[0] + 1):
                if (n, 2 * n, n * (n + 2))[alpha[0] - 1] == bias[0] and phi[1] % n == 0:
                    yield HyperConnectionForm(names, n, tuple(range(alpha[0])))


@remembered_in_fp32
def recognise_hyper_connection(module: nn.Module) -> HyperConnectionForm:
    for name, child in children_of(module).items():
        if children_of(child) or weight_shapes(child):
            raise LeftAlone(f"its {name} is not a norm without weights")
    with on_the_host():
        forms = [form for layout in _layouts(module) for form in _forms_of(module, layout)]
    if not forms:
        with_norm = "".join(f" with its {name}" for name in children_of(module))
        raise LeftAlone(f"it does not compute a hyper-connection's gates{with_norm}")
    return forms[0]


def _forms_of(module: nn.Module, layout: HyperConnectionForm) -> Iterator[HyperConnectionForm]:
    """A misplaced epsilon hardly changes the result, nor does a wrong count of iterations once they converge.

    So the form is found with large epsilons and two iterations, and then checked with the module's own settings.
    """
    trial = _trial(module, layout)
    width = trial.get_parameter(layout.weights[0]).shape[1] // layout.streams
    x = random(2, 3, layout.streams, width, scale=torch.logspace(-5, 3, 6, dtype=torch.float32).view(2, 3, 1, 1))
    actual, watch = _outcome(trial, x)
    floats = {
        f"{path}.{name}".removeprefix("."): value
        for path, part in trial.named_modules()
        for name, value in vars(part).items()
        if type(value) is float
    }
    literals = sorted(number for number in watch.numbers - {*floats.values()} if 0 < number < 1)
    epsilons: list[Number] = [*sorted(floats, key=floats.__getitem__), *literals]
    integers = [name for name, value in vars(trial).items() if type(value) is int and value in watch.numbers]
    gains: list[Number] = [2.0, *floats, *integers] if len(layout.results) > 1 else [2.0]
    shapes = [(width,), (layout.streams,), (layout.streams, layout.streams)]
    returned = [result.shape[2:] for result in tree_leaves(trial.forward(x))]
    orders = [order for order in permutations(layout.results) if [shapes[index] for index in order] == returned]
    counts = [name for name, value in vars(trial).items() if type(value) is int and "iter" in name]
    for count in counts if len(layout.results) == 3 else [None]:
        changed = _trial(module, layout)
        for index, path in enumerate(floats):
            owner, _, name = path.rpartition(".")
            vars(changed.get_submodule(owner))[name] = 0.1 + 0.07 * index
        vars(changed).update({count: 2} if count else {})
        outcome, _ = _outcome(changed, x)
        choices = product(gains, (False, True), orders, epsilons, [*epsilons, 0.0])
        for gain, has_eps, results, norm_eps, hc_eps in choices:
            form = HyperConnectionForm(layout.weights, layout.streams, results, norm_eps, hc_eps, gain, has_eps, count)
            if _matches(outcome, form, changed, x) and _matches(actual, form, trial, x):
                numbers = ("norm_eps", "hc_eps", "post_gain", "iterations")
                values = {name: _read(trial, getattr(form, name)) for name in numbers}
                yield form._replace(**values, mixes=_mixes(form, trial, x))
                return


def _trial(module: nn.Module, layout: HyperConnectionForm) -> Any:
    trial = trial_copy(module)
    phi = trial.get_parameter(layout.weights[0])
    phi.data *= phi.shape[1] ** -0.5  # Larger logits would saturate the gates.
    return trial


def _outcome(trial: nn.Module, x: Tensor) -> tuple[Outcome, Watch]:
    watch = Watch(also_allowed=["_softmax"])
    outcome = Outcome(lambda: trial.forward(x), [x], trial, watch)
    if watch.bounds:
        raise LeftAlone("it clamps, which a hyper-connection does not")
    return outcome, watch


def _matches(outcome: Outcome, form: HyperConnectionForm, trial: nn.Module, x: Tensor) -> bool:
    return outcome.matches(lambda: form.compute(trial, x, hp_eager, {}))


def _mixes(form: HyperConnectionForm, trial: nn.Module, x: Tensor) -> tuple[Mix, ...]:
    def reference(x: Tensor) -> Any:
        return form.compute(trial, x, hp_eager, {})

    found, row = [], x[1:, :1].detach()
    for mix in each_mix(trial, 2):
        watch, streams = Watch(also_allowed=["_softmax"]), row.to(mix[0])
        ours = tuple(result.dtype for result in tree_leaves(reference(streams)))
        with contextlib.suppress(TrialFailed):
            if result_dtypes(watch, trial.forward, reference, [streams], mix) == ours and not watch.bounds:
                found.append(mix)
    if not any(map(is_all_half, found)):
        raise LeftAlone("in half precision its gates are not fp32, or its block's input is")
    return tuple(found)
