"""Every call that the back ends make to torch_npu, against the real wheel of each supported release."""

import functools
import inspect
from contextlib import contextmanager
from types import ModuleType
from unittest import mock

import pytest
import torch
from torch_npu_stand_in import BACKWARD_OPS, OPS, torch_npu_installed
from vendor_cases import DEEPSEEK, MHC, VENDOR_SUITES, WITH_SINKS

import hp_ops
from hp_ops._conformance.cases import Draw
from hp_ops._conformance.compare import evaluate
from hp_ops._core.backends import REGISTRY, Kernel
from hp_ops._core.cann import RELEASES
from hp_ops._core.chips import CHIPS
from hp_ops._core.simulation import Simulation, simulate
from tools.torch_npu_wheels import wheel_for

each_release = pytest.mark.parametrize("cann", RELEASES)


def vendor_op(operator):
    names = {"attention": "fusion_attention", "sinkhorn": "mhc_sinkhorn", "rotary_mul_qk": "rotary_mul"}
    return f"npu_{names.get(operator, operator)}"


@contextmanager
def release_in_force(cann, chip="950"):
    """The stand-in has only the ops of that release's wheel, and computes only a call that binds to its schema."""
    wheel = wheel_for(cann)
    lacking = [op for op in (*OPS, *BACKWARD_OPS) if op not in wheel.declarations]
    with torch_npu_installed(lacking, wheel.bind) as calls, simulate(Simulation(CHIPS[chip], cann=cann)):
        yield calls


def run_cases(operator):
    suite = VENDOR_SUITES[operator]
    for case in suite.cases.values():
        arguments = case(Draw(torch.float32))
        for frozen in ([], list(arguments)[1:], list(arguments)):
            evaluate(lambda **leaves: suite.function(**leaves, backend="ascendc"), arguments, frozen=frozen)


@each_release
@pytest.mark.parametrize("operator", VENDOR_SUITES)
def test_every_call_binds_and_an_op_that_cannot_train_is_refused(cann, operator):
    op = vendor_op(operator)
    trains = wheel_for(cann).saved(op) is not None or operator == "grouped_matmul"  # whose autograd is ours
    with release_in_force(cann) as calls:
        if trains:
            run_cases(operator)
        else:
            assert operator in MHC
            with pytest.raises(ValueError, match=op):
                run_cases(operator)
    assert {name for name, _, _ in calls} == ({op} if trains else set())


@each_release
@pytest.mark.parametrize("op", ["npu_sparse_flash_attention", "npu_lightning_indexer"])
def test_the_sparse_calls_bind(cann, op):
    operator, cases = DEEPSEEK[op]
    function = functools.partial(getattr(hp_ops, operator), backend="ascendc")
    with release_in_force(cann, "910b3") as calls:
        if op == "npu_lightning_indexer" and cann == "8.5.0":
            with pytest.raises(ValueError, match="needs CANN 9"):
                function(**next(iter(cases.values()))(Draw(torch.bfloat16)))
            return
        for case in cases.values():
            evaluate(function, case(Draw(torch.bfloat16)))
    assert [name for name, _, _ in calls] == [op] * len(cases)
    assert wheel_for(cann).saved(op) is not None


@each_release
def test_a_call_with_sinks_binds(cann):
    with release_in_force(cann, "910b3") as calls:
        for case in WITH_SINKS.values():
            VENDOR_SUITES["attention"].function(**case(Draw(torch.bfloat16)), backend="ascendc")
    assert ["sink" in keywords for _, _, keywords in calls] == [True] * len(WITH_SINKS)


@each_release
def test_the_two_calls_that_train_sinks_on_a_950_bind(cann):
    attention = VENDOR_SUITES["attention"].function
    with release_in_force(cann) as calls:
        for case in WITH_SINKS.values():
            evaluate(lambda **leaves: attention(**leaves, backend="ascendc"), case(Draw(torch.bfloat16)))
    assert [name for name, _, _ in calls] == ["npu_fusion_attention", "npu_fusion_attention_grad"] * len(WITH_SINKS)


@each_release
def test_a_backward_op_shows_that_the_derivative_is_there(cann):
    """That is all a running program can see of it."""
    wheel = wheel_for(cann)
    for backward in BACKWARD_OPS:
        assert (backward in wheel.declarations) == (wheel.saved(backward.removesuffix("_backward")) is not None)


@each_release
def test_the_stand_in_has_the_real_parameters_and_defaults(cann):
    """So a positional argument, or one left out, means to the real op what it means to the stand-in."""
    wheel = wheel_for(cann)
    for op in set(OPS).intersection(wheel.declarations):
        (schema,) = [schema for schema in wheel.schemas(op) if not schema.overload_name]
        real = {argument.name: argument for argument in schema.arguments}
        ours = inspect.signature(OPS[op]).parameters.values()
        positional = [parameter.name for parameter in ours if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
        assert positional == [name for name, argument in real.items() if not argument.kwarg_only][: len(positional)]
        for parameter in ours:
            argument = real[parameter.name]
            assert parameter.default == (argument.default_value if argument.has_default_value() else parameter.empty)


@each_release
@pytest.mark.parametrize(
    ("operator", "right", "wrong", "complaint"),
    [
        ("rms_norm", "epsilon=", "eps=", "Unknown keyword argument 'eps'"),
        ("attention", '"pre_tockens":', '"pre_tokens":', "Unknown keyword argument 'pre_tokens'"),
        ("attention", "actual_seq_qlen=ends", "actual_seq_qlen=ends[-1] / 1", "actual_seq_qlen"),
        ("moe_token_unpermute", "probs=probs", "scales=probs", "Unknown keyword argument 'scales'"),
    ],
)
def test_a_planted_fault_fails_the_check(cann, operator, right, wrong, complaint):
    kernels = REGISTRY["ascendc"].kernels
    kernel = kernels[operator]
    source = inspect.getsource(inspect.getmodule(kernel.run))
    assert source.count(right) == 1
    planted = ModuleType("planted")
    exec(source.replace(right, wrong), vars(planted))
    with (
        mock.patch.dict(kernels, {operator: Kernel(getattr(planted, operator), kernel.refuse, kernel.avoid)}),
        release_in_force(cann),
        pytest.raises(TypeError, match=f"(?s)rejects this call.*{complaint}"),
    ):
        run_cases(operator)


def test_an_argument_of_a_later_release_fails_on_an_earlier_one():
    x = torch.ones(1, 1, 1, 2)
    wheel_for("9.0.0").bind("npu_rotary_mul", (x, x, x), {"rotate": None})
    with pytest.raises(TypeError, match="rotate"):
        wheel_for("8.5.0").bind("npu_rotary_mul", (x, x, x), {"rotate": None})
