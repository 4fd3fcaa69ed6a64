"""Helpers for hp-omni-compat's tests."""

import os
import subprocess
import sys

import pytest
import torch


def normal(*shape, dtype=torch.float32, scale=1.0):
    return (torch.randn(shape) * scale).to(dtype)


def as_tuple(result):
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def is_floating(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def incoming(output):
    """Values that every dtype holds exactly, with the strides reversed."""
    values = torch.randint(-8, 9, output.shape[::-1], generator=torch.Generator().manual_seed(output.dim())) / 8
    return values.to(output.dtype).permute(*reversed(range(output.dim())))


def leaves_of(arguments, dtype=None):
    return {
        name: value.detach().to(dtype or value.dtype).requires_grad_() if is_floating(value) else value
        for name, value in arguments.items()
    }


def differentiate(function, arguments, dtype=None):
    """The outputs by position and the gradients by name."""
    leaves = leaves_of(arguments, dtype)
    outputs = as_tuple(function(**leaves))
    torch.autograd.backward(outputs, [incoming(output) for output in outputs])
    gradients = {name: leaf.grad for name, leaf in leaves.items() if is_floating(leaf)}
    return dict(enumerate(output.detach() for output in outputs)) | gradients


def assert_near(actual, expected, tolerance):
    """By relative norm, for two dictionaries or two sequences of tensors."""
    actual, expected = (
        each if isinstance(each, dict) else dict(enumerate(as_tuple(each))) for each in (actual, expected)
    )
    assert actual.keys() == expected.keys()
    for name, wanted in expected.items():
        assert actual[name].shape == wanted.shape, name
        distance, size = (actual[name].double() - wanted.double()).norm(), wanted.double().norm()
        assert distance <= tolerance * size + 1e-30, f"{name}: {distance / size:.2e}"


def saved_by(function, arguments):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        function(**leaves_of(arguments))
    return saved


def assert_tensors_are_checked(op, arguments):
    """Each floating argument of a shim's operator in turn: as integers, on another device, and alone in float64."""
    names = [name for name, value in arguments.items() if is_floating(value)]
    for name in names:
        with pytest.raises(TypeError, match=f"^{name} must be float16"):
            op(**arguments | {name: arguments[name].long()})
    for name in names[1:]:
        with pytest.raises(ValueError, match=f"^{name} is on meta"):
            op(**arguments | {name: arguments[name].to("meta")})
        with pytest.raises(TypeError, match=f"^{name} is float64, so {names[0]}"):
            op(**arguments | {name: arguments[name].double()})
    widened = arguments | {names[0]: arguments[names[0]].double()}
    torch.library.opcheck(op.default, (), widened, test_utils="test_faketensor")


def run_python(*arguments, path=()):
    path = os.pathsep.join(filter(None, [*map(str, path), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
