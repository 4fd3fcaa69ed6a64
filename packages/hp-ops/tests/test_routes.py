"""A plain eager call skips the dispatcher and reuses earlier choices. Nothing else may."""

import contextlib
from unittest import mock

import pytest
import torch
from ops_support import DEVICE, RecordKernelOps
from torch.overrides import BaseTorchFunctionMode

import hp_ops
from hp_ops._core.launch import Launch
from hp_ops._core.operator import OPERATORS
from hp_ops._ops.rms_norm.op import rms_norm_forward

X = torch.randn(3, 8)


class Subclass(torch.Tensor):
    pass


def norm(x):
    return hp_ops.rms_norm(x, None)


def under(context):
    def call(x):
        with context():
            return norm(x)

    return call


@pytest.mark.parametrize(
    ("call", "dispatched"),
    [
        pytest.param(norm, False, id="plain"),
        pytest.param(lambda x: norm(torch.nn.Parameter(x)), False, id="parameter"),
        pytest.param(under(torch.inference_mode), False, id="inference"),
        pytest.param(under(RecordKernelOps), True, id="dispatch mode"),
        pytest.param(under(BaseTorchFunctionMode), True, id="function mode"),
        pytest.param(lambda x: norm(x.as_subclass(Subclass)), True, id="subclass"),
        pytest.param(lambda x: norm(x.to("meta")), True, id="meta"),
        pytest.param(lambda x: norm(torch.complex(x, x).conj().imag), True, id="lazily negated"),
        pytest.param(torch.vmap(norm), True, id="vmap"),
    ],
)
def test_the_custom_op_runs_only_when_something_needs_to_see_it(call, dispatched):
    with mock.patch.object(rms_norm_forward, "overload", wraps=rms_norm_forward.overload) as overload:
        call(X)
    assert overload.called == dispatched


def test_a_second_derivative_is_an_error_and_not_zero():
    x = X.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(norm(x).pow(3).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        gradient.sum().backward()


def test_a_kernel_gets_a_float_for_an_integer_eps():
    with mock.patch.object(Launch, "run", autospec=True) as run:
        hp_ops.rms_norm(X.to(DEVICE), None, 1, backend="triton")
    assert type(run.call_args.args[0].arguments[-2]) is float


@pytest.fixture
def choices():
    operator = OPERATORS["rms_norm"]
    with (
        mock.patch.object(operator, "_resolved", {}),
        mock.patch.object(operator, "choose", wraps=operator.choose) as spy,
    ):
        yield spy


@contextlib.contextmanager
def strictly_deterministic():
    torch._C._set_deterministic_algorithms(True, warn_only=False)  # The tests' own fixture resets this.
    yield


@pytest.mark.parametrize(
    "other",
    [
        pytest.param(lambda x: norm(x[:2]), id="shape"),
        pytest.param(lambda x: norm(x.T.contiguous().T), id="strides"),
        pytest.param(lambda x: norm(x.double()), id="dtype"),
        pytest.param(lambda x: norm(x.to("meta")), id="device"),
        pytest.param(lambda x: norm(x.clone().requires_grad_()), id="requires_grad"),
        pytest.param(lambda x: hp_ops.rms_norm(x, None, 0.5), id="an option"),
        pytest.param(lambda x: hp_ops.rms_norm(x, None, backend="eager"), id="backend"),
        pytest.param(under(torch.no_grad), id="grad mode"),
        pytest.param(under(lambda: torch.autocast("cpu")), id="autocast"),
        pytest.param(under(strictly_deterministic), id="deterministic"),
    ],
)
def test_a_back_end_is_chosen_once_for_each_kind_of_call(choices, other):
    norm(X), norm(X + 1)
    assert choices.call_count == 1
    other(X), other(X + 1)
    assert choices.call_count == 2


def test_an_equal_value_of_the_wrong_type_is_still_refused():
    hp_ops.rms_norm(X, None, 1)
    with pytest.raises(TypeError, match="eps"):
        hp_ops.rms_norm(X, None, True)


@pytest.mark.usefixtures("choices")
def test_changing_lengths_do_not_fill_the_memory():
    for length in range(1, 300):
        norm(torch.ones(length, 1))
    assert len(OPERATORS["rms_norm"]._resolved) <= 256
