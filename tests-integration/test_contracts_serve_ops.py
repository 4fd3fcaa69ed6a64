"""hp-ops' vendor back ends over hp-census's contracts, and the contracts beside hp-omni-compat's shim."""

import contextlib
import subprocess
import sys

import pytest
import torch
from contracts_support import backward, fp32, integers, layouts, mhc_post, mhc_pre, saving, trained
from torch._subclasses.fake_tensor import FakeTensorMode
from vendor_cases import DEEPSEEK, SPARSE

import hp_eager
import hp_omni_compat
from hp_census import npu_contracts, npu_sparse_attention_with_scalar_sink
from hp_census._contracts.omni import OMNI
from hp_ops._conformance.cases import Draw, all_suites
from hp_ops._core.cann import RELEASES
from hp_ops._core.chips import CHIPS
from hp_ops._core.operator import OPERATORS
from hp_ops._core.simulation import Simulation, simulate

SUITES = {suite.operator: suite for suite in all_suites()}
NEEDS_950 = ("mhc_pre", "sinkhorn")
MHC = (*NEEDS_950, "mhc_post")


def served_by(backend):
    return [name for name in SUITES if OPERATORS[name].has_backend(backend)]


@pytest.fixture(scope="class", params=RELEASES)
def cann(request):
    with npu_contracts(request.param):
        yield request.param


def dry_run(operator, backend, chip, cann, case=None):
    """A real layer's call on fake tensors, whose results and gradients must be laid out as the reference's are."""
    suite = SUITES[operator]
    case = case or suite.workload
    with FakeTensorMode(), simulate(Simulation(CHIPS[chip], dry_run=True, cann=cann)) as simulation:
        arguments = case(Draw(torch.bfloat16, values=False))
        leaves = [
            value.requires_grad_()
            for name, value in arguments.items()
            if torch.is_tensor(value) and value.is_floating_point() and name not in suite.constants
        ]
        results = suite.function(**arguments, backend=backend)
        backward(results)
    assert simulation.choices[operator] == {backend}
    assert layouts([leaf.grad for leaf in leaves]) == layouts(leaves)
    with FakeTensorMode(), simulate(Simulation(CHIPS[chip], dry_run=True)), torch.no_grad():
        assert layouts(results) == layouts(suite.function(**case(Draw(torch.bfloat16, values=False)), backend="torch"))


class TestBackEnds:
    @pytest.mark.parametrize("operator", [name for name in served_by("ascendc") if name not in SPARSE])
    def test_ascendc_runs_forward_and_backward(self, cann, operator):
        cannot_train = operator in MHC and cann < "9.1"
        with pytest.raises(ValueError, match="needs CANN 9") if cannot_train else contextlib.nullcontext():
            dry_run(operator, "ascendc", "950" if operator in NEEDS_950 else "910b3", cann)

    @pytest.mark.parametrize("kernel", DEEPSEEK)
    def test_ascendc_runs_the_kernels_for_deepseek(self, cann, kernel):
        operator, cases = DEEPSEEK[kernel]
        is_too_old = kernel == "npu_lightning_indexer" and cann < "9.0"
        with pytest.raises(ValueError, match="needs CANN 9") if is_too_old else contextlib.nullcontext():
            dry_run(operator, "ascendc", "910b3", cann, next(iter(cases.values())))

    @pytest.mark.parametrize("operator", served_by("omni"))
    def test_omni_runs_forward_and_backward(self, cann, operator):
        dry_run(operator, "omni", "910b3", cann)


def sparse_inputs():
    return trained(2, 4, 5, 16), trained(2, 1, 7, 16), integers(2, 5, 9), fp32(4), 8, 0.25


def test_the_bridge_to_omni_runs_on_real_tensors_and_saves_the_bytes_of_its_contract():
    with npu_contracts():
        out, by_bridge = saving(hp_omni_compat.npu_sparse_attention_with_scalar_sink, *sparse_inputs())
        backward(out)
    _, by_contract = saving(npu_sparse_attention_with_scalar_sink, *sparse_inputs())
    assert [tensor.nbytes for tensor in by_bridge] == [tensor.nbytes for tensor in by_contract]


@pytest.fixture
def shim(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert hp_omni_compat.install()
    yield
    del sys.modules["omni_training_custom_ops"]


def omni_calls():
    rows = {"query": trained(5, 2, 8), "key": trained(7, 1, 8)}
    ends = {"actual_seq_lengths_query": torch.tensor([5]).int(), "layout_query": "TND"}
    keys = torch.tensor([7]).int()
    return {
        "npu_aggregate_hidden": {"input": trained(5, 2, 8), "weight": trained(3, 8)},
        "npu_manifold_constrained_hyper_connection_pre": mhc_pre(2, 5, out_flag=1),
        "npu_sinkhorn": {"x": fp32(2, 5, 4, 4), "out_flag": 1},
        "npu_ai_infra_manifold_constrained_hyper_connection_post": mhc_post(2, 5),
        "npu_lightning_indexer_enhance": rows | ends | {
            "weights": trained(5, 2), "actual_seq_lengths_key": keys, "layout_key": "TND", "sparse_count": 3,
            "return_value": True,
        },
        "npu_sparse_flash_attention_enhance": rows | ends | {
            "value": trained(7, 1, 8), "sparse_indices": integers(5, 1, 3), "scale_value": 1.0, "layout_kv": "TND",
            "actual_seq_lengths_kv": keys, "return_softmax_lse": True,
        },
    }  # fmt: skip


@pytest.mark.usefixtures("shim")
def test_the_shim_and_the_contracts_agree_on_omni():
    def observe():
        with torch.no_grad():
            results = {name: layouts(getattr(torch.ops.custom, name)(**given)) for name, given in omni_calls().items()}
        schemas = {name: getattr(torch.ops.custom, name).default._schema for name in OMNI.contracts if name in defined}
        return results, {
            name: [(a.name, str(a.type), a.default_value) for a in s.arguments] for name, s in schemas.items()
        }

    defined = [name for name in OMNI.contracts if hasattr(torch.ops.custom, name)]
    with npu_contracts():
        by_contracts = observe()
    assert by_contracts == observe()


@pytest.mark.usefixtures("shim")
def test_the_shim_computes_before_and_after_a_block():
    x, weight = torch.randn(5, 2, 8), torch.randn(3, 8)
    expected = hp_eager.aggregate_hidden(x, weight, None)
    torch.testing.assert_close(torch.ops.custom.npu_aggregate_hidden(x, weight), expected)
    with npu_contracts():
        assert hp_omni_compat.install()
        assert not torch.ops.custom.npu_aggregate_hidden(x, weight).any()
    torch.testing.assert_close(torch.ops.custom.npu_aggregate_hidden(x, weight), expected)


def test_the_shim_can_be_installed_for_the_first_time_after_a_block():
    script = """
import torch, hp_omni_compat
from hp_census import npu_contracts
arguments = torch.ones(1, 1, 8), torch.ones(3, 8)
with npu_contracts():
    assert not hp_omni_compat.install()  # Omni counts as installed here
    assert not torch.ops.custom.npu_aggregate_hidden(*arguments).any()
assert not hasattr(torch.ops.custom, "npu_aggregate_hidden")
assert hp_omni_compat.install()
assert torch.ops.custom.npu_aggregate_hidden(*arguments).all()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
