"""The log-probabilities and the divergence against verl's function and Liger's chunked losses."""

import functools
import importlib.metadata
import runpy

import pytest
import torch

import hp_ops
from hp_ops._conformance.cases import Draw
from hp_ops._conformance.compare import errors, evaluate
from hp_ops._ops.linear_log_probs.cases import labelled_case
from tools.bench.objectives import FROZEN, OBJECTIVES, batch, loss_and_peak

DEVICE = torch.accelerator.current_accelerator().type if torch.accelerator.is_available() else "cpu"


def assert_agree(ours, theirs):
    assert "d weight" in theirs
    assert {name: error for name, error in errors(ours, theirs).items() if error > 1e-5} == {}


@functools.cache
def verl_head():
    """The one file is run by itself, because importing the package would need Ray."""
    path = importlib.metadata.distribution("verl").locate_file("verl/utils/experimental/torch_functional.py")
    return runpy.run_path(str(path))["FusedLinearForPPO"]()


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_verl(backend):
    arguments = labelled_case((2, 40), 16, 300, spread=2.0, temperature=0.7)(Draw(torch.float32, DEVICE))
    arguments["labels"].clamp_(min=0)  # verl ignores none.
    head = verl_head()
    theirs = evaluate(lambda hidden, weight, labels, temperature: head(hidden, weight, labels, temperature), arguments)
    ours = evaluate(functools.partial(hp_ops.linear_log_probs, return_entropy=True, backend=backend), arguments)
    assert_agree(ours, {name: result.cpu() for name, result in theirs.items()})


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("name", OBJECTIVES)
def test_liger(name, backend, monkeypatch):
    monkeypatch.setenv("HP_OPS_BACKEND", f"linear_log_probs={backend},linear_divergence={backend}")
    inputs = batch(Draw(torch.float32, DEVICE), 4, 12, 16, 300)
    ours, theirs = (evaluate(function, inputs, frozen=FROZEN) for function in OBJECTIVES[name])
    assert_agree(ours, {name: result.cpu() for name, result in theirs.items()})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("sizes", [(2, 16, 256, 8192), (4, 96, 32, 8192)], ids=["short", "long"])
@pytest.mark.parametrize("name", OBJECTIVES)
def test_our_peak_is_no_higher_than_ligers(name, sizes, dtype):
    inputs = batch(Draw(dtype), *sizes)
    ours, theirs = (loss_and_peak(function, inputs)[1] for function in OBJECTIVES[name])
    assert 0 < ours <= theirs
