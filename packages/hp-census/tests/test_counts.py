"""Counts of launches, waits, FLOPs and bytes, against real runs on the CPU and against sums done by hand."""

import collections

import pytest
import torch
from census_support import SMALL_MODELS, real_model
from torch import nn
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

from hp_census import CensusError, census, register_contract
from hp_census._contracts import registry
from hp_census._count import count_step
from hp_census._inputs.job import STOCK, Job
from hp_census._run import Runner
from hp_census._setup.models import FromModule
from hp_census._setup.training import enable_recompute
from hp_census._trace.products import visible_pairs


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *arguments):
        return self.function(*arguments)


class Caller(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.call, self.anchor = Call(function), nn.Parameter(torch.empty(()))

    def forward(self, *arguments):
        return self.anchor + self.call(*arguments).sum()


def costs_of(function, *arguments, device="cuda"):
    """The costs of `function` and of its backward, without those of the loss that follows it."""
    return [cost for cost in count_step(Caller(function), arguments, device=device) if cost.site.module == "call"]


def flops_by_kernel(costs):
    flops = collections.Counter()
    for cost in costs:
        flops[cost.kernel] += sum(cost.matmul_flops.values())
    return +flops


def half(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, requires_grad=True)


@pytest.mark.parametrize("recompute", ["none", "full"])
@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe", "qwen3_next"])
def test_products_equal_those_that_torch_counts_in_a_real_step(model_type, recompute):
    """torch has no formula for a grouped product, which on a CPU is a loop over the experts' own."""
    model, tokens = real_model(model_type), torch.randint(5, 500, (2, 32))
    model.set_attn_implementation("eager")
    inputs = {"input_ids": tokens, "labels": tokens, "use_cache": False}
    counted = flops_by_kernel(count_step(model, inputs, device="cpu", recompute=recompute))
    model.set_experts_implementation("eager")
    if recompute == "full":
        enable_recompute(model, recompute)
    with FlopCounterMode(display=False) as counter:
        model(**inputs).loss.backward()
    real = {operator.__name__: flops for operator, flops in counter.get_flop_counts()["Global"].items()}
    assert counted["mm"] + sum(flops for kernel, flops in counted.items() if "grouped_mm" in kernel) == real["mm"]
    assert counted["bmm"] == real["bmm"]
    # torch's formula for a convolution's backward overlooks its groups. Each gradient costs what the forward does.
    assert counted["convolution"] == real.get("convolution", 0)
    assert counted["convolution_backward"] == counted["convolution"] * (2 if recompute == "none" else 1)


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
def test_replayed_layers_cost_what_traced_ones_do(model_type):
    source = FromModule(real_model(model_type), None, None, False)
    job = Job(32, plan=STOCK, optimizer="none", precision="pure")
    replayed, traced = (
        collections.Counter(
            repr(cost._replace(site=None, tick=0)) for cost in Runner(source, print, replay_layers=replay).count(job)
        )
        for replay in (True, False)
    )
    assert replayed == traced


@pytest.mark.parametrize("device", ["cpu", "cuda", "910b3"])
def test_attention_costs_the_same_on_every_device(device):
    operands, shape = [half(2, 4, 256, 64) for _ in range(3)], (2, 4, 256, 64)
    full = sdpa_flop_count(*[shape] * 3) + sdpa_backward_flop_count(*[shape] * 4)

    def flops(**options):
        costs = costs_of(lambda *each: scaled_dot_product_attention(*each, **options), *operands, device=device)
        assert {name for cost in costs for name in cost.matmul_flops} == {"bfloat16"}
        return flops_by_kernel(costs).total()

    assert flops() == flops(attn_mask=torch.ones(256, 256, dtype=torch.bool).tril()) == full
    assert flops(is_causal=True) == full * 257 // (2 * 256)


@pytest.mark.parametrize(("queries", "keys"), [(7, 7), (3, 9), (9, 3)])
@pytest.mark.parametrize(("before", "after"), [(None, None), (None, 0), (2, 0), (0, 0), (1, 3), (99, 99)])
def test_a_band_has_as_many_pairs_as_its_mask(queries, keys, before, after):
    for bottom_right in (False, True):
        distance = torch.arange(keys) - torch.arange(queries)[:, None] - (keys - queries) * bottom_right
        mask = (distance >= -(99 if before is None else before)) & (distance <= (99 if after is None else after))
        assert visible_pairs(queries, keys, before, after, bottom_right) == mask.sum()


@pytest.mark.parametrize(
    ("function", "moved"),
    [
        (lambda x: x.T[1:].unsqueeze(0).detach().contiguous(), [2 * 99 * 1000]),
        (lambda x: x.view(-1, 10).reshape(-1).to(x.dtype).new_empty(5), []),
        (lambda x: x * x[0], [2 * 100_000 + 100]),
        (lambda x: x.add_(1), [2 * 100_000]),
        (lambda x: x.copy_(x[:1].clone()), [200, 100_000 + 100]),
        (lambda x: torch.zeros_like(x), [100_000]),
        (lambda x: x.index_select(0, torch.empty(3, dtype=torch.int32)), [2 * 300 + 3]),
        (lambda x: x.index_add_(0, torch.empty(3, dtype=torch.int32), x.new_empty(3, 100)), [3 * 300 + 3]),
        (lambda x: torch.mm(x, x.new_empty(100, 7), out=x.new_empty(1000, 7)), [100_000 + 700 + 7000]),
    ],
)
def test_operands_are_read_once_and_views_launch_nothing(function, moved):
    assert [cost.bytes_moved for cost in costs_of(function, torch.empty(1000, 100))] == [4 * each for each in moved]


@pytest.mark.parametrize(
    ("read", "launches", "waits"),
    [
        (lambda mask: bool(mask.all()), 1, 1),
        (lambda mask: mask.tolist(), 0, 1),
        (lambda mask: mask.nonzero(), 1, 1),
        (lambda mask: mask[mask], 1, 1),
        (lambda mask: (mask.cpu()[1:].cumsum(0) + 1).max().item(), 0, 1),
        (lambda mask: mask.cpu().cumsum(0).to(mask.device).tolist(), 1, 2),
    ],
)
def test_the_host_waits_for_values_that_are_on_the_device(read, launches, waits):
    costs = costs_of(lambda mask: [read(mask), mask][1], torch.tensor([True, False, True]))
    assert collections.Counter(cost.is_wait for cost in costs) == collections.Counter({False: launches, True: waits})


def test_a_padded_batch_takes_its_real_path():
    def attention_flops(padding):
        tokens, mask = torch.full((2, 32), 5), torch.ones(2, 32)
        mask[1, 32 - padding :] = 0
        inputs = {"input_ids": tokens, "labels": tokens, "attention_mask": mask}
        return flops_by_kernel(count_step("llama", inputs, set=SMALL_MODELS["llama"], plan="none"))[
            "npu_fusion_attention"
        ]

    assert attention_flops(0) * 2 * 32 == attention_flops(4) * 33 > 0


def test_an_unknown_cost_is_an_error(monkeypatch):
    with pytest.raises(CensusError, match="the cost of aten::_cdist_forward is not known"):
        costs_of(lambda x: torch.cdist(x, x, p=3), torch.empty(4, 4))

    def gelu(x):
        import torch_npu

        return torch_npu.npu_gelu(x)

    monkeypatch.setattr(registry, "_registered", {})
    register_contract("npu_gelu")(torch.empty_like)
    with pytest.raises(CensusError, match=r"the cost of torch_npu\.npu_gelu is not known"):
        costs_of(gelu, torch.empty(4), device="910b3")


ROWS, COLUMNS = 512, 1024


def plain(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


@pytest.mark.parametrize(
    ("function", "kernels", "bytes_moved", "workspace"),
    [
        pytest.param(lambda x, wide, a, b: x.addmm_(a, b), 4, 28, 12, id="addmm_"),
        pytest.param(lambda x, wide, a, b: x.mul_(wide), 3, 20, 8, id="mul_"),
        pytest.param(lambda x, wide, a, b: x.sub_(wide), 3, 20, 8, id="sub_"),
        pytest.param(lambda x, wide, a, b: x.add_(wide, alpha=2), 3, 20, 8, id="add_ with alpha"),
        pytest.param(lambda x, wide, a, b: x.add_(wide), 2, 12, 4, id="add_"),
        pytest.param(lambda x, wide, a, b: torch.mul(x, wide, out=x), 2, 12, 4, id="mul with out"),
        pytest.param(lambda x, wide, a, b: x.mul_(x[:, :1]), 1, 4, 0, id="one dtype"),
        pytest.param(lambda x, wide, a, b: torch.addmm(b[0], a, b, out=x), 1, 2, 0, id="a bias"),
    ],
)
def test_an_a2_takes_some_calls_through_fp32_buffers(function, kernels, bytes_moved, workspace):
    """The bytes are for each element of x. The other operands are too small to matter."""
    operands = plain(ROWS, COLUMNS), plain(ROWS, 1, dtype=torch.float32), plain(ROWS, 2), plain(2, COLUMNS)
    costs = costs_of(function, *operands, device="910b3")
    assert len(costs) == kernels
    assert sum(cost.bytes_moved for cost in costs) / (ROWS * COLUMNS) == pytest.approx(bytes_moved, abs=0.1)
    (on_a_950,) = costs_of(function, *operands, device="950")
    assert flops_by_kernel(costs) == flops_by_kernel([on_a_950])
    peaks = [census(Caller(function), operands, device=device).peak_bytes for device in ("910b3", "950")]
    assert (peaks[0] - peaks[1]) / (ROWS * COLUMNS) == pytest.approx(workspace, abs=0.1)
