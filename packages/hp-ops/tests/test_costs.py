"""A launch's cost, as worked out from the kernel's source, against what Triton's interpreter really does."""

import collections
import sys
from unittest import mock

import pytest
import torch
from ops_support import INTERPRETING, SUITES, on_backend
from torch._subclasses.fake_tensor import FakeTensorMode

import hp_ops
from hp_ops._conformance.cases import Draw
from hp_ops._conformance.compare import evaluate
from hp_ops._conformance.launches import planned_launches
from hp_ops._core.chips import CHIPS
from hp_ops._core.kernel_op import ExpandKernelOps
from hp_ops._core.layout import distinct_elements
from hp_ops._core.operator import OPERATORS
from hp_ops._core.simulation import Simulation, simulate
from hp_ops._costs import language, planned, source
from hp_ops._costs.source import kernel_cost
from hp_ops._ops.gated_delta_rule.cases import rule_case
from hp_ops.simulation import simulate as simulate_chip
from tools.traffic import watch_accesses

WITH_KERNELS = [name for name in SUITES if OPERATORS[name].has_backend("triton")]


def interpreted_cost(launch):
    """Run a launch. Returns its FLOPs by precision, and the bytes of all lanes that it loads and stores."""
    from triton.runtime.interpreter import InterpreterBuilder

    flops, lanes, multiply = collections.Counter(), [], InterpreterBuilder.create_dot

    def count_dot(builder, left, right, *rest):
        # Our `dot` widens its operands for the interpreter, so their own dtype is found in its frame.
        frame = sys._getframe()
        while "hp_ops" not in frame.f_code.co_filename:
            frame = frame.f_back
        names = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
        ours = frame.f_code.co_name == "dot"
        direct = "float32" if rest[1].name == "IEEE" else "other"
        flops[names[str(frame.f_locals["left"].dtype)] if ours else direct] += 2 * left.data.size * right.data.shape[-1]
        return multiply(builder, left, right, *rest)

    def count_access(access):
        lanes.append(access.addresses.size * access.item_bytes)

    with mock.patch.object(InterpreterBuilder, "create_dot", count_dot), watch_accesses(count_access):
        launch.run()
    return flops, sum(lanes)


def walked_lanes(launch, contents):
    """The cost, and the bytes of all lanes loaded and stored, before each argument's are capped at its size."""
    with mock.patch("hp_ops._costs.source.distinct_elements", lambda tensor: 2**60):
        return kernel_cost(launch, contents)


@pytest.mark.skipif(not INTERPRETING, reason="the interpreter is what counts")
@pytest.mark.parametrize("chip", ["cpu", "cuda"])
@pytest.mark.parametrize("name", WITH_KERNELS)
def test_every_launch_costs_what_the_interpreter_counts(name, chip):
    """On a host's few cores programs loop over their tasks; a GPU has other tiles and branches."""
    suite, compared = SUITES[name], []

    def compare(launch):
        parameters = zip(launch.kernel.arg_names, launch.arguments, strict=False)
        contents = {name: memory_of(value) for name, value in parameters if is_integer_tensor(value)}
        walked = walked_lanes(launch, contents)
        flops, lanes = interpreted_cost(launch)
        named = {"other" if key.startswith("tf32") else key: value for key, value in walked.matmul_flops.items()}
        assert named == flops, launch.name
        # Where a value that a loop carries decides, the walk knows only that the operands' sizes bound the bytes.
        assert walked.bytes_moved == lanes or (launch.name == "fill_table" and walked.bytes_moved > lanes), launch.name
        compared.append(launch)

    first, *others = suite.cases
    packed = [case for case in others if "packed" in case][:1] if chip == "cpu" else []
    with simulate(Simulation(CHIPS[chip], on_launch=compare)):
        for case in (first, *packed):
            evaluate(on_backend(suite, "triton"), suite.cases[case](Draw(torch.bfloat16)))
    assert compared


def is_integer_tensor(value):
    return isinstance(value, torch.Tensor) and not value.is_floating_point() and value.numel() > 0


def memory_of(tensor):
    """A copy of the elements that lie in memory from the tensor's first on."""
    count = tensor.untyped_storage().nbytes() // tensor.itemsize - tensor.storage_offset()
    return tensor.as_strided((count,), (1,)).numpy().copy()


@pytest.mark.parametrize("chip", ["910b3", "cuda"])
@pytest.mark.parametrize("name", WITH_KERNELS)
def test_every_launch_of_a_real_model_has_a_cost_without_values(name, chip):
    suite = SUITES[name]
    for case in suite.model_sizes.values():
        for launch in {each.name: each for each in planned_launches(suite, case, CHIPS[chip], torch.bfloat16)}.values():
            tensors = [value for value in launch.arguments if isinstance(value, torch.Tensor)]
            whole = sum(distinct_elements(tensor) * tensor.itemsize for tensor in tensors)
            assert 0 < kernel_cost(launch).bytes_moved <= 2 * whole


def test_the_delta_rule_assumes_the_chunks_that_equal_sequences_have():
    suite, scans = SUITES["chunk_gated_delta_rule"], []
    with simulate(Simulation(CHIPS["cpu"], on_launch=scans.append)):
        suite.function(**next(iter(suite.cases.values()))(Draw(torch.bfloat16)), backend="triton")
    (scan,) = [launch for launch in scans if launch.name == "scan"]
    firsts = scan.arguments[scan.kernel.arg_names.index("firsts")]
    assert kernel_cost(scan).matmul_flops == kernel_cost(scan, {"firsts": firsts.tolist()}).matmul_flops
    with pytest.raises(NotImplementedError, match="scan is unknown: data decides how often it multiplies"):
        kernel_cost(scan, {})


def test_a_kernel_that_uses_an_unknown_function_is_an_error(monkeypatch):
    suite = SUITES["sinkhorn"]
    launch = planned_launches(suite, suite.realistic, CHIPS["cuda"], torch.float32)[0]
    monkeypatch.delattr(language, "exp")
    with pytest.raises(NotImplementedError, match=r"sinkhorn\.triton_kernels\.forward is unknown.*exp"):
        kernel_cost(launch)


def test_an_observer_is_told_of_each_launch_and_each_read():
    observer = mock.Mock(**{"read.return_value": None})
    with simulate_chip("cuda", dry_run=True, observer=observer), FakeTensorMode(), ExpandKernelOps():
        gate, up = torch.empty(2, 8192, 12288, dtype=torch.bfloat16)
        out = hp_ops.silu_mul(gate, up)
        hp_ops.grouped_matmul(
            torch.empty(8, 4), torch.empty(2, 4, 4), torch.empty(2, dtype=torch.long), backend="torch"
        )
    name, flops, moved, written = observer.launch.call_args_list[0].args
    assert (name, flops, moved) == ("swiglu.forward", {}, 3 * 8192 * 12288 * 2)
    assert [tensor.numel() for tensor in written] == [out.numel()]
    observer.read.assert_called_once()
    with pytest.raises(ValueError, match="dry_run=True"), simulate_chip("cuda", observer=observer):
        pass


def test_a_launchs_extent_follows_its_busiest_program():
    """Thirty-two heads on twenty cores take two rounds of 128 chunks, and so would forty."""
    suite = SUITES["chunk_gated_delta_rule"]

    def scan_back(heads):
        case = rule_case(1, 8192, (heads, heads), (128, 128), states=False)
        launches = planned_launches(suite, case, CHIPS["910b3"], torch.bfloat16)
        return next(kernel_cost(launch).extent for launch in launches if launch.name == "scan_back")

    few, some, many = map(scan_back, (20, 32, 40))
    assert (few.products, some.products, many.products) == (128, 256, 256)
    assert 2 * few.elements == some.elements == many.elements
    assert few.bytes / 20 == some.bytes / 32 == many.bytes / 40


def test_core_work_is_scaled_from_the_variant_with_the_same_options():
    table = {"k": {"ROWS=1 COLUMNS=64": [9.0, 9.0, 9.0], "cap=None ROWS=2 COLUMNS=32": [0.5, 2.0, 3.0]}}
    extent = planned.Extent("k", "cap=None ROWS=1 COLUMNS=64", elements=100, bytes=1000, products=7)
    with mock.patch.object(planned, "stored_ratios", return_value=table):
        assert planned.core_work(extent) == (50, 2000, 21)
        assert planned.core_work(extent._replace(kernel="new")) is None


@pytest.mark.parametrize(("chip", "is_told"), [("910b3", True), ("910c", True), ("950", False), ("cuda", False)])
def test_an_observer_is_told_the_work_of_the_cores_on_a2_and_a3(chip, is_told):
    observer, older = mock.Mock(), mock.Mock(spec=["launch", "read"])
    for each in (observer, older):
        with simulate_chip(chip, dry_run=True, observer=each), FakeTensorMode(), ExpandKernelOps():
            hp_ops.silu_mul(*torch.empty(2, 8000, 8192, dtype=torch.bfloat16), backend="triton")
    older.launch.assert_called_once()
    assert observer.core_work.call_count == is_told
    if chip == "910b3":
        steps, copied, waits = observer.core_work.call_args.args
        assert (copied, waits) == (3 * 8000 * 8192 * 2, 0)
        # Each of 40 cores passes several times over its share, 64 values at a step.
        assert 5 < steps / (8000 * 8192 / 40 / 64) < 15


def test_costs_need_no_triton(monkeypatch):
    suite = SUITES["sinkhorn"]
    launch = planned_launches(suite, suite.realistic, CHIPS["cuda"], torch.float32)[0]
    source._load.cache_clear()
    for name in ("triton", "triton.language"):
        monkeypatch.setitem(sys.modules, name, None)
    assert kernel_cost(launch).bytes_moved == 2 * suite.realistic.tokens * 4 * 4 * 4
