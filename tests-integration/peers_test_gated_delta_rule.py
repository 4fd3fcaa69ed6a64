"""The gated delta rule and Kimi delta attention, each against two implementations that are not ours."""

import functools
import importlib.metadata
import inspect
import runpy

import pytest
import torch
from transformers.models.kimi_linear import modeling_kimi_linear
from transformers.models.qwen3_next import modeling_qwen3_next

import hp_ops
from hp_ops._conformance.cases import Draw
from hp_ops._conformance.compare import errors, evaluate, is_floating
from hp_ops._ops.gated_delta_rule.cases import repeating_case, rule_case
from hp_ops._ops.kimi_delta_attention import cases as kimi

DEVICE = torch.accelerator.current_accelerator().type if torch.accelerator.is_available() else "cpu"


@functools.cache
def fla_recurrence(name="gated_delta_rule"):
    """The one file is run by itself, because importing the package would load all of its GPU kernels."""
    path = importlib.metadata.distribution("fla-core").locate_file(f"fla/ops/{name}/naive.py")
    return runpy.run_path(str(path))[f"naive_recurrent_{name}"]


def fla(q, k, use_qk_l2norm_in_kernel, cu_seqlens, **others):
    """It has neither the norm nor grouped heads."""
    return fla_recurrence()(q=q, k=k, **others)


def transformers_fallback(q, k, v, **others):
    q, k = (tensor.repeat_interleave(v.shape[2] // q.shape[2], dim=2) for tensor in (q, k))
    return inspect.unwrap(modeling_qwen3_next.torch_chunk_gated_delta_rule)(q, k, v, **others)


@pytest.mark.parametrize("backend", ["eager", "torch", "triton"])
@pytest.mark.parametrize(
    ("peer", "case"),
    [
        (fla, rule_case(1, 130, (1, 1), (24, 20), normalize=False)),
        (fla, rule_case(2, 20, normalize=False, decay=0.0, scale=0.3)),
        (transformers_fallback, rule_case(1, 70, (2, 4), (8, 12))),
    ],
    ids=["FLA", "FLA, no decay", "Transformers"],
)
def test_results_and_gradients_agree(peer, case, backend):
    arguments = case(Draw(torch.float32, DEVICE))
    ours = evaluate(functools.partial(hp_ops.chunk_gated_delta_rule, backend=backend), arguments)
    theirs = {name: result.cpu() for name, result in evaluate(peer, arguments).items()}
    assert len(ours) == 8
    assert max(errors(ours, theirs).values()) < 1e-5


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize(
    "case",
    [
        repeating_case(128, noise=0.03, sizes=(128, 128), states=False),
        repeating_case(130, keys=2, rate=1.0, heads=(1, 2)),
    ],
    ids=["nearly one key", "two keys"],
)
def test_bf16_agrees_with_transformers_when_keys_repeat(case, backend):
    """Transformers' function gets the same values in fp32, since some releases normalise in the inputs' dtype."""
    arguments = case(Draw(torch.bfloat16, DEVICE))
    wide = {name: value.float() if is_floating(value) else value for name, value in arguments.items()}
    ours = evaluate(functools.partial(hp_ops.chunk_gated_delta_rule, backend=backend), arguments)
    theirs = {name: result.cpu() for name, result in evaluate(transformers_fallback, wide).items()}
    assert max(errors(ours, theirs).values()) < 5e-3


def fla_kda(use_qk_l2norm_in_kernel, cu_seqlens, q, k, **others):
    q, k = (modeling_kimi_linear.l2norm(tensor) for tensor in (q, k))
    return fla_recurrence("kda")(q=q, k=k, **others)


def transformers_kda(q, k, v, **others):
    q, k = (tensor.repeat_interleave(v.shape[2] // q.shape[2], dim=2) for tensor in (q, k))
    return inspect.unwrap(modeling_kimi_linear.chunk_kimi_delta_attention)(q, k, v, **others)


def assert_kda_agrees(backend, arguments, tolerance):
    wide = {name: value.float() if is_floating(value) else value for name, value in arguments.items()}
    ours = evaluate(functools.partial(hp_ops.chunk_kimi_delta_attention, backend=backend), arguments)
    assert {"output 0", "d q", "d k", "d v", "d g", "d beta"} <= ours.keys()
    for peer in (fla_kda, transformers_kda):
        theirs = {name: result.cpu() for name, result in evaluate(peer, wide).items()}
        assert max(errors(ours, theirs).values()) < tolerance, peer.__name__


KDA_BACKENDS = ["eager", "torch", pytest.param("triton", marks=pytest.mark.exhaustive)]


@pytest.mark.parametrize("backend", KDA_BACKENDS)
@pytest.mark.parametrize("decay", [0.0, 0.01, 5.0], ids=["no decay", "weak", "extreme"])
def test_kda_agrees_in_results_and_gradients(decay, backend):
    assert_kda_agrees(backend, kimi.rule_case(1, 130, (1, 2), (24, 20), decay=decay)(Draw(torch.float32, DEVICE)), 1e-4)


@pytest.mark.parametrize("backend", KDA_BACKENDS)
@pytest.mark.parametrize(
    "case",
    [kimi.repeating_case(128, noise=0.03, sizes=(128, 128), states=False), kimi.repeating_case(130, keys=2, rate=1.0)],
    ids=["nearly one key", "two keys"],
)
def test_kda_agrees_in_bf16_when_keys_repeat(case, backend):
    assert_kda_agrees(backend, case(Draw(torch.bfloat16, DEVICE)), 5e-3)
