"""Run an operator forward and backward, and measure how far it is from the reference."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from hp_ops._conformance.cases import Suite

# Named results: "output 0", "output 1", ..., and "d <argument>".
Results = dict[str, Tensor]


def is_floating(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def with_leaves(arguments: Mapping[str, Any], frozen: Collection[str] = ()) -> dict[str, Any]:
    """The same storages and strides, with the floating tensors as fresh leaves."""
    return {
        name: value.detach().requires_grad_(name not in frozen) if is_floating(value) else value
        for name, value in arguments.items()
    }


def outputs_of(result: Any) -> list[Tensor]:
    return [output for output in (result if isinstance(result, tuple) else (result,)) if output is not None]


def incoming_gradient(output: Tensor) -> Tensor:
    """Fixed values that every floating dtype holds exactly."""
    generator = torch.Generator().manual_seed(output.dim())
    return (torch.randint(1, 97, output.shape, generator=generator) / 32 - 1.515625).to(output.device, output.dtype)


def evaluate(
    function: Callable[..., Any],
    arguments: Mapping[str, Any],
    *,
    frozen: Collection[str] = (),
    gradient: Callable[[Tensor], Tensor] = incoming_gradient,
) -> Results:
    leaves = with_leaves(arguments, frozen)
    outputs = outputs_of(function(**leaves))
    results = {f"output {index}": output.detach() for index, output in enumerate(outputs)}
    roots = [output for output in outputs if output.requires_grad]
    wanted = {name: value for name, value in leaves.items() if is_floating(value) and value.requires_grad}
    if roots:
        gradients = torch.autograd.grad(
            roots, list(wanted.values()), [gradient(root) for root in roots], allow_unused=True
        )
        results |= {f"d {name}": value for name, value in zip(wanted, gradients, strict=True) if value is not None}
    return results


def expected_results(
    suite: Suite,
    arguments: Mapping[str, Any],
    *,
    frozen: Collection[str] = (),
    gradient: Callable[[Tensor], Tensor] = incoming_gradient,
    function: Callable[..., Any] | None = None,
) -> Results:
    """The reference's results, in float64 on the host. `function` takes the place of the suite's operator."""
    exact = {
        name: value.to("cpu", torch.float64 if is_floating(value) else value.dtype)
        if isinstance(value, Tensor)
        else value
        for name, value in arguments.items()
    }
    return evaluate(function or suite.function, {**exact, "backend": "eager"}, frozen=frozen, gradient=gradient)


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """The norm of the difference over the norm of `expected`. Integers, infinities and NaNs must match exactly."""
    actual = actual.cpu()
    if actual.shape != expected.shape:
        return math.inf
    if not expected.is_floating_point():
        return 0.0 if torch.equal(actual, expected) else math.inf
    actual, finite = actual.double(), expected.isfinite()
    if not torch.allclose(actual[~finite], expected[~finite].double(), equal_nan=True):
        return math.inf
    distance, size = float((actual[finite] - expected[finite]).norm()), float(expected[finite].norm())
    # A result that cancels to zero in float64 leaves only noise to divide by: judge it absolutely.
    error = distance / size if size > 1e-12 else distance
    return math.inf if math.isnan(error) else error


def errors(actual: Results, expected: Results) -> dict[str, float]:
    """The relative error of each result; infinite for one that only one side has."""
    return {
        name: relative_error(actual[name], expected[name]) if name in actual and name in expected else math.inf
        for name in {**expected, **actual}
    }
