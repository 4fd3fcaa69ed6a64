"""What fused steps and operators ask of a device, counted in dry runs at real sizes."""

import functools

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

import hp_modules
from hp_census._count import count_step
from hp_ops._core.kernel_op import ExpandKernelOps
from tools.bench import dry_runs
from tools.bench.counts import matmul_flops
from tools.bench.operators import SUITES
from tools.bench.roofline import ROOFLINES

DEVICES = list(ROOFLINES)


def test_a_fused_step_multiplies_what_a_real_one_does():
    config = transformers.AutoConfig.for_model(
        "qwen3", vocab_size=512, hidden_size=64, intermediate_size=96, num_hidden_layers=3, num_attention_heads=4,
        num_key_value_heads=2, head_dim=16,
    )  # fmt: skip
    model, inputs = transformers.AutoModelForCausalLM.from_config(config).train(), dry_runs.batch("padded", 64)
    hp_modules.fuse(model, quiet=True)
    counted = [cost for cost in count_step(model, inputs, device="cpu") if "attention" not in cost.kernel]
    with FlopCounterMode(display=False) as counter, ExpandKernelOps():
        model(**inputs).loss.backward()
    assert matmul_flops(counted) == counter.get_total_flops()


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
def step(name, device, fused, setup):
    """One layer of each kind, at full width. Layers add up, so depth changes no comparison's sign for a layer."""
    model = dry_runs.MODELS[name]
    layers = 4 if name == "qwen3-next" else 1
    model = model._replace(settings={**model.settings, "num_hidden_layers": layers}, tokens=512)
    return dry_runs.step_costs(model, device, fused=fused, setup=setup)


@pytest.mark.parametrize("setup", dry_runs.SETUPS)
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["qwen3-8b", "qwen3-30b-a3b", "qwen3-next"])
def test_a_fused_step_multiplies_no_more_than_stock(name, device, setup):
    assert matmul_flops(step(name, device, True, setup)) <= matmul_flops(step(name, device, False, setup))
