"""The modelled times of sparse attention and of the layers around it, counted in dry runs at real widths."""

import collections

import pytest

from tools.bench import dry_runs
from tools.bench.operators import SUITES
from tools.bench.roofline import ROOFLINES

V4_KINDS = ["sliding_attention", "heavily_compressed_attention", "compressed_sparse_attention"]
V4 = {"num_hidden_layers": 3, "layer_types": V4_KINDS, "mlp_layer_types": ["moe"] * 3, "n_routed_experts": 8}
ONE_LAYER = {"num_hidden_layers": 1, "mlp_layer_types": ["dense"]}
SETTINGS = {"deepseek_v4": V4, "deepseek_v32": ONE_LAYER, "glm_moe_dsa": ONE_LAYER}
NEWER = {"hy_v4": ONE_LAYER, "qwen4_moe_text": {"num_hidden_layers": 1, "layer_types": ["indexed_attention"]}}
exhaustive = pytest.mark.exhaustive


def attention_layers(family, tokens, kind, fused):
    model, layers = dry_runs.Model(family, (SETTINGS | NEWER)[family], tokens), collections.defaultdict(list)
    for cost in dry_runs.step_costs(model, "910b3", plan="fused" if fused else "none", kind=kind):
        block, is_attention, _ = cost.site.module.partition(".self_attn")
        if is_attention:
            layers[block].append(cost)
    return layers


@pytest.mark.parametrize(
    ("tokens", "kind"),
    [
        pytest.param(2048, "plain", marks=exhaustive),
        (8192, "plain"),
        pytest.param(16384, "padded", marks=exhaustive),  # two rows of 8,192
        pytest.param(32768, "plain", marks=exhaustive),
    ],
)
@pytest.mark.parametrize("family", SETTINGS)
def test_no_fused_layer_is_modelled_slower_than_stocks_or_waits(family, tokens, kind):
    fused, stock = (attention_layers(family, tokens, kind, fused) for fused in (True, False))
    assert len(fused) == SETTINGS[family]["num_hidden_layers"]
    for block, costs in fused.items():
        ours, theirs = (ROOFLINES["910b3"].seconds(each, overheads=True) for each in (costs, stock[block]))
        assert ours < theirs, block
        assert not any(cost.is_wait for cost in costs)


@exhaustive
@pytest.mark.parametrize(("family", "share"), [("hy_v4", 0.25), ("qwen4_moe_text", 0.65)])
def test_the_masked_route_takes_a_fraction_of_stocks_time(family, share):
    fused, stock = (attention_layers(family, 8192, "plain", fused)["model.layers.0"] for fused in (True, False))
    ours, theirs = (ROOFLINES["910b3"].seconds(each, overheads=True) for each in (fused, stock))
    assert ours < share * theirs
    assert not any(cost.is_wait for cost in fused)


@exhaustive
def test_nor_is_the_absorbed_route_on_triton_soon_after_it_is_first_taken(monkeypatch):
    monkeypatch.setenv("HP_OPS_BACKEND", "sparse_attention_with_sink=triton")
    fused, stock = (attention_layers("glm_moe_dsa", 47104, "plain", fused)["model.layers.0"] for fused in (True, False))
    assert any("sparse_attention_forward" in cost.site.operator for cost in fused)
    assert ROOFLINES["910b3"].seconds(fused, overheads=True) < ROOFLINES["910b3"].seconds(stock, overheads=True)


@pytest.mark.parametrize("tokens", [pytest.param(16384, marks=exhaustive), 24576])
@pytest.mark.parametrize("family", [pytest.param("deepseek_v32", marks=exhaustive), "glm_moe_dsa"])
def test_a_layer_takes_huaweis_sparse_kernel_from_where_it_is_modelled_faster(family, tokens, monkeypatch):
    chosen = attention_layers(family, tokens, "plain", True)["model.layers.0"]
    is_absorbed = any(cost.kernel == "npu_sparse_flash_attention" for cost in chosen)
    assert is_absorbed == (tokens > 16384)
    monkeypatch.setattr("hp_modules._layers.indexed_attention.absorbed.is_quicker", lambda *_: not is_absorbed)
    other = attention_layers(family, tokens, "plain", True)["model.layers.0"]
    assert ROOFLINES["910b3"].seconds(chosen, overheads=True) < ROOFLINES["910b3"].seconds(other, overheads=True)


def test_the_operators_many_launches_add_little_to_its_time():
    suite = SUITES["sparse_attention_with_sink"]
    costs = dry_runs.operator_costs(suite, suite.model_sizes["DeepSeek-V4"], "910b3", "triton")
    with_launches, without = (ROOFLINES["910b3"].seconds(costs, overheads=overheads) for overheads in (True, False))
    assert with_launches < 1.15 * without
