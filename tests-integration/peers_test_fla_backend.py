"""The back end `fla`. On a host FLA's GPU kernels run in Triton's interpreter, which cannot multiply bf16."""

import contextlib
import functools
import math
from unittest import mock

import pytest
import torch

import hp_ops
from hp_ops._conformance.cases import Draw
from hp_ops._conformance.compare import errors, evaluate, expected_results
from hp_ops._core.operator import OPERATORS
from hp_ops._ops.gated_delta_rule.cases import SUITES, rule_case
from hp_ops._ops.kimi_delta_attention import cases as kimi
from tools.bench.interpreter import interpreting

(SUITE,) = SUITES
DEVICE = torch.accelerator.current_accelerator().type if torch.accelerator.is_available() else "cpu"
rule = functools.partial(hp_ops.chunk_gated_delta_rule, backend="fla")


@pytest.fixture(autouse=True)
def as_on_a_device():
    with interpreting("cuda") if DEVICE == "cpu" else contextlib.nullcontext():
        yield


def draw(case):
    return case(Draw(torch.float16, DEVICE))


def assert_right(arguments, suite=SUITE):
    before = {name: value.clone() for name, value in arguments.items() if isinstance(value, torch.Tensor)}
    actual = evaluate(functools.partial(suite.function, backend="fla"), arguments)
    expected = expected_results(suite, arguments)
    assert actual.keys() == expected.keys()
    assert all(error < suite.tolerance(torch.float16) for error in errors(actual, expected).values())
    assert all(torch.equal(arguments[name], value) for name, value in before.items())


@pytest.mark.parametrize(
    "case",
    [
        rule_case(1, 70, (1, 2), (24, 20)),
        rule_case(2, 9, states=False, normalize=False, scale=0.7),
        rule_case(1, 75, bounds=[0, 3, 3, 75]),
    ],
    ids=["grouped heads", "no states, no norm", "packed, with an empty sequence"],
)
def test_it_matches_the_reference(case):
    assert_right(draw(case))


def test_a_gate_of_minus_infinity_clears_the_state():
    arguments = draw(rule_case(1, 20))
    arguments["g"][:, [5, 11]] = -math.inf
    assert_right(arguments)


@pytest.mark.exhaustive
@pytest.mark.parametrize("bounds", [None, [0, 3, 3, 70]])
def test_kimi_delta_attention_matches_the_reference(bounds):
    arguments = draw(kimi.rule_case(1, 70, (1, 1 if bounds is None else 2), (32, 32), bounds=bounds))
    arguments["g"][:, 5], arguments["g"][:, 30, :, :4] = -math.inf, -1000
    assert_right(arguments, *kimi.SUITES)


def test_it_passes_the_self_check_but_auto_does_not_take_it():
    arguments = draw(rule_case(1, 9, states=False)) | {"scale": None}
    assert hp_ops.explain_backend(SUITE.function, **arguments).passed_over["fla"].startswith("auto never takes it")
    operator = OPERATORS[SUITE.operator]
    ordered = {name: arguments[name] for name in ("q", *arguments)}
    assert operator.reason_to_pass_over("fla", ordered, True) is None


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (rule_case(1, 3, sizes=(258, 4)), "at most 256"),
        (rule_case(1, 3, sizes=(16, 5)), "even head sizes"),
        (lambda draw: rule_case(1, 3)(draw) | {"v": draw(1, 3, 1, 16).float()}, "one dtype"),
        (rule_case(1, 9, states=False, bounds=[0, 7, 3, 9]), "cu_seqlens"),
    ],
)
def test_what_fla_cannot_take_is_refused(case, reason):
    with pytest.raises(ValueError, match=reason):
        rule(**draw(case))


def test_a_second_derivative_is_an_error():
    arguments = draw(rule_case(1, 3, states=False))
    out, _ = rule(**arguments | {"v": arguments["v"].requires_grad_()})
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(out.sum(), arguments["v"], create_graph=True)


def test_an_old_release_is_an_import_error():
    with mock.patch("fla.__version__", "0.3.2"), pytest.raises(ImportError, match=r"0\.3\.2 is too old"):
        rule(**draw(rule_case(1, 4)))
