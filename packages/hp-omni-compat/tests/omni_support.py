"""Helpers for hp-omni-compat's tests."""

import os
import subprocess
import sys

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


def run_python(*arguments, path=()):
    path = os.pathsep.join(filter(None, [*map(str, path), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
