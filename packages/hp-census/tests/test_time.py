"""The modelled time of a step: its counts against real runs, and its rules against sums done by hand."""

import dataclasses

import pytest
import torch
from census_support import SMALL_MODELS, language_loss, real_model, small_census
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from hp_census import CensusError, census
from hp_census._cost.links import Ranks, collective_seconds
from hp_census._cost.step import _finish_times
from hp_census._inputs.layout import Layout
from hp_census._inputs.speeds import SPEEDS
from hp_census._schedule.pipeline import order_of_passes
from hp_census._setup.training import enable_recompute

EAGER = {"attn_implementation": "eager"}  # torch's counter has no formula for the CPU's fused attention.
NEEDS_MUON = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="torch has Muon from 2.9")
IDEAL = {"launch_us": 0, "wait_us": 0, "collective_us": 0, "latency_us": 0}


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {"global_batch": 3}),
        ("llama", {"recompute": "alternate"}),
        ("llama", {"fsdp": 2, "recompute": "full", "recompute_layers": [1, 2]}),
        pytest.param("llama", {"optimizer": "muon"}, marks=NEEDS_MUON),
        ("qwen3_moe", {"recompute": "full"}),
    ],
    ids=str,
)
def test_matmul_flops_equal_those_of_a_real_step(model_type, options):
    model = real_model(model_type)
    model.set_attn_implementation("eager")
    model.set_experts_implementation("eager")
    if "recompute" in options:
        enable_recompute(model, options["recompute"], options.get("recompute_layers"))
    with FlopCounterMode(display=False) as counter:
        for _ in range(options.get("global_batch", 1)):
            language_loss(model, 32)[0]().backward()
        if "optimizer" in options:
            torch.optim.Muon([weight for weight in model.model.layers.parameters() if weight.dim() == 2]).step()
    assert small_census(model_type, EAGER, seq_len=32, **options).cost["matmul_flops"] == counter.get_total_flops()


@pytest.mark.parametrize(
    ("speed", "part", "seconds"),
    [
        ({"tflops": 1, "memory_gbps": 1_000_000}, "matmul", 2 * 2 * 512**3 / 0.7e12),
        ({"tflops": 1_000_000, "memory_gbps": 1}, "matmul", 2 * 3 * 2 * 512**2 / 0.6e9),
    ],
)
def test_a_product_takes_as_long_as_its_flops_or_its_bytes(speed, part, seconds):
    model, x = nn.Linear(512, 512, bias=False).bfloat16(), torch.empty(512, 512, dtype=torch.bfloat16)
    cost = census(model, x, loss=lambda y: (2 * y).sum(), device="910b3", speed={**IDEAL, **speed}).cost
    assert cost["seconds"][part] == pytest.approx(seconds)
    assert cost["tokens_per_second"] is None


def test_small_kernels_take_as_long_as_their_launches():
    cost = small_census("llama", seq_len=8, device="h100", optimizer="none").cost
    assert cost["step_seconds"] == pytest.approx(cost["launches"] * 10e-6 + cost["host_syncs"] * 100e-6)


def test_recomputation_takes_time_and_adds_nothing_to_the_model_flops():
    plain, again = (small_census("llama", EAGER, seq_len=64, recompute=mode).cost for mode in ("none", "full"))
    assert plain["seconds"]["recompute"] == 0 < again["seconds"]["recompute"]
    assert again["mfu"] * again["step_seconds"] * 1e12 == pytest.approx(plain["matmul_flops"])


@pytest.mark.parametrize(
    ("kind", "group", "seconds"),
    [
        ("all_gather", Ranks(8, 1), 7 / 8 / 196),
        ("all_reduce", Ranks(2, 1), 2 / 2 / 28),  # In a full mesh, two ranks have one link between them.
        ("all_reduce", Ranks(4, 8), 2 * 3 / 4 / 25),
        ("reduce_scatter", Ranks(16, 1), 7 / 8 / 196 + 1 / 16 / 25),
        ("all_to_all", Ranks(16, 1), 8 / 16 / 25),
        ("send", Ranks(2, 8), 1 / 25),
        ("all_gather", Ranks(1, 1), 0),
    ],
)
def test_a_gigabyte_over_the_links_of_an_atlas_a2(kind, group, seconds):
    speed = dataclasses.replace(SPEEDS["910b3"], link_efficiency=1, latency_us=0)
    assert collective_seconds(speed, kind, 1e9, group) == pytest.approx(seconds)


@pytest.mark.parametrize(("schedule", "chunks"), [("1f1b", 1), ("gpipe", 1), ("interleaved", 2), ("interleaved", 3)])
def test_equal_stages_leave_the_textbook_bubble(schedule, chunks):
    layout, seconds = (
        Layout(pp=4, pp_schedule=schedule, pp_chunks=chunks),
        {"forward": 1 / chunks, "backward": 2 / chunks},
    )
    orders = [
        [(chunk, phase, seconds[phase]) for phase, chunk in order_of_passes(layout, rank, 8)] for rank in range(4)
    ]
    assert max(_finish_times(orders, chunks, 0)) == pytest.approx(3 * (8 + (4 - 1) / chunks))


@pytest.mark.parametrize(
    "options", [{"fsdp": 2}, {"fsdp": 2, "pp": 2}, {"world_size": 4, "pp": 2, "pp_schedule": "interleaved"}]
)
def test_a_few_micro_batches_stand_for_a_long_step(options, monkeypatch):
    short = small_census("llama", seq_len=64, global_batch=40, **options).cost
    monkeypatch.setattr("hp_census._cost.step._played_micro_batches", lambda job: job.flush_size)
    whole = small_census("llama", seq_len=64, global_batch=40, **options).cost
    assert short["step_seconds"] == pytest.approx(whole["step_seconds"], rel=0.02)
    assert (short["matmul_flops"], short["collective_bytes"]) == (whole["matmul_flops"], whole["collective_bytes"])


def test_the_parts_add_up_and_each_degree_has_one():
    options = {"fsdp": 2, "tp": 2, "ep": 2, "cp": 2, "pp": 2, "recompute": "full", "offload": "optimizer"}
    report = small_census("qwen3_moe", seq_len=64, device="910b3", speed=IDEAL, **options)
    cost = report.cost
    assert sum(cost["seconds"].values()) == pytest.approx(cost["step_seconds"])
    assert [part for part, seconds in cost["seconds"].items() if not seconds] == ["launch_bound"]
    assert cost["tokens_per_second"] * cost["step_seconds"] * 8 == pytest.approx(report.settings["global_batch"] * 64)
    assert {phase: max(part["bytes"]) for phase, part in cost["timeline"].items()} == report.phase_peak_bytes
    for view in (str(report), report.to_html()):
        assert "Modelled step" in view
        assert "Pipeline bubble" in view


def test_the_links_can_be_changed_and_transfers_hide_behind_kernels():
    def exposed(**options):
        options = {"device": "910b3", "fsdp": 8, "precision": "master", "dtype": "bf16", **options}
        return small_census("llama", seq_len=64, **options).cost["seconds"]["data_parallel"]

    assert exposed(speed="overlap=1") < exposed() < exposed(node_size=1) < exposed(node_size=1, speed="network_gbps=1")


def test_a_measured_step_scales_the_job_and_the_stock_model_alike():
    report = small_census("llama", seq_len=16, measured_step="2.5")
    assert report.cost["step_seconds"] == pytest.approx(2.5)
    assert small_census("llama", seq_len=16, speed=report.settings["speed"]).cost == report.cost
    assert "scaled by" in str(report)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"speed": "tflop=3"}, "a key of --speed must be one of tflops"),
        ({"speed": "tflops"}, "KEY=VALUE"),
        ({"speed": {"memory_gbps": 0}}, "--speed memory_gbps must be a number from"),
        ({"speed": "overlap=70"}, "from 0 to 1"),
        ({"node_size": 0}, "--node-size must be from 1"),
        ({"measured_step": "fast"}, "--measured-step must be a number"),
        ({"pp": 2, "global_batch": "1m"}, "at most 4,096"),
    ],
)
def test_bad_figures_are_refused(options, message):
    with pytest.raises(CensusError, match=message):
        census("llama", set=SMALL_MODELS["llama"], plan="none", **options)


def test_a_kernel_of_unknown_cost_leaves_the_memory_priced():
    class Distances(nn.Linear):
        def forward(self, x):
            return torch.cdist(x, self.weight, p=3)

    report = census(Distances(4, 4), torch.empty(4, 4), device="cpu")
    assert (report.cost, report.verdict) == (None, "fits")
    assert "the cost of aten::_cdist_forward is not known" in " ".join(report.notes)
    assert "counts allocations" in report.to_html()
