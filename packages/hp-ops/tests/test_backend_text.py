"""Back ends given by operator: in HP_OPS_BACKEND, and in the text that hp-modules passes on."""

import pytest
import torch
from ops_support import DEVICE, SUITES, assert_matches_reference, draw_for, record_calls
from torch._subclasses.fake_tensor import FakeTensorMode

import hp_eager
import hp_ops
from hp_ops._core.chips import CHIPS
from hp_ops._core.simulation import Simulation, simulate
from hp_ops.backends import (
    Backend,
    Kernel,
    backend_for,
    check_backend_text,
    override_auto,
    record_backends,
    register,
    unregister,
)

X = torch.ones(2, 8, device=DEVICE)


def backends_of(**options):
    with record_backends() as ran:
        hp_ops.rms_norm(X, None, **options)
        hp_ops.swiglu(X, **options)
    return [backend for operator in ("rms_norm", "swiglu") for backend in ran[operator]]


def test_auto_follows_the_variable_whenever_it_is_set(monkeypatch):
    default = backends_of()
    monkeypatch.setenv("HP_OPS_BACKEND", " rms_norm = eager, swiglu=triton,\r\n")
    assert backends_of() == ["eager", "triton"]
    assert backends_of(backend="torch") == ["torch", "torch"]
    assert hp_ops.explain_backend(hp_ops.swiglu, X).passed_over["torch"] == "HP_OPS_BACKEND names triton"
    with override_auto("torch,rms_norm=triton"):
        assert backends_of() == ["triton", "torch"]
    monkeypatch.setenv("HP_OPS_BACKEND", "")
    assert backends_of() == default


def test_what_the_variable_names_never_falls_back(monkeypatch):
    monkeypatch.setenv("HP_OPS_BACKEND", "rms_norm=triton")
    with pytest.raises(ValueError, match=r"backend 'triton' cannot run rms_norm.*float64"):
        hp_ops.rms_norm(X.double(), None)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("rmsnorm=torch", "unknown operator 'rmsnorm'"),
        ("=torch", "unknown operator ''"),
        ("swiglu=fast", "unknown backend 'fast'"),
        ("swiglu=", "unknown backend ''"),
        ("attention=triton", "attention has no triton back end"),
        ("swiglu=torch,swiglu=eager", "gives swiglu two back ends"),
        ("torch,eager", "gives the other operators two back ends"),
        (",", "unknown backend ','"),
    ],
)
def test_a_bad_text_is_refused_with_its_cause(text, cause, monkeypatch):
    with pytest.raises(ValueError, match=cause):
        check_backend_text(text)
    monkeypatch.setenv("HP_OPS_BACKEND", text)
    with pytest.raises(ValueError, match=f"HP_OPS_BACKEND: .*{cause}"):
        hp_ops.rms_norm(X, None)


def test_a_name_alone_serves_the_operators_that_have_it():
    text = "triton,rms_norm=torch"
    assert [backend_for(name, text) for name in ("rms_norm", "swiglu", "attention")] == ["torch", "triton", "auto"]


@pytest.mark.parametrize("by_variable", [True, False])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("triton,swiglu=torch", ["torch", "triton", "torch", "triton"]),
        ("moe_experts=triton,moe_token_permute=torch", ["torch", "torch", "triton", "triton"]),
        ("torch,grouped_matmul=eager", ["eager", "torch", "torch", "torch"]),
        ("eager,grouped_matmul=torch", ["torch", "eager", "eager", "eager"]),
        ("torch,moe_experts=eager", ["eager"] * 5),
    ],
)
def test_the_steps_of_the_experts_follow_the_text(text, expected, by_variable, monkeypatch):
    suite = SUITES["moe_experts"]
    arguments = suite.cases["gpt-oss"](draw_for())
    if by_variable:
        monkeypatch.setenv("HP_OPS_BACKEND", text)
    backend = "auto" if by_variable else backend_for("moe_experts", text)
    assert_matches_reference(suite, backend, arguments)
    with record_backends() as ran:
        suite.function(**arguments, backend=backend)
    steps = ("grouped_matmul", "moe_token_permute", "swiglu", "moe_token_unpermute", "weighted_swiglu")
    assert ran == {step: {name} for step, name in zip(steps, expected, strict=False)}


@pytest.mark.skipif(torch.__version__ < "2.9", reason="this torch has no grouped product")
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", ["forward", "weighted_backward"]),
        ("swiglu=torch", []),
        ("triton,swiglu=eager", []),
        ("moe_experts=triton,swiglu=mine", []),
        ("torch,swiglu=triton", ["forward", "weighted_backward"]),
        ("swiglu=torch,weighted_swiglu=triton", ["weighted_backward"]),
        ("weighted_swiglu=torch", ["forward", "forward", "backward"]),
    ],
)
def test_an_entry_for_swiglu_holds_for_its_backward_in_the_experts(text, expected, monkeypatch):
    monkeypatch.setenv("HP_OPS_BACKEND", text)
    register(Backend("mine", {"swiglu": Kernel(hp_eager.swiglu)}))
    launches = []
    try:
        with FakeTensorMode(), simulate(Simulation(CHIPS["cuda"], on_launch=launches.append)):
            shapes = (64, 32), (64, 2), (4, 32, 32), (4, 32, 16)
            tokens, probs, *weights = (torch.empty(shape, dtype=torch.bfloat16).requires_grad_() for shape in shapes)
            indices = torch.empty(64, 2, dtype=torch.long)
            record_calls(lambda: hp_ops.moe_experts(tokens, indices, probs, *weights).sum().backward())
    finally:
        unregister("mine")
    assert [each.name for each in launches if ".swiglu." in each.module] == expected


def test_a_plug_in_serves_only_while_it_is_registered():
    default = backends_of()
    for _ in range(2):
        register(Backend("mine", {"swiglu": Kernel(hp_eager.swiglu)}, priority={DEVICE: 50}))
        assert backends_of() == [default[0], "mine"]
        unregister("mine")
        assert backends_of() == default
    for name in ("mine", "torch"):
        with pytest.raises(ValueError, match="no backend that was added"):
            unregister(name)


def test_a_compiled_call_follows_the_variable(monkeypatch):
    monkeypatch.setenv("HP_OPS_BACKEND", "swiglu=triton")
    torch._dynamo.reset()
    with record_backends() as ran:
        torch.compile(lambda x: hp_ops.swiglu(x), fullgraph=True, backend="eager")(X)
    assert ran == {"swiglu": {"triton"}}
