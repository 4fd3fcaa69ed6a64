"""The contracts of `cann_ops_transformer`, and callers that demand an NPU, as HyperParallel's adapters do."""

import importlib
import sys

import pytest
import torch
from contracts_support import HALF, backward, fp32, integers, layouts, saving, trained
from torch import nn

from hp_census import census, npu_contracts, passing_npu_checks, v41_attention_contract, v41_indexer_contract
from hp_census._contracts.block import standing_in
from hp_census._count import count_step

F32 = torch.float32
FUNCTIONAL = "hyper_parallel.components.functional"
SOURCES = {
    "sparse_flash_mla": """
import functools
import torch

@functools.cache
def library():
    from cann_ops_transformer import sparse_flash_mla, sparse_flash_mla_grad, sparse_flash_mla_metadata
    return sparse_flash_mla, sparse_flash_mla_grad, sparse_flash_mla_metadata

class Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, window, compressed, indices, sinks):
        if q.device.type != "npu":
            raise RuntimeError("attention needs an NPU")
        ctx.options = dict(cmp_ratio=2, ori_mask_mode=4, cmp_mask_mode=3, ori_win_left=127, ori_win_right=0)
        out, lse = library()[0](
            q, ori_kv=window, cmp_kv=compressed, cmp_sparse_indices=indices, sinks=sinks, return_softmax_lse=True,
            metadata=library()[2](q.shape[2], 1, 512, batch_size=len(q)), **ctx.options)
        ctx.save_for_backward(q, window, compressed, indices, sinks, out, lse)
        return out

    @staticmethod
    def backward(ctx, d_out):
        q, window, compressed, indices, sinks, out, lse = ctx.saved_tensors
        d = library()[1](q, d_out, out, lse, window, compressed, None, indices, sinks=sinks, **ctx.options)
        return *d[:3], None, d[3]
""",
    "lightning_indexer": """
import torch

@torch.no_grad()
def select(q, k, w, count):
    import cann_ops_transformer
    if not all(each.device.type in ("npu", "xpu") for each in (q, k)):
        raise RuntimeError("the indexer needs an NPU")
    assert "910B" in torch.npu.get_device_name(q.device)
    return cann_ops_transformer.lightning_indexer(q, k, w, count, mask_mode=3, cmp_ratio=2)[0]

def advice():
    return {"npu": "install CANN"}["npu"], dict(npu=1, other=2)
""",
    "sparse_lightning_indexer_kl_loss_grad": """
import cann_ops_transformer

def _stable_prediction_log(prediction, query, key, weights, indices, chunk_size):
    raise NotImplementedError(bool((prediction <= 0).any()))

def log_student(q, k, w, indices):
    softmax = cann_ops_transformer.sparse_lightning_indexer_kl_loss_grad(
        q, k, w, indices, indices.float(), layout_q="BSND", layout_k="BSND", cmp_ratio=2)[3]
    return _stable_prediction_log(softmax, q, k, w, indices, 256)
""",
}


@pytest.fixture
def adapters(tmp_path, monkeypatch):
    """A package that is laid out as HyperParallel's later revisions are. Returns its three adapters."""
    folder = tmp_path.joinpath(*FUNCTIONAL.split("."))
    folder.mkdir(parents=True)
    for name, source in SOURCES.items():
        (folder / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    with npu_contracts():
        modules = [importlib.import_module(f"{FUNCTIONAL}.{name}") for name in SOURCES]
    yield modules
    for name in [name for name in sys.modules if name.startswith("hyper_parallel")]:
        del sys.modules[name]


def attended(length=8):
    keys = trained(1, length, 1, 512), trained(1, length // 2, 1, 512)
    return trained(1, length, 2, 512), *keys, integers(1, length, 1, 16), fp32(2)


def scored(length=8):
    return trained(1, length, 8, 128), trained(1, length // 2, 1, 128), fp32(1, length, 8)


def streams():
    return trained(2, 5, 4, 128), fp32(24, 512), fp32(3), fp32(24)


def test_the_later_attention_saves_its_inputs_its_output_and_one_statistic(adapters):
    inputs = attended()
    with v41_attention_contract(64) as applied:
        out, saved = saving(adapters[0].Attend.apply, *inputs)
        backward(out)
    assert applied is True
    assert layouts(saved) == [*layouts(inputs), ([1, 8, 2, 512], HALF), ([1, 1, 8, 2], F32)]
    assert [each.grad.shape for each in inputs if each.requires_grad] == [e.shape for e in inputs if e.requires_grad]
    with pytest.raises(RuntimeError, match="needs an NPU"):
        adapters[0].Attend.apply(*inputs)


def test_the_later_indexer_runs_and_everything_is_put_back(adapters):
    with v41_indexer_contract() as applied:
        assert layouts(adapters[1].select(*scored(), 3)) == [([1, 8, 1, 3], torch.int32)]
    assert applied is True
    assert not hasattr(torch, "npu")
    assert "cann_ops_transformer" not in sys.modules
    with npu_contracts(), pytest.raises(RuntimeError, match="needs an NPU"):
        adapters[1].select(*scored(), 3)


def test_only_comparisons_change_and_only_in_the_named_package(adapters):
    with npu_contracts(), passing_npu_checks(f"{FUNCTIONAL}.lightning_indexer"):
        assert adapters[1].advice() == ("install CANN", {"npu": 1, "other": 2})
        with pytest.raises(RuntimeError, match="needs an NPU"):
            adapters[0].Attend.apply(*attended())


def test_the_census_prices_those_paths_by_itself(adapters):
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.sinks = nn.Parameter(torch.empty(2))

        def forward(self, q, window, compressed, index_q, index_k, w):
            indices = adapters[1].select(index_q, index_k, w, 16)
            with torch.no_grad():
                adapters[2].log_student(index_q, index_k, w, indices)
            return adapters[0].Attend.apply(q, window, compressed, indices, self.sinks).sum()

    length = 200
    inputs = (*attended(length)[:3], *scored(length))
    costs = {cost.kernel: cost for cost in count_step(Layer(), inputs, device="910b3")}
    position = torch.arange(length)
    window = int(((position[:, None] >= position) & (position[:, None] - position < 128)).sum())
    visible = (position[:, None] >= 2 * torch.arange(length // 2) + 1).sum(1)
    listed = int(visible.clamp(max=16).sum())
    assert {name: cost.matmul_flops for name, cost in costs.items() if cost.matmul_flops} == {
        "lightning_indexer": {"bfloat16": 2 * int(visible.sum()) * 8 * 128},
        "sparse_lightning_indexer_kl_loss_grad": {"bfloat16": 3 * 2 * listed * 8 * 128},
        "sparse_flash_mla": {"bfloat16": 2 * 2 * (window + listed) * 2 * 512},
        "sparse_flash_mla_grad": {"bfloat16": 5 * 2 * (window + listed) * 2 * 512},
    }
    operands = 2 * inputs[0].nbytes + inputs[1].nbytes + inputs[2].nbytes + 4 * (length * (16 + 2) + 2 + 1024)
    assert costs["sparse_flash_mla"].bytes_moved == operands + listed * 1024
    assert census(Layer(), inputs, device="910b3").saved_bytes > 0


@pytest.mark.parametrize("module", ["", ".ops", ".ops.mhc_pre_sinkhorn", ".ops.mhc.mhc_pre_sinkhorn"])
def test_the_fused_hyper_connection_saves_every_step_of_sinkhorn(module):
    inputs = streams()
    with npu_contracts():
        function = importlib.import_module(f"cann_ops_transformer{module}").mhc_pre_sinkhorn
        results, saved = saving(function, *inputs, 4, 20)
    assert layouts(results) == [([2, 5, 128], HALF), ([2, 5, 4], F32), ([2, 5, 16], F32)]
    kept = [[2, 5, 4], [2, 5, 24], [2, 5, 1], [40, 2, 5, 4], [40, 2, 5, 4, 4]]
    assert layouts(saved) == [*layouts(inputs), *((shape, F32) for shape in kept)]
    backward(results[0])
    assert layouts([each.grad for each in inputs]) == layouts(inputs)


def test_the_dispatchers_operators_have_the_librarys_own_arguments():
    with npu_contracts(), torch.no_grad():
        operators = torch.ops.cann_ops_transformer
        results = operators.mhc_pre_sinkhorn(*streams(), 4, 20, 1e-6, 1e-6, False)
        assert [each.numel() for each in results[3:]] == [0] * 5
        post = streams()[0], fp32(2, 5, 4, 4), trained(2, 5, 128), fp32(2, 5, 4)
        assert layouts(operators.mhc_post_backward(operators.mhc_post.default(*post), *post)) == layouts(post)


@pytest.mark.parametrize(
    ("call", "needs"),
    [
        (lambda ops: ops.sparse_flash_mla(trained(1, 8, 2, 64), ori_kv=trained(1, 8, 1, 64)), "width 512"),
        (lambda ops: ops.sparse_flash_mla(attended()[0].float(), ori_kv=attended()[1]), "fp16 or in bf16"),
        (lambda ops: ops.sparse_flash_mla(attended()[0], ori_kv=attended()[1]), "metadata"),
        (lambda ops: ops.sparse_flash_mla(attended()[0][0], ori_kv=attended()[1][0], layout_q="TND"), "cu_seqlens_q"),
        (lambda ops: ops.lightning_indexer(*scored()[:2], trained(1, 8, 8), 4), "w in fp32"),
        (lambda ops: ops.lightning_indexer(*scored(), 8193), "topk"),
        (lambda ops: ops.mhc_pre_sinkhorn(*streams(), 4, 10), "20 iterations"),
    ],
)
def test_a_call_that_no_revision_takes_is_refused(call, needs):
    with npu_contracts(), pytest.raises(ValueError, match=needs):
        call(sys.modules["cann_ops_transformer"])


def test_cann_brings_the_library_from_9_1_without_its_latest_kernels():
    with standing_in("9.0.0", ["torch_npu"]):
        assert "cann_ops_transformer" not in sys.modules
    with standing_in("9.1.0", ["torch_npu"]):
        import cann_ops_transformer

        assert hasattr(cann_ops_transformer, "sparse_flash_mla")
        assert not hasattr(cann_ops_transformer, "block_attention_residuals")
