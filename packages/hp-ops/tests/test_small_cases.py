"""Each operator's small case is valid, is small, selects the kernels that the real call does, and is fair to them."""

import inspect

import pytest
import torch
from conformance import relaid
from hypothesis import given, settings
from hypothesis import strategies as st
from ops_support import DEVICE, SUITES
from torch._subclasses.fake_tensor import FakeTensorMode
from torch_npu_stand_in import torch_npu_installed
from vendor_cases import VENDOR_SUITES

from hp_ops._conformance.cases import Draw
from hp_ops._conformance.compare import outputs_of, with_leaves
from hp_ops._conformance.launches import planned_launches
from hp_ops._conformance.layer import Layer
from hp_ops._core.backends import Backend, Kernel, register
from hp_ops._core.chips import CHIPS
from hp_ops._core.operator import OPERATORS
from hp_ops._core.simulation import Simulation, simulate
from hp_ops._self_check.call import describe
from hp_ops._self_check.kind import TOKENS, kind_of
from hp_ops._self_check.operand import Operand
from hp_ops._self_check.trial import drawn, run_trial

BF16, HOST = torch.bfloat16, torch.device(DEVICE)
CHECKED = [name for name in SUITES if not OPERATORS[name].steps]
ON_TRITON = [name for name in CHECKED if "triton" in OPERATORS[name].backends]


def kind_for(operator, arguments, autocast=None, frozen=()):
    call = inspect.signature(OPERATORS[operator].reference).bind(**with_leaves(arguments, frozen))
    call.apply_defaults()
    return kind_of(OPERATORS[operator].folder, operator, describe(call.arguments), autocast, "off")


def kind_of_size(operator, case, dtype=BF16):
    with FakeTensorMode():
        return kind_for(operator, case(Draw(dtype, values=False)))


def unfilled(case):
    return lambda draw: {
        name: torch.empty_strided(each.shape, each.strides, dtype=each.dtype) if isinstance(each, Operand) else each
        for name, each in case.items()
    }


def specialisations(suite, case, function=None):
    """Each launch's kernel, compile-time constants, pointer types and absent arguments."""
    return {
        (
            launch.module.rpartition(".")[2],
            launch.name,
            str(launch.constants),
            str([getattr(value, "dtype", value is None) for value in launch.arguments]),
        )
        for launch in planned_launches(suite, case, CHIPS["910b3"], BF16, function)
    }


def elements(case):
    return sum(torch.Size(each.shape).numel() for each in case.values() if isinstance(each, Operand))


@pytest.mark.parametrize("operator", CHECKED)
def test_every_valid_call_has_a_valid_small_case(operator):
    suite = SUITES[operator]
    for name, case in {**suite.cases, **suite.empty}.items():
        arguments = case(Draw(torch.float32))
        if next(iter(arguments.values())).numel():
            for tokens in TOKENS[:2]:
                small = drawn(kind_for(operator, arguments).small_case(tokens), torch.device("cpu"))[0]
                outputs = outputs_of(suite.function(**small, backend="torch"))
                assert all(output.isfinite().all() for output in outputs), name


@pytest.mark.parametrize("operator", ON_TRITON)
def test_it_launches_the_specialisations_of_real_models(operator):
    suite = SUITES[operator]
    for name, case in {**suite.model_sizes, "one layer": suite.workload}.items():
        small = kind_of_size(operator, case).small_case(TOKENS[0])
        missed = specialisations(suite, case) - specialisations(suite, unfilled(small))
        assert not missed, name
        assert elements(small) < 10_000_000, name


@pytest.mark.parametrize("operator", ["silu_mul", "swiglu"])
def test_it_launches_the_specialisations_of_a_fused_mlp(operator):
    suite = SUITES[operator]
    for function, case in suite.private_sizes.values():
        with FakeTensorMode():
            arguments = case(Draw(BF16, values=False))
            call = {name: value for name, value in arguments.items() if name != "weight" and value is not None}
            kind = kind_for(operator, {"x": call.pop("gate"), **call} if operator == "swiglu" else call)
        private_function, small = kind.private_case(kind.small_case(TOKENS[0]))
        assert specialisations(suite, case, function) == specialisations(suite, unfilled(small), private_function)


@pytest.mark.parametrize("operator", [name for name in CHECKED if isinstance(SUITES[name].realistic, Layer)])
def test_a_new_length_is_no_new_kind(operator):
    kinds = {kind_of_size(operator, SUITES[operator].realistic.at(tokens)) for tokens in (4096, 4100, 8191, 20000)}
    assert len(kinds) == 1


def test_what_selects_a_kernel_is_a_new_kind_and_a_numbers_drift_is_not():
    x, weight = torch.ones(9, 64), torch.ones(64)
    calls = [
        ({}, ()),
        ({}, ("weight",)),
        ({"x": x.half()}, ()),
        ({"x": torch.ones(9, 32), "weight": torch.ones(32)}, ()),
        ({"x": relaid(x, "padded rows")}, ()),
        ({"weight": None}, ()),
        ({"offset": 1.0}, ()),
        ({"eps": 1e-3}, ()),
    ]
    kinds = [kind_for("rms_norm", {"x": x, "weight": weight, **call}, frozen=frozen) for call, frozen in calls]
    assert len({*kinds, kind_for("rms_norm", {"x": x, "weight": weight}, BF16)}) == len(calls) + 1
    assert kind_for("rms_norm", {"x": x, "weight": weight, "eps": 1.01e-6}) == kinds[0]


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.data())
def test_a_resized_operand_keeps_its_layout(data):
    shape = data.draw(st.lists(st.integers(1, 5), min_size=1, max_size=4))
    order = data.draw(st.permutations(range(len(shape))))
    room = [shape[axis] + data.draw(st.sampled_from([0, 0, 3, 16])) for axis in order]
    tensor = torch.zeros(room).permute([order.index(axis) for axis in range(len(shape))])[tuple(map(slice, shape))]
    sizes = [1 if size == 1 else data.draw(st.integers(2, 7)) for size in shape]
    small = describe({"x": tensor})[0][1].resized(*sizes).draw(Draw(torch.float32), torch.device("cpu"))
    long = [axis for axis, size in enumerate(shape) if size > 1]
    assert list(small.shape) == sizes
    assert sorted(long, key=small.stride) == sorted(long, key=tensor.stride)
    assert small.permute(order).is_contiguous() == tensor.permute(order).is_contiguous()


@pytest.mark.parametrize("operator", ON_TRITON)
def test_our_kernels_pass(operator):
    typical = next(iter(SUITES[operator].cases.values()))
    assert run_trial(kind_for(operator, typical(Draw(BF16))), "triton", HOST).fault is None


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", [BF16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("operator", ON_TRITON)
def test_our_kernels_pass_at_the_widths_of_real_models(operator, dtype):
    with simulate(Simulation(CHIPS["910b3"] if DEVICE == "cpu" else CHIPS["cuda"])):
        assert run_trial(kind_of_size(operator, SUITES[operator].workload, dtype), "triton", HOST).fault is None


@pytest.mark.skipif(DEVICE != "cpu", reason="the stand-in computes on the host")
@pytest.mark.parametrize("operator", VENDOR_SUITES)
def test_vendors_limits_admit_the_small_case_of_every_call_that_they_admit(operator):
    suite = VENDOR_SUITES[operator]
    with torch_npu_installed(), simulate(Simulation(CHIPS["950"], cann="9.1.0")):
        kinds = {kind_for(operator, case(Draw(BF16))): name for name, case in suite.cases.items()}
        faults = {name: run_trial(kind, "ascendc", HOST).fault for kind, name in kinds.items()}
    assert {name: fault for name, fault in faults.items() if fault is not None} == {}


@pytest.mark.parametrize("side", ["forward", "backward"])
@pytest.mark.parametrize("operator", CHECKED)
def test_a_result_that_is_five_percent_off_fails(operator, side, registry):
    suite = SUITES[operator]

    def spoil(out):
        if out is None:
            return None
        if not out.is_floating_point():
            return out.roll(1, 1 if out.dim() > 1 else 0) if side == "forward" else out
        if side == "forward":
            return out + 0.05 * out.detach()
        return out + 0.05 * (out - out.detach())

    def run(**arguments):
        result = suite.function(**arguments, backend="torch")
        return tuple(map(spoil, result)) if isinstance(result, tuple) else spoil(result)

    register(Backend("planted", {operator: Kernel(run)}))
    fault = run_trial(kind_of_size(operator, suite.workload), "planted", HOST).fault
    if side == "backward" and operator.startswith("compressed_"):  # A selection has no gradient to spoil.
        assert fault is None
    else:
        assert fault.startswith("output" if side == "forward" else "d ")
