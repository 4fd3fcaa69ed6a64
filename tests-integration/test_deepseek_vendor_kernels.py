"""Fused DeepSeek-V4 and GLM on Huawei's kernels: their results over the stand-ins, and their price in the census."""

import copy
import json
from unittest import mock

import pytest
import torch
from modules_support import batch, fused_copy, tiny_model, training_step
from ops_transformer_stand_in import ops_transformer_installed
from torch_npu_stand_in import torch_npu_installed

import hp_modules
from hp_census._count import count_step
from hp_ops._core.chips import CHIPS
from hp_ops._core.simulation import Simulation, simulate

V4_KINDS = ["sliding_attention", "heavily_compressed_attention", "compressed_sparse_attention"]
V4 = {"num_hidden_layers": 3, "layer_types": V4_KINDS, "mlp_layer_types": ["moe"] * 3}
# These keep the sizes that Huawei's kernels demand, and make the others small.
NARROW_V4 = V4 | {
    "hidden_size": 128, "num_attention_heads": 2, "head_dim": 512, "partial_rotary_factor": 0.125,
    "sliding_window": 128, "index_head_dim": 128, "index_n_heads": 24, "index_topk": 512,
    "compress_rates": {"heavily_compressed_attention": 128, "compressed_sparse_attention": 4},
}  # fmt: skip
NARROW_GLM = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_dim": 64, "index_head_dim": 128, "index_topk": 1024}


def step_on_an_a2(model, inputs, monkeypatch):
    """The step's results, and the vendors' kernels that it calls after their self-checks."""
    monkeypatch.setattr("hp_ops._core.operator.require_triton", mock.Mock(side_effect=ImportError("not here")))
    chip = Simulation(CHIPS["910b3"], cann="9.1.0")
    with torch_npu_installed() as first, ops_transformer_installed() as second, simulate(chip):
        training_step(model, inputs)
        del first[:], second[:]
        results = training_step(model, inputs)
    return results, [name for name, _, _ in first + second]


def distance(results, expected):
    difference = torch.cat([(results[name].double() - value).flatten() for name, value in expected.items()])
    return difference.norm() / torch.cat([value.flatten() for value in expected.values()]).norm()


def assert_as_exact_as_stock(results, stock, inputs):
    """Both are in bf16, and are measured against the stock model in fp32."""
    exact = training_step(copy.deepcopy(stock).float(), inputs)
    assert results.keys() == exact.keys()
    assert distance(results, exact) < 1.5 * distance(training_step(stock, inputs), exact)


@pytest.mark.exhaustive
def test_deepseek_v4_trains_as_stock(monkeypatch):
    stock, inputs = tiny_model("deepseek_v4", **NARROW_V4).bfloat16(), batch(1, 262)
    results, kernels = step_on_an_a2(fused_copy(stock), inputs, monkeypatch)
    assert_as_exact_as_stock(results, stock, inputs)
    assert [kernels.count(name) for name in ("sparse_flash_mla", "sparse_flash_mla_grad", "mhc_pre_sinkhorn")] == [
        3,
        3,
        6,
    ]


@pytest.mark.exhaustive
def test_a_budget_keeps_the_attention_of_a_checkpointed_layer(monkeypatch):
    model, inputs = tiny_model("deepseek_v4", **NARROW_V4).bfloat16(), batch(1, 134)
    hp_modules.fuse(model, quiet=True, activation_budget=2 * 2**20)
    model.gradient_checkpointing_enable()
    kernels = step_on_an_a2(model, inputs, monkeypatch)[1]
    assert kernels.count("mhc_pre_sinkhorn") > 6  # Some layers run twice.
    assert kernels.count("sparse_flash_mla") == 3


@pytest.mark.exhaustive
def test_glm_trains_as_stock(monkeypatch):
    monkeypatch.setattr("hp_modules._layers.indexed_attention.absorbed.is_quicker", lambda *_: True)
    stock, inputs = tiny_model("glm_moe_dsa", **NARROW_GLM).bfloat16(), batch(1, 1030)
    results, kernels = step_on_an_a2(fused_copy(stock), inputs, monkeypatch)
    assert_as_exact_as_stock(results, stock, inputs)
    # The second layer shares the first one's lists, and each layer's attention runs again in the backward.
    assert [kernels.count(name) for name in ("npu_lightning_indexer", "npu_sparse_flash_attention")] == [1, 4]


def costs_by_kernel(folder, config, tokens, **flags):
    (folder / "config.json").write_text(json.dumps(config))
    ids, found = torch.full((1, tokens), 5), {}
    inputs = {"input_ids": ids, "labels": ids, "use_cache": False}
    for cost in count_step(str(folder), inputs, device="910b3", plan="fused", **flags):
        found.setdefault(cost.kernel, []).append(cost)
    return found


@pytest.mark.parametrize("precision", ["pure", pytest.param("mixed", marks=pytest.mark.exhaustive)])
def test_the_census_prices_deepseek_v4_on_the_kernels_that_cann_9_1_installs(tmp_path, precision):
    config, tokens = {"model_type": "deepseek_v4", "n_routed_experts": 8, **V4}, 4096
    costs = costs_by_kernel(tmp_path, config, tokens, cann="9.1.0", precision=precision)
    counts = {"sparse_flash_mla": 3, "sparse_flash_mla_grad": 3, "lightning_indexer": 1}
    counts["mhc_pre_sinkhorn"] = 6 if precision == "pure" else 0  # Under autocast the streams stay in fp32.
    assert {kernel: len(costs.get(kernel, ())) for kernel in counts} == counts
    window_pairs = sum(min(position + 1, 128) for position in range(tokens))
    sliding, query_bytes = costs["sparse_flash_mla"][0], tokens * 64 * 512 * 2
    assert sliding.matmul_flops == {"bfloat16": 2 * 2 * window_pairs * 64 * 512}
    assert 2 * query_bytes < sliding.bytes_moved < 2.1 * query_bytes
