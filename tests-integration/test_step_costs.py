"""What fused steps and operators ask of a device, counted in dry runs at real sizes."""

import functools

import ops_support
import pytest
import torch
import transformers

import hp_modules
from hp_census._count import count_step
from tools.bench import dry_runs
from tools.bench.counts import launches, matmul_flops
from tools.bench.operators import SUITES
from tools.bench.roofline import ROOFLINES

DEVICES = list(ROOFLINES)


def test_a_fused_step_multiplies_what_a_real_one_does():
    config = transformers.AutoConfig.for_model(
        "qwen3", vocab_size=512, hidden_size=64, intermediate_size=96, num_hidden_layers=3, num_attention_heads=4,
        num_key_value_heads=2, head_dim=16,
    )  # fmt: skip
    model, inputs = transformers.AutoModelForCausalLM.from_config(config).train(), dry_runs.batch("padded", 128)
    hp_modules.fuse(model, quiet=True)
    counted = [cost for cost in count_step(model, inputs, device="cpu") if cost.kernel.rstrip("_").endswith("mm")]
    real = ops_support.record_calls(lambda: model(**inputs).loss.backward())
    assert matmul_flops(counted) == ops_support.matmul_flops(real)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("window", "boundaries"), [(None, None), (100, None), (None, [0, 10, 400, 512]), (100, [0, 10, 400, 512])]
)
def test_fused_attention_costs_the_pairs_that_it_sees(device, window, boundaries):
    def case(draw):
        operands = {"query": draw(1, 8, 512, 64), "key": draw(1, 2, 512, 64), "value": draw(1, 2, 512, 64)}
        return operands | {"causal": True, "window": window, "cu_seqlens": boundaries and draw.exactly(boundaries)}

    places = torch.arange(512)
    distance, sample = places[:, None] - places, torch.bucketize(places, torch.tensor(boundaries or [0]), right=True)
    pairs = ((distance >= 0) & (distance < (window or 512)) & (sample[:, None] == sample)).sum()
    assert matmul_flops(dry_runs.operator_costs(SUITES["attention"], case, device)) == 7 * 2 * 8 * 64 * pairs


@functools.cache
def step(name, device, plan, kind, setup):
    """One layer of each kind, at full width."""
    model, layers = dry_runs.MODELS[name], {"num_hidden_layers": 1}
    if name == "qwen3-next":
        layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    model = model._replace(settings=model.settings | layers, tokens=256 if name == "qwen3-next" else 4096)
    return dry_runs.step_costs(model, device, plan=plan, kind=kind, setup=setup)


@pytest.mark.parametrize("setup", dry_runs.SETUPS)
@pytest.mark.parametrize(("name", "device"), [("qwen3-8b", "910b3"), ("qwen3-30b-a3b", "cuda")])
def test_a_fused_step_multiplies_no_more_than_stock(name, device, setup):
    fused, stock = (matmul_flops(step(name, device, plan, "plain", setup)) for plan in ("fused", "none"))
    assert fused <= stock


def test_only_the_delta_rule_multiplies_more_than_stock_and_less_of_that_is_fp32():
    """Its backward rebuilds the chunks' states, which stock saves."""
    fused, stock = (step("qwen3-next", "910b3", plan, "plain", "plain") for plan in ("fused", "none"))
    others = [cost for cost in fused if "delta_rule" not in cost.site.operator]
    assert matmul_flops(others) <= matmul_flops(stock) - matmul_flops(stock, wide_only=True)
    assert matmul_flops(fused, wide_only=True) < matmul_flops(stock, wide_only=True) / 5


@pytest.mark.parametrize("kind", dry_runs.BATCHES)
@pytest.mark.parametrize(("name", "device"), [("qwen3-8b", "cuda"), ("qwen3-30b-a3b", "910b3")])
def test_the_modelled_time_is_below_stocks(name, device, kind):
    fused, stock = (
        ROOFLINES[device].seconds(step(name, device, plan, kind, "plain"), overheads=True) for plan in ("fused", "none")
    )
    assert fused < stock


@pytest.mark.parametrize("kind", dry_runs.BATCHES)
@pytest.mark.parametrize(
    ("name", "device"), [("qwen3-8b", "cuda"), ("qwen3-30b-a3b", "910b3"), ("qwen3-next", "910b3")]
)
def test_no_fused_layer_waits_for_the_device(name, device, kind):
    costs = step(name, device, "fused", kind, "plain")
    assert [cost for cost in costs if ".layers." in cost.site.module]
    assert not [cost for cost in costs if cost.is_wait and ".layers." in cost.site.module]


def test_replayed_layers_know_that_the_boundaries_are_on_the_host():
    model = dry_runs.MODELS["qwen3-8b"]
    model = model._replace(settings=model.settings | {"num_hidden_layers": 4})
    costs = dry_runs.step_costs(model, "910b3", plan="fused", kind="packed", setup="plain")
    assert [cost.site.module for cost in costs if cost.is_wait] == ["model", ""]  # The decoder and the loss.


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["qwen3-8b", "qwen3-30b-a3b"])
@pytest.mark.parametrize("setup", ["plain", "checkpointed"])
def test_a_whole_step_is_modelled_no_slower_than_with_the_vendors_patches(name, setup):
    fused, vendor = (
        dry_runs.step_costs(dry_runs.MODELS[name], "910b3", plan=plan, setup=setup) for plan in ("fused", "vendor")
    )
    assert ROOFLINES["910b3"].seconds(fused, overheads=True) <= ROOFLINES["910b3"].seconds(vendor, overheads=True)
    assert launches(fused) < 1.2 * launches(vendor)
